"""Makes pixels with the dataset's own processor, and checks its tokens for each image against the stored ones."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.encode.images.processor import LoadedProcessor, load_processor
from varprep.errors import VarprepError
from varprep.model.images import hex_id
from varprep.model.manifest import ImageSettings
from varprep.store.reader import Reader

_SAMPLED_LENGTHS, _SCANNED_IMAGES = 8, 10_000


@frozen
class StoredImage:
    id: int
    tokens: Ints
    """Those that a row has for it."""


def images_in(row: Mapping[str, Any], view: str = "") -> Iterator[StoredImage]:
    """The images in a row's `input_ids`, or in the ids of a view such as `prompt` or `chosen`."""
    ids, prefix = (row[f"{view}_ids"], f"{view}_") if view else (row["input_ids"], "")
    columns = (row.get(f"{prefix}image_{name}", ()) for name in ("ids", "starts", "lengths"))
    for image_id, start, length in zip(*columns, strict=True):
        yield StoredImage(int(image_id), np.asarray(ids[start : start + length]))


def images_of_batch(rows: Sequence[Mapping[str, Any]]) -> list[StoredImage]:
    """In the order of a collated batch. TRL puts all chosen answers first, and each answer after its prompt."""
    if "input_ids" in rows[0]:
        return [image for row in rows for image in images_in(row)]
    sequences = [(row, view) for answer in ("chosen", "rejected") for row in rows for view in ("prompt", answer)]
    return [image for row, view in sequences for image in images_in(row, view)]


@frozen
class Processed:
    """What a processor makes of some texts and their images. Their tokens lie end to end."""

    ids: Ints
    lengths: Ints
    per_token: dict[str, torch.Tensor]
    """Such as Gemma's `token_type_ids`, by which an image's tokens attend both ways."""
    of_images: dict[str, Any]
    """The pixels, and whatever describes their layout."""


class Pixels:
    """It can be sent to a loader's workers, each of which loads the processor for itself."""

    def __init__(self, reader: Reader, settings: ImageSettings) -> None:
        self.reader, self._settings = reader._for_pixels(), settings
        self.pad_id = reader._manifest.tokenizer.pad_id

    @classmethod
    def of(cls, reader: Reader) -> "Pixels | None":
        """None for a dataset without images. Raises `VarprepError` if its processor now gives other tokens."""
        if reader._manifest.images is None:
            return None
        pixels = cls(reader, reader._manifest.images)
        pixels.check_processor()
        return pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return Pixels, (self.reader, self._settings)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """Those of the tokenizer and the processor."""
        return self.reader._store.tokenizer_files()

    @functools.cached_property
    def loaded(self) -> LoadedProcessor:
        return load_processor(self.files, self._settings.arguments)

    def placeholders(self, ids: Any) -> Ints:
        """The places, counted row after row, of the tokens that a model replaces with an image's features."""
        return np.flatnonzero(np.isin(np.asarray(ids), self._settings.token_ids))

    def process(self, texts: list[str], pictures: list[Any], processor: Any = None) -> Processed:
        """Each text has one picture. They go in one call, so that the processor itself joins their pixels."""
        call = processor or functools.partial(self.loaded.processor, **self.loaded.call_arguments)
        images = [[picture] for picture in pictures]
        outputs = dict(call(text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt"))
        is_token = outputs.pop("attention_mask").bool()
        ids = outputs.pop("input_ids")[is_token].numpy()
        per_token = {name: outputs.pop(name)[is_token] for name in list(outputs) if name.endswith("token_type_ids")}
        return Processed(ids, is_token.sum(1).numpy(), per_token, outputs)

    def process_stored(self, images: Sequence[StoredImage], processor: Any = None) -> Processed:
        """Raises `VarprepError` if the processor gives an image other tokens than the stored ones."""
        pictures = {image.id: self.reader.image(image.id) for image in images}
        marks = [self.loaded.image_token] * len(images)
        processed = self.process(marks, [pictures[image.id] for image in images], processor)
        for image, ids in zip(images, np.split(processed.ids, processed.lengths.cumsum()[:-1]), strict=True):
            if not np.array_equal(self._inner(ids), self._inner(image.tokens)):
                raise VarprepError(self._disagreement(image, ids, is_given=processor is not None))
        return processed

    def _inner(self, ids: Ints) -> Ints:
        """From the first placeholder to the last. The tokens around them depend on the text and the template."""
        places = self.placeholders(ids)
        return ids[places[0] : places[-1] + 1] if len(places) else ids[:0]

    def _disagreement(self, image: StoredImage, ids: Ints, *, is_given: bool) -> str:
        info = self.reader._store.images.describe(image.id)
        made, stored = len(self.placeholders(ids)), len(self.placeholders(image.tokens))
        fault = f"gives {info.name or hex_id(image.id)} ({info.width} x {info.height}) "
        fault += (
            f"{made:,} image tokens, and the rows have {stored:,}" if made != stored else "other tiles than the rows"
        )
        if is_given:
            return (
                f"processing_class {fault}. Leave it out, and the dataset's own processor is saved. To use its "
                "settings, tokenize again with --processor-arg."
            )
        return f"the processor here {fault}. Tokenize again with the version of transformers that you train with."

    def check_processor(self, processor: Any = None) -> None:
        """Compare the dataset's processor as it runs here, or another one, with the stored tokens of some images."""
        for length, number in self._sample.items():
            image = next(image for image in images_of_batch([self.reader[number]]) if len(image.tokens) == length)
            self.process_stored([image], processor)

    @property
    def sample_rows(self) -> list[int]:
        """The numbers of a few rows that have images."""
        return list(self._sample.values())

    @functools.cached_property
    def _sample(self) -> dict[int, int]:
        """Some lengths of the first images, from the shortest to the longest, each with a row that has such a one."""
        store, split = self.reader._store, self.reader._split
        row_by_length: dict[int, int] = {}
        scanned = 0
        for shard in range(len(store.shard_starts(split)) - 1):
            part = store.shard_plan(split, shard)
            segments = part.pieces.segments
            is_image = segments.image != 0
            rows = np.repeat(part.entry_rows, segments.counts)[is_image]
            lengths, firsts = np.unique(segments.length[is_image], return_index=True)
            row_by_length = dict(zip(lengths.tolist(), rows[firsts].tolist(), strict=True)) | row_by_length
            scanned += len(rows)
            if scanned >= _SCANNED_IMAGES:
                break
        ascending = sorted(row_by_length)
        places = np.linspace(0, len(ascending) - 1, min(len(ascending), _SAMPLED_LENGTHS)).round().astype(int)
        return {ascending[place]: row_by_length[ascending[place]] for place in places}

    @functools.cached_property
    def dummy(self) -> Processed:
        """An image that takes few tokens. Some processors give a narrow one fewer tiles."""
        tried = (self.process([self.loaded.image_token], [noise(size)]) for size in ((64, 64), (256, 64)))
        return min(tried, key=lambda processed: len(processed.ids))


def noise(size: tuple[int, int], seed: int = 0) -> Any:
    """A PIL image of this width and height."""
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))
