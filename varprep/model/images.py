"""Where the bytes of images are kept while a plan is made over them. A segment names its image by a hash of those."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from varprep.base import digests, files, large
from varprep.base.arrays import Ints, starts_of
from varprep.errors import VarprepError
from varprep.model import checked
from varprep.model.manifest import ImageFile, StoredFile
from varprep.model.pieces import Pieces

NAME_BYTES = 48
ENTRY = np.dtype(
    [("id", "<i8"), ("start", "<i8"), ("size", "<i8"), ("width", "<i4"), ("height", "<i4"), ("name", f"S{NAME_BYTES}")]
)
"""One image in an index, which is sorted by id. It is part of the stored format."""
DATA_SUFFIX, INDEX_SUFFIX = ".images", ".index"
_BATCH_BYTES = 2**22
_CACHED_INDEXES = 4096


def image_id(data: bytes) -> int:
    """A positive int64, so that every array type that a reader gives can hold it."""
    return xxhash.xxh3_64_intdigest(data) >> 1 or 1


def hex_id(image: int) -> str:
    return f"{image:016x}"


def ids_in(tables: Iterable[Pieces]) -> Ints:
    """The distinct images of some pieces, rising."""
    found = large.Growing()
    found.append(np.zeros(0, np.int64))
    for pieces in (table.only() for table in tables if table.has_images):
        for chunk in pieces.chunks():
            images = pieces[chunk].listed_segments().image
            found.append(np.unique(images[images != 0]))
    ids = found.finish()
    return large.unique(ids) if len(ids) else ids


class ImageInfo(NamedTuple):
    name: str
    """The end of its file's name. Empty if a record held the bytes."""
    width: int
    height: int
    size: int


class ImageBatch(NamedTuple):
    """Some images end to end."""

    entries: Any
    data: Any

    @classmethod
    def single(cls, image: int, data: bytes, width: int, height: int, name: str) -> "ImageBatch":
        short = name.encode(errors="replace")[-NAME_BYTES:].decode(errors="ignore").encode()
        return cls(np.array([(image, 0, len(data), width, height, short)], ENTRY), data)


@dataclass(frozen=True)
class ImageBuffer:
    """Images end to end in one file, with their index beside it: in scratch space, or in a dataset."""

    folder: str
    data: StoredFile
    index: StoredFile
    listed: ImageFile | None = None
    """How a manifest lists it, if it belongs to a dataset."""

    @property
    def path(self) -> str:
        return files.join(self.folder, self.data.path)

    def may_hold(self, image: int) -> bool:
        return self.listed is None or self.listed.first <= hex_id(image) <= self.listed.last

    def entries(self) -> Any:
        path = files.join(self.folder, self.index.path)
        with contextlib.suppress(FileNotFoundError):
            if digests.of_bytes(index := files.read(path)) == self.index.checksum:
                return np.frombuffer(index, ENTRY)
        raise _damage_error(path)

    def read(self, entries: Any) -> list[bytes]:
        """The bytes of these images, each checked against its id."""
        starts, stops = entries["start"].tolist(), (entries["start"] + entries["size"]).tolist()
        try:
            if files.is_url(self.folder):
                from varprep.base import ranges  # which is slow to import

                found = ranges.read(self.path, starts, stops)
            else:
                found = list(map(functools.partial(files.read, self.path), starts, stops))
        except FileNotFoundError:
            raise _damage_error(self.path) from None
        if list(map(image_id, found)) != entries["id"].tolist():
            raise _damage_error(self.path)
        return found

    def batches(self) -> Iterator[ImageBatch]:
        entries = self.entries()
        return LocatedImages((self,), np.zeros(len(entries), np.int32), entries).batches()

    def delete(self) -> None:
        for stored in (self.data, self.index):
            files.remove(files.join(self.folder, stored.path))


@dataclass(frozen=True)
class LocatedImages:
    """Some images, each with the number of a buffer that has it, and its entry there."""

    buffers: Sequence[ImageBuffer]
    numbers: Ints
    entries: Any

    def part(self, start: int, stop: int) -> "LocatedImages":
        """A copy with only the buffers that it needs, as a task takes it."""
        used, numbers = np.unique(self.numbers[start:stop], return_inverse=True)
        return LocatedImages([self.buffers[number] for number in used], numbers, np.array(self.entries[start:stop]))

    def batches(self) -> Iterator[ImageBatch]:
        for start, stop in large.stretches(self.entries["size"], _BATCH_BYTES) if len(self.entries) else ():
            some, found = self.part(start, stop), dict[int, bytes]()
            for number, buffer in enumerate(some.buffers):
                places = np.flatnonzero(some.numbers == number)
                found.update(zip(places.tolist(), buffer.read(some.entries[places]), strict=True))
            some.entries["start"] = starts_of(some.entries["size"])
            yield ImageBatch(some.entries, b"".join(found[place] for place in range(len(found))))


class Images:
    """The images that a dataset's pieces may name. It may hold others too, and some twice."""

    def __init__(self, buffers: Iterable[ImageBuffer] = ()) -> None:
        self.buffers = tuple(dict.fromkeys(buffers))
        self._entries_of = functools.lru_cache(_CACHED_INDEXES)(ImageBuffer.entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return Images, (self.buffers,)

    @classmethod
    def join(cls, sets: Iterable["Images"]) -> "Images":
        return cls(itertools.chain.from_iterable(images.buffers for images in sets))

    def read(self, image: int) -> bytes:
        buffer, entry = self._find(int(image))
        return buffer.read(entry)[0]

    def describe(self, image: int) -> ImageInfo:
        (entry,) = self._find(int(image))[1]
        return ImageInfo(entry["name"].decode(errors="replace"), *(int(entry[key]) for key in ImageInfo._fields[1:]))

    def _find(self, image: int) -> tuple[ImageBuffer, Any]:
        for buffer in self.buffers:
            if buffer.may_hold(image):
                entries = self._entries_of(buffer)
                place = int(np.searchsorted(entries["id"], image))
                if place < len(entries) and entries["id"][place] == image:
                    return buffer, entries[place : place + 1]
        raise _not_held(image)

    def locate(self, ids: Ints) -> LocatedImages:
        """Each of these rising ids in the first buffer that has it."""
        numbers, entries = large.zeros(len(ids), np.int32), large.zeros(len(ids), ENTRY)
        for number, buffer in enumerate(self.buffers if len(ids) else ()):
            own = buffer.entries()
            places = np.minimum(np.searchsorted(ids, own["id"]), len(ids) - 1)
            is_new = (ids[places] == own["id"]) & (entries["id"][places] == 0)
            numbers[places[is_new]], entries[places[is_new]] = number, own[is_new]
        if len(missing := large.where(np.logical_not, entries["id"])):
            raise _not_held(int(ids[missing[0]]))
        return LocatedImages(self.buffers, numbers, entries)


class ImageWriter:
    """Writes one buffer, or nothing if it is given no image. Use it in a `with` block, and ask for `buffer` after."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name
        self._open_files = contextlib.ExitStack()
        self._data: checked.CheckedWriter | None = None
        self._entries, self._size = bytearray(), 0
        self.buffer: ImageBuffer | None = None

    def __enter__(self) -> "ImageWriter":
        return self

    def add(self, batch: ImageBatch) -> None:
        if self._data is None:
            self._data = self._open_files.enter_context(checked.checked_writer(self._folder, self._name + DATA_SUFFIX))
        entries = batch.entries.copy()
        entries["start"] += self._size
        self._entries += entries.tobytes()
        self._data.write(batch.data)
        self._size += len(batch.data)

    @property
    def size(self) -> int:
        return self._size

    def __exit__(self, *error: Any) -> None:
        self._open_files.__exit__(*error)
        if self._data is not None and error[0] is None:
            entries = np.frombuffer(self._entries, ENTRY)
            index = entries[np.unique(entries["id"], return_index=True)[1]].tobytes()
            stored = checked.write(self._folder, self._name + INDEX_SUFFIX, index)
            self.buffer = ImageBuffer(self._folder, self._data.stored, stored)


def _damage_error(path: str) -> VarprepError:
    return VarprepError(f"{files.redact(path)} is missing or damaged. Copy the dataset or build it again.")


def _not_held(image: int) -> VarprepError:
    return VarprepError(f"the dataset has no image {hex_id(image)}. If one of its rows names that, build it again.")
