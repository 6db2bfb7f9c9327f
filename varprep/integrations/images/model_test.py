"""Tests whether a model gives an example with an image, in a batch of others, the logits that it gives it alone."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from varprep.base.arrays import ramps
from varprep.errors import VarprepError
from varprep.integrations.images.collator import ImageCollator
from varprep.integrations.images.pixels import Pixels, noise
from varprep.integrations.images.positions import ImagePositions
from varprep.integrations.trainer import leaks

_OTHER_TEXT, _OTHER_SIZE = "Here is {} and that is all", (256, 64)
_WATCHED_TEXT, _WATCHED_SIZE = "Look at {} What does this picture show?", (80, 240)


def check_takes_images(model: Any, pixels: Pixels) -> None:
    """A model for text takes any keyword argument, and would ignore the pixels."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base = getattr(base, "_orig_mod", base)  # as `torch.compile` holds it
    if pixels.dummy.of_images.keys().isdisjoint(inspect.signature(type(base).forward).parameters):
        raise VarprepError(
            f"{type(base).__name__} takes no images, and these rows have some. Load the model that they were "
            "tokenized for, with AutoModelForImageTextToText."
        )


def find_fault(
    model: Any, args: Any, collate_text: Callable[[Any], Any], pixels: Pixels, *, packed: bool
) -> str | None:
    """What is wrong with the model on batches in this format, if anything. It may also raise any error."""
    collator = ImageCollator(collate_text, pixels, ImagePositions.of(model) if packed else None, needs_dummy=False)
    other_text, watched_text = (text.format(pixels.loaded.image_token) for text in (_OTHER_TEXT, _WATCHED_TEXT))
    other_ids = pixels.process([other_text], [noise(_OTHER_SIZE)]).ids
    watched, others = pixels.process([watched_text], [noise(_WATCHED_SIZE)]), 2 if packed else 1

    def batch(seed: int = 0, shift: int = 0) -> dict[str, Any]:
        other = np.roll(other_ids, shift)
        examples_by_row = [[other], [other, watched.ids] if packed else [watched.ids]]
        width = max(sum(map(len, examples)) for examples in examples_by_row)
        rows = [_row(examples, width, pixels.pad_id, packed=packed) for examples in examples_by_row]
        pictures = [*[noise(_OTHER_SIZE, seed)] * others, noise(_WATCHED_SIZE)]
        return collator.with_images(rows, pixels.process([*[other_text] * others, watched_text], pictures))

    alone = {name: values[None] for name, values in watched.per_token.items()} | watched.of_images
    images = leaks.Images(alone, others_changed=batch(seed=1), others_moved=batch(shift=3))
    return leaks.find_leak(model, args, batch(), leaks.Watched([], watched.ids.tolist()), images)


def _row(examples: list[Any], width: int, pad_id: int, *, packed: bool) -> leaks.Row:
    lengths = [len(ids) for ids in examples]
    ids = np.concatenate([*examples, np.full(width - sum(lengths), pad_id)])
    if packed:
        return {"input_ids": ids, "position_ids": ramps(np.array([*lengths, width - sum(lengths)]))}
    return {"input_ids": ids, "attention_mask": (np.arange(width) < sum(lengths)).astype(np.int64)}
