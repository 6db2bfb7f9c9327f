"""Reads a file that a manifest lists, and notices when it is damaged or was replaced."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import xxhash

from varprep.base import files
from varprep.errors import VarprepError
from varprep.model.manifest import StoredFile

Identity = tuple[int, int]
"""A local file's inode and time of change. Files of two datasets can have the same name and size."""


class ListedFile:
    """The bytes of a listed file, mapped if it is local. Nothing is checked but that it is there."""

    def __init__(self, folder: str, stored: StoredFile) -> None:
        self.stored, self.path = stored, files.join(folder, stored.path)
        self._hasher, self._hashed = xxhash.xxh3_128(), 0
        try:
            if files.is_url(self.path):
                from varprep.base import ranges  # which is slow to import

                self.data = pa.py_buffer(ranges.read(self.path, [0], [max(stored.size, 0) + 1])[0])
            else:
                with pa.memory_map(self.path) as mapped:
                    self.data = mapped.read_buffer()
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) or os.path.isdir(self.path):
                raise damage_error(self.path, "is missing") from None
            raise

    def fault(self, *, checksum: bool = True) -> str | None:
        """How it differs from what the manifest says, if it does."""
        if self.data.size != self.stored.size:
            return _wrong_size(self.data.size, self.stored)
        if checksum:
            self._hash_to(self.data.size)
            if self._hasher.hexdigest() != self.stored.checksum:
                return "does not match its checksum"
        return None

    def batches(self, *, without: Collection[str] = (), validate: bool = False) -> Iterator[pa.RecordBatch]:
        """Its Arrow batches, `without` these columns.

        `validate` is for a file whose `fault` is asked only afterwards. That also hashes each batch as it comes, while
        it is in the processor's cache.
        """
        try:
            names = pa.ipc.open_stream(self.data).schema.names  # a name that isn't UTF-8 fails only here
            wanted = [index for index, name in enumerate(names) if name not in without]
            stream = pa.BufferReader(self.data)
            for record in pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted)):
                if validate:
                    self._hash_to(stream.tell())
                    record.validate(full=True)
                yield record
        except (OSError, ValueError, pa.ArrowException) as error:
            raise broken_stream(self.path) from error

    def _hash_to(self, stop: int) -> None:
        self._hasher.update(self.data.slice(self._hashed, stop - self._hashed))
        self._hashed = stop


def read_listed(folder: str, stored: StoredFile, *, checksum: bool = True) -> ListedFile:
    """The file, if it has the listed size and `checksum`."""
    file = ListedFile(folder, stored)
    if fault := file.fault(checksum=checksum):
        raise damage_error(file.path, fault)
    return file


def identity(path: str) -> Identity | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_ctime_ns


def written_in_place(path: str, before: Identity | None) -> Identity | None:
    """The file's identity, if it has changed within its inode. A mapping shows that, but no rename or deletion."""
    now = identity(path)
    return now if now != before and now and before and now[0] == before[0] else None


def versions_of(folder: str, listed: Sequence[StoredFile]) -> list[Any]:
    """What tells each of these files from one that takes its place later. Raises if one is missing or cut."""
    paths = [files.join(folder, stored.path) for stored in listed]
    versions: list[Any]
    if files.is_url(folder):
        from varprep.base import ranges

        versions = ranges.versions(paths)
        sizes = [version and version.size for version in versions]
    else:
        versions = list(map(identity, paths))
        sizes = list(map(files.size, paths))
    for path, stored, version, size in zip(paths, listed, versions, sizes, strict=True):
        if version is None:
            raise damage_error(path, "is missing")
        if size not in (None, stored.size):
            raise damage_error(path, _wrong_size(size, stored))
    return versions


def _wrong_size(size: int, stored: StoredFile) -> str:
    return f"has {size:,} bytes, not {stored.size:,}"


def damage_error(path: str, fault: str) -> VarprepError:
    return VarprepError(f"{files.redact(path)} {fault}. Copy the dataset or build it again.")


def broken_stream(path: str) -> VarprepError:
    return damage_error(path, "is not a whole Arrow stream")


def replaced_error(location: str) -> VarprepError:
    return VarprepError(f"{files.redact(location)} was replaced or changed after it was opened. Open it again.")
