"""Where the bytes of images are kept while a plan is made over them. A segment names its image by a hash of those."""

import contextlib
import functools
import itertools
import operator
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from varprep.base import digests, files, large
from varprep.base.arrays import Ints, starts_of
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model import checked
from varprep.model.manifest import ImageFile, StoredFile
from varprep.model.pieces import Pieces

NAME_BYTES = 48
ENTRY = np.dtype(
    [("id", "<i8"), ("start", "<i8"), ("size", "<i8"), ("width", "<i4"), ("height", "<i4"), ("name", f"S{NAME_BYTES}")]
)
"""One image in an index, which is sorted by id. It is part of the stored format.

On the way to a dataset, an image that is a local file is not copied. Its `start` is then negative, and `~start` is
where its path stands in place of its bytes, with a zero after it."""
_PACKED_ENTRY = struct.Struct(f"<qqqii{NAME_BYTES}s")
DATA_SUFFIX, INDEX_SUFFIX = ".images", ".index"
_BATCH_BYTES = 2**22
_LONGEST_PATH = 4096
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


@frozen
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

    def read(self, entries: Any, *, keeps_paths: bool = False) -> list[bytes]:
        """The bytes of these images, each checked against its id. With `keeps_paths`, a path stays one."""
        listed = entries[["id", "start", "size"]].tolist()
        starts = [start if start >= 0 else ~start for _, start, _ in listed]
        sizes = [size if start >= 0 else _LONGEST_PATH for _, start, size in listed]
        found = self._ranges(starts, sizes)
        for place, (image, start, size) in enumerate(listed):
            if start < 0:
                path = found[place].partition(b"\0")[0]
                found[place] = path + b"\0" if keeps_paths else _read_original(os.fsdecode(path), image, size)
            elif image_id(found[place]) != image:
                raise _damage_error(self.path)
        return found

    def _ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        try:
            if files.is_url(self.folder):
                from varprep.base import ranges  # which is slow to import

                return ranges.read(self.path, starts, list(map(operator.add, starts, sizes)))
            with open(self.path, "rb", buffering=0) as stream:
                return [os.pread(stream.fileno(), size, start) for start, size in zip(starts, sizes, strict=True)]
        except FileNotFoundError:
            raise _damage_error(self.path) from None

    def located(self) -> "LocatedImages":
        entries = self.entries()
        return LocatedImages((self,), np.zeros(len(entries), np.int32), entries)

    def delete(self) -> None:
        for stored in (self.data, self.index):
            files.remove(files.join(self.folder, stored.path))


@frozen
class LocatedImages:
    """Some images, each with the number of a buffer that has it, and its entry there."""

    buffers: Sequence[ImageBuffer]
    numbers: Ints
    entries: Any

    def part(self, start: int, stop: int) -> "LocatedImages":
        """A copy with only the buffers that it needs, as a task takes it."""
        used, numbers = np.unique(self.numbers[start:stop], return_inverse=True)
        return LocatedImages([self.buffers[number] for number in used], numbers, np.array(self.entries[start:stop]))

    def batches(self, *, keeps_paths: bool = False) -> Iterator[ImageBatch]:
        for start, stop in large.stretches(self.entries["size"], _BATCH_BYTES) if len(self.entries) else ():
            some, found = self.part(start, stop), dict[int, bytes]()
            for number, buffer in enumerate(some.buffers):
                places = np.flatnonzero(some.numbers == number)
                found.update(
                    zip(places.tolist(), buffer.read(some.entries[places], keeps_paths=keeps_paths), strict=True)
                )
            parts = [found[place] for place in range(len(found))]
            starts = starts_of(np.array(list(map(len, parts))))
            some.entries["start"] = np.where(keeps_paths & (some.entries["start"] < 0), ~starts, starts)
            yield ImageBatch(some.entries, b"".join(parts))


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
        entries = batch.entries.copy()
        starts = entries["start"]
        starts += np.where(starts < 0, -self._size, self._size)
        self._write(entries.tobytes(), batch.data)

    def add_one(self, image: int, data: bytes, size: tuple[int, int], name: str, path: str | None) -> None:
        """With the `path` of a local file, only that is kept."""
        short = name.encode(errors="replace")[-NAME_BYTES:].decode(errors="ignore").encode()
        start, held = (self._size, data) if path is None else (~self._size, os.fsencode(path) + b"\0")
        self._write(_PACKED_ENTRY.pack(image, start, len(data), *size, short), held)

    def _write(self, entries: bytes, data: Any) -> None:
        if self._data is None:
            self._data = self._open_files.enter_context(checked.checked_writer(self._folder, self._name + DATA_SUFFIX))
        self._entries += entries
        self._data.write(data)
        self._size += len(data)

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


def read_start(path: str, size: int) -> bytes:
    """Up to `size` bytes of a local file, in half the system calls of `open`. It doesn't wait for a named pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _read_original(path: str, image: int, size: int) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if image_id(data := read_start(path, size)) == image:
            return data
    raise VarprepError(
        f"the image {path} is gone or has changed since `tokenize` read it. Tokenize again. If a pipe leads to another "
        "machine or is kept, pass --layout indexed to the stage that writes it, which sends the images along."
    )


def _damage_error(path: str) -> VarprepError:
    return VarprepError(f"{files.redact(path)} is missing or damaged. Copy the dataset or build it again.")


def _not_held(image: int) -> VarprepError:
    return VarprepError(f"the dataset has no image {hex_id(image)}. If one of its rows names that, build it again.")
