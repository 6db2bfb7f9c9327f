"""The text that the processor writes in place of an image, which depends only on the image's size.

The sure way is to run the processor on a blank image of each size, and that takes as long as making real pixels. But a
processor also has quick functions that count an image's tokens and tiles. Once there are many sizes, those are tried on
some awkward ones. If sizes with equal counts get equal text there, the processor is run once for each count.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from varprep.encode.images.processor import LoadedProcessor, cause_of, quietly
from varprep.encode.tokenizer.engine import Engine
from varprep.encode.tokenizer.offsets import any_of
from varprep.errors import RecordError, VarprepError

Size = tuple[int, int]
"""A width and a height."""
Counts = tuple[int, str]
"""An image's tokens, and what else the processor can tell without pixels."""

_FEW_SIZES, _MOST_SIZES = 4, 100_000
_LANDSCAPES = ((9, 7), (90, 70), (600, 400), (1050, 700), (1100, 130))
_ORDINARY = (224, 224)
_TRIED_SIZES = (*_LANDSCAPES, *((height, width) for width, height in _LANDSCAPES), (333, 333), (1, 1))


class Replacement(NamedTuple):
    text: str
    """With each run of image tokens written as one, since the tokenizer would take long over the others."""
    runs: tuple[int, ...]
    """The length of each of those runs."""


class Replacements:
    def __init__(self, loaded: LoadedProcessor, engine: Engine) -> None:
        self._loaded, self._engine = loaded, engine
        self.token_ids = np.array(loaded.settings.token_ids)
        self._tokens = loaded.processor.tokenizer.convert_ids_to_tokens(self.token_ids.tolist())
        self._run = re.compile(rf"({any_of(self._tokens)})\1*")
        self._by_size: dict[Size, Replacement] = {}
        self._by_counts: dict[Counts, Replacement] = {}
        self._counted_ahead: dict[Size, Counts] = {}

    def expect(self, sizes: Iterable[Size]) -> None:
        """Count these together, which takes a fifth of the time, before `of` is asked for each."""
        new = [size for size in sizes if size not in self._by_size]
        if len(new) > _FEW_SIZES and self._counts_decide and self._can_count_together:
            self._counted_ahead = self._count(new)

    def of(self, size: Size) -> Replacement:
        """Raises RecordError if the processor refuses the size. Its message lacks only its subject."""
        if (found := self._by_size.get(size)) is None:
            found = self._of_new(size)
            if len(self._by_size) < _MOST_SIZES:
                self._by_size[size] = found
        return found

    def _of_new(self, size: Size) -> Replacement:
        counts = self._counted_ahead.get(size)
        if counts is None and len(self._by_size) >= _FEW_SIZES:
            counts = self._count([size]).get(size)
        if counts is None or not self._counts_decide:
            return self._processed([size])[0]
        if counts not in self._by_counts:
            self._by_counts[counts] = self._one_run(counts) if self._is_one_run else self._processed([size])[0]
        return self._by_counts[counts]

    @functools.cached_property
    def are_independent(self) -> bool:
        """Whether an image gets the same text beside others as it does alone."""
        sizes = _LANDSCAPES[2], _LANDSCAPES[1]
        with contextlib.suppress(RecordError):
            return self._processed(sizes) == [self._processed([size])[0] for size in sizes]
        return False

    @functools.cached_property
    def _ordinary(self) -> list[Replacement]:
        return self._processed([_ORDINARY])

    def _count(self, sizes: Sequence[Size]) -> dict[Size, Counts]:
        """Empty if the processor can't count them all."""
        processor, arguments = self._loaded.processor, self._loaded.call_arguments
        try:
            counted = processor._get_num_multimodal_tokens(image_sizes=[size[::-1] for size in sizes], **arguments)
            tiles = getattr(processor.image_processor, "get_number_of_image_patches", None)
            return {
                (width, height): (int(tokens), repr(tiles and tiles(height, width, dict(arguments))))
                for (width, height), tokens in zip(sizes, counted.num_image_tokens, strict=True)
            }
        except Exception:  # the first is private, and both may refuse a size
            return {}

    @functools.cached_property
    def _trials(self) -> dict[Size, tuple[Counts, Replacement]]:
        trials = {}
        for size in _TRIED_SIZES:
            with contextlib.suppress(RecordError):
                if counts := self._count([size]).get(size):
                    trials[size] = counts, self._processed([size])[0]
        return trials

    @functools.cached_property
    def _can_count_together(self) -> bool:
        return self._count(list(self._trials)) == {size: counts for size, (counts, _) in self._trials.items()}

    @functools.cached_property
    def _counts_decide(self) -> bool:
        by_counts = dict(self._trials.values())
        agree = all(by_counts[counts] == found for counts, found in self._trials.values())
        return agree and 2 * len(self._trials) > len(_TRIED_SIZES)

    @functools.cached_property
    def _is_one_run(self) -> bool:
        return all(found == self._one_run(counts) for counts, found in self._trials.values())

    def _one_run(self, counts: Counts) -> Replacement:
        return Replacement(self._tokens[0], (counts[0],))

    def _processed(self, sizes: Sequence[Size]) -> list[Replacement]:
        """What the processor writes for blank images of these sizes, in one text."""
        from PIL import Image

        loaded = self._loaded
        try:
            with quietly():
                result = loaded.processor(
                    text=[loaded.image_token * len(sizes)],
                    images=[[Image.new("RGB", size) for size in sizes]],
                    add_special_tokens=False,
                    return_text_replacement_offsets=True,
                    **loaded.counting_arguments,
                )
        except MemoryError:
            raise
        except Exception as error:  # a processor is a program, and can fail in any way
            if list(sizes) == [_ORDINARY]:
                remedy = "Check --processor-arg" if loaded.settings.arguments else "Upgrade transformers"
                cause = f"{loaded.settings.processor} fails on any image ({cause_of(error)})"
                raise VarprepError(f"{cause}. {remedy}.") from error
            self._ordinary  # noqa: B018 (raises if the fault is not this image's)
            message = f"has {sizes[0][0]} x {sizes[0][1]} pixels, which the processor refuses ({cause_of(error)})."
            raise RecordError("image refused by the processor", f"{message} Crop or scale it.") from None
        texts = [each["replacement"] for each in (result.get("text_replacement_offsets") or [[]])[0]]
        found = [self._shortened(text) for text in texts]
        if len(found) != len(sizes) or self._ids_of(found) != list(map(int, result["input_ids"][0])):
            raise VarprepError(
                f"varprep can't reproduce the ids that {loaded.settings.processor} gives an image. "
                "Upgrade transformers, or use another model."
            )
        return found

    def _shortened(self, text: str) -> Replacement:
        runs = tuple(len(run[0]) // len(run[1]) for run in self._run.finditer(text))
        return Replacement(self._run.sub(r"\1", text), runs)

    def _ids_of(self, replacements: Sequence[Replacement]) -> list[int] | None:
        ids = np.array(self._engine.encode_one("".join(each.text for each in replacements)), np.int64)
        runs, repeats = [run for each in replacements for run in each.runs], np.ones(len(ids), np.int64)
        if not runs or len(places := np.flatnonzero(np.isin(ids, self.token_ids))) != len(runs):
            return None
        repeats[places] = runs
        return list(np.repeat(ids, repeats).tolist())
