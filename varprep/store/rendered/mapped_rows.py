"""Rendered rows in a local folder. A shard is mapped when it is first wanted.

A reader lives for days, and its folder may be replaced meanwhile. So each shard must still have the identity that it
had at first, or else the same checksum.
"""

import functools
import itertools
import os
import struct
from collections.abc import Iterator, Sequence

import pyarrow as pa

from varprep.base import digests
from varprep.errors import VarprepError
from varprep.model.manifest import Manifest, Shard
from varprep.store.listed_files import Identity, broken_stream, identity, read_listed, replaced_error, written_in_place
from varprep.store.numpy_rows import Columns, NumpyView
from varprep.store.row_sources import overlaps

_MOST_MAPPED = 2048  # far below the system's limit on mappings; a mapping holds no descriptor
_MOST_VIEWED, _MOST_DECOMPRESSED = 4096, 8  # Arrow batches; each of the second kind takes several megabytes


class MappedRows:
    is_remote = False

    def __init__(self, folder: str, manifest: Manifest, shards: Sequence[Shard], versions: Sequence[Identity]) -> None:
        self._starts = [0, *itertools.accumulate(shard.rows for shard in shards)]
        self._shard = functools.lru_cache(_MOST_MAPPED)(lambda n: _MappedShard(folder, shards[n], versions[n]))
        cached = functools.lru_cache(_MOST_DECOMPRESSED if manifest.compression else _MOST_VIEWED)
        self._view = cached(lambda shard, index: NumpyView(shard.batch(index), manifest.kept_columns))

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        return map(self._parts, spans)

    def _parts(self, span: slice) -> list[Columns]:
        parts = []
        for number, start, stop in overlaps(self._starts, span.start, span.stop):
            shard = self._shard(number)
            shard.check_unchanged()
            for index, low, high in overlaps(shard.starts, start, stop):
                parts.append(self._view(shard, index).rows(low, high))
        return parts


class _MappedShard:
    """The messages of one shard. None is decoded, and so none decompressed, until it is asked for."""

    def __init__(self, folder: str, shard: Shard, opened_as: Identity) -> None:
        try:
            file = read_listed(folder, shard.data, checksum=False)
        except VarprepError as error:
            raise replaced_error(folder) from error
        self._folder, self._checksum, self._path, self._data = folder, shard.data.checksum, file.path, file.data
        self._identity = identity(self._path)
        if self._identity != opened_as:
            self._compare_checksum()
        try:
            schema, *self._messages = pa.ipc.MessageReader.open_stream(self._data)
            self._schema = pa.ipc.read_schema(schema)
            counts = (sizes_in(message.metadata.to_pybytes())[0] for message in self._messages)
            self.starts = [0, *itertools.accumulate(counts)]
            """The first row of each batch, and last the number of rows."""
            if self.starts[-1] != shard.rows:
                raise ValueError("the counts differ")
        except (OSError, ValueError, struct.error, pa.ArrowException) as error:
            raise broken_stream(self._path) from error

    def batch(self, index: int) -> pa.RecordBatch:
        try:
            record = pa.ipc.read_record_batch(self._messages[index], self._schema)
            record.validate()
        except (OSError, pa.ArrowException) as error:
            raise broken_stream(self._path) from error
        return record

    def check_unchanged(self) -> None:
        if now := written_in_place(self._path, self._identity):
            if os.path.getsize(self._path) != self._data.size:  # reading past a file's end would kill the process
                raise replaced_error(self._folder)
            self._compare_checksum()
            self._identity = now

    def _compare_checksum(self) -> None:
        if digests.of_bytes(self._data) != self._checksum:
            raise replaced_error(self._folder)


def sizes_in(data: bytes) -> tuple[int, int]:
    """A batch's rows and the bytes of its body, from its header's flatbuffer. pyarrow must have the body to tell."""

    def number(code: str, place: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, place)[0])

    def field(table: int, index: int) -> int:
        return table + number("H", table - number("i", table) + 4 + 2 * index)

    header = field(number("I", 0), 2)
    return number("q", field(header + number("I", header), 0)), number("q", field(number("I", 0), 3))
