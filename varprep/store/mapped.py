"""A local split's Arrow batches by row number, mapped when they are first wanted.

A reader lives for days, and its folder may be replaced meanwhile. Shards of two datasets can have the same names and
sizes, so each is known by its inode and its time of change, and where those differ, by its checksum.
"""

import functools
import itertools
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from varprep.base import digests
from varprep.errors import VarprepError
from varprep.model.manifest import Shard, StoredFile
from varprep.store import folder

_MOST_MAPPED = 2048  # far below the system's limit on mappings; a mapping holds no descriptor


@dataclass(frozen=True)
class KnownShard:
    """A shard, and which file it was when its manifest was read."""

    rows: int
    stored: StoredFile
    identity: tuple[int, int] | None


def identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_ctime_ns


def known(location: str, shards: Sequence[Shard]) -> list[KnownShard]:
    """These shards as they are now. One that is missing or cut is an error here, not hours into a run."""
    found = []
    for shard in shards:
        path = os.path.join(location, shard.data.path)
        found.append(KnownShard(shard.rows, shard.data, identity(path)))
        if found[-1].identity is None or os.path.getsize(path) != shard.data.size:
            folder.read_stored(location, shard.data, check=False)  # says what is wrong with it
    return found


def replaced(location: str) -> VarprepError:
    return VarprepError(f"{location} was replaced or changed after it was opened. Open it again.")


class MappedShard:
    """The messages of one shard. None is decoded, and so none decompressed, until it is asked for."""

    def __init__(self, location: str, shard: KnownShard) -> None:
        self._location, self._shard, self._path = location, shard, os.path.join(location, shard.stored.path)
        try:
            self._data = folder.read_stored(location, shard.stored, check=False)
        except VarprepError as error:
            raise replaced(location) from error
        self._identity = identity(self._path)
        if self._identity != shard.identity:
            self._compare_checksum()
        try:
            schema, *self._messages = pa.ipc.MessageReader.open_stream(self._data)
            self._schema = pa.ipc.read_schema(schema)
            counts = (sizes_in(message.metadata.to_pybytes())[0] for message in self._messages)
            self.starts = list(itertools.accumulate(counts, initial=0))
            """The first row of each batch, and last the number of rows."""
            if self.starts[-1] != shard.rows:
                raise ValueError("the counts differ")
        except (OSError, ValueError, struct.error, pa.ArrowException) as error:
            raise self._damaged() from error

    def batch(self, index: int) -> pa.RecordBatch:
        try:
            record = pa.ipc.read_record_batch(self._messages[index], self._schema)
            record.validate()
        except (OSError, pa.ArrowException) as error:
            raise self._damaged() from error
        return record

    def check(self) -> None:
        """Raise if the file was written over in place. A mapping outlives a rename or a deletion, but shows a write."""
        now = identity(self._path)
        if now != self._identity and now and self._identity and now[0] == self._identity[0]:
            if os.path.getsize(self._path) != self._data.size:  # reading past a file's end would kill the process
                raise replaced(self._location)
            self._compare_checksum()
            self._identity = now

    def _compare_checksum(self) -> None:
        if digests.of_bytes(self._data) != self._shard.stored.checksum:
            raise replaced(self._location)

    def _damaged(self) -> VarprepError:
        return folder.damaged(self._path, "is not a whole Arrow stream")


def mapper(location: str, shards: Sequence[KnownShard]) -> Callable[[int], MappedShard]:
    """A function from a shard's index to the shard, which keeps the latest ones mapped."""
    return functools.lru_cache(_MOST_MAPPED)(lambda index: MappedShard(location, shards[index]))


def sizes_in(data: bytes) -> tuple[int, int]:
    """A batch's rows and the bytes of its body, from its header's flatbuffer. pyarrow must have the body to tell."""

    def number(code: str, place: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, place)[0])

    def field(table: int, index: int) -> int:
        return table + number("H", table - number("i", table) + 4 + 2 * index)

    header = field(number("I", 0), 2)
    return number("q", field(header + number("I", header), 0)), number("q", field(number("I", 0), 3))
