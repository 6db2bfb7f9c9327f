"""Adds pixels to the batches of a collator for text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from varprep.base.arrays import IGNORE
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.integrations.images.pixels import Pixels, Processed, images_of_batch
from varprep.integrations.images.positions import ImagePositions
from varprep.integrations.torch.collators import IMAGE_COLUMNS, Rows
from varprep.model.row_schema import with_usual_names

_MULTIPLE = 8
"""A dummy image widens rows by a multiple of this, so that they still suit the GPU's kernels."""


@frozen
class ImageCollator:
    collate_text: Callable[[Any], dict[str, Any]]
    pixels: Pixels
    positions: ImagePositions | None
    """For packed rows. In padded ones, the model finds its own."""
    needs_dummy: bool
    """Ranks wait for each other in the image model, so with several, every batch must have an image."""

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if isinstance(rows, Mapping):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        rows = list(map(with_usual_names, rows))
        images = images_of_batch(rows)
        texts = [{name: value for name, value in row.items() if not name.endswith(IMAGE_COLUMNS)} for row in rows]
        if images:
            return self.with_images(texts, self.pixels.process_stored(images))
        if self.needs_dummy:
            return self.with_images(self._with_dummy(texts), self.pixels.dummy)
        return self.with_images(texts, None)

    def with_images(self, rows: Sequence[Mapping[str, Any]], images: Processed | None) -> dict[str, Any]:
        """The batch of these rows. `images` are all of theirs, in order."""
        batch = dict(self.collate_text(rows))
        ids = batch["input_ids"]
        places = self.pixels.placeholders(ids)
        own_places = self.pixels.placeholders(images.ids if images else [])
        if len(places) != len(own_places):
            raise VarprepError(
                f"a batch has {len(places):,} image tokens, and its images take {len(own_places):,}. Give the "
                "collator whole rows with all their columns, and check the dataset with `varprep verify`."
            )
        per_token = {name: torch.zeros_like(ids) for name in self.pixels.dummy.per_token}
        if images is None:
            return batch | per_token
        for name, values in per_token.items():
            values.view(-1)[places] = images.per_token[name][own_places].to(values.dtype)
        if self.positions:
            batch["position_ids"] = self.positions.of_batch(batch, per_token, images.of_images, places)
        return batch | per_token | images.of_images

    def _with_dummy(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The first row ends in the dummy image. No token sees later ones, and these are not trained, so the loss and
        the gradients stay as they were. The model then runs just as it does on the ranks that have real images."""
        dummy, first = self.pixels.dummy.ids, rows[0]
        if "chosen_ids" in first:  # TRL pads these
            added = {"chosen_ids": dummy.tolist(), "chosen_mask": [0] * len(dummy)}
            return [first | {name: [*first[name], *values] for name, values in added.items()}, *rows[1:]]
        padding = np.full(len(dummy) + -len(dummy) % _MULTIPLE, self.pixels.pad_id)
        return [
            _extended(first, np.append(dummy, padding[len(dummy) :])),
            *(_extended(row, padding) for row in rows[1:]),
        ]


def _extended(row: dict[str, Any], ids: Any) -> dict[str, Any]:
    """The row with more tokens: in a packed row as a piece of their own, and in a padded one as padding."""
    own = {"input_ids": ids, "labels": np.full(len(ids), IGNORE), "position_ids": np.arange(len(ids))}
    extended = dict(row)
    for name, values in row.items():
        if name != "seq_lengths" and np.shape(values)[:1] == (len(row["input_ids"]),):
            array = np.asarray(values)
            extended[name] = np.concatenate([array, own.get(name, np.zeros((len(ids), *array.shape[1:]), array.dtype))])
    return extended
