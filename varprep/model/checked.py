"""Files that are written with their checksum."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import xxhash

from varprep.base import files
from varprep.model.manifest import StoredFile

_WRITE_SIZE = 1 << 20
"""So much stays in the processor's cache between hashing and writing. And for a write of 2 MiB, Linux takes a huge
page, which a virtual machine must often get back from its host first: that makes writing several times as slow."""


class CheckedWriter:
    """A write-only stream that hashes what passes through it. Arrow can write to it."""

    closed = False

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self._hasher = xxhash.xxh3_128()
        self._size = 0

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _WRITE_SIZE):
            piece = view[start : start + _WRITE_SIZE]
            self._hasher.update(piece)
            self._stream.write(piece)
        self._size += len(view)

    @property
    def stored(self) -> StoredFile:
        return StoredFile(self._name, self._size, self._hasher.hexdigest())


@contextlib.contextmanager
def checked_writer(folder: str, name: str) -> Iterator[CheckedWriter]:
    """Write `name` below `folder`, whole or not at all."""
    with files.atomic_writer(files.join(folder, name)) as stream:
        yield CheckedWriter(stream, name)


def write(folder: str, name: str, data: Any) -> StoredFile:
    with checked_writer(folder, name) as writer:
        writer.write(data)
    return writer.stored


def is_intact(folder: str, stored: StoredFile) -> bool:
    """Whether a file is as it was written. An object store keeps whole objects, so there the size says it."""
    path = files.join(folder, stored.path)
    return files.size(path) == stored.size and (files.is_url(path) or files.digest(path) == stored.checksum)
