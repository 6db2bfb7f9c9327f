"""Rendered rows in an object store. Only the bytes of the wanted rows are fetched.

Arrow reads a batch in place. So it is given a buffer as large as the batch, in which only the wanted bytes are filled.
"""

import functools
import itertools
import mmap
import os
import struct
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from varprep.base import files, ranges
from varprep.base.arrays import Ints, copy_spans
from varprep.errors import VarprepError
from varprep.model.manifest import Manifest, Shard
from varprep.store import remote_ranges
from varprep.store.listed_files import broken_stream, replaced_error
from varprep.store.numpy_rows import Columns, NumpyView
from varprep.store.rendered.mapped_rows import sizes_in
from varprep.store.row_sources import overlaps

_PREFIX = 8  # bytes before a message's header: a mark, and the header's length
_USUAL_HEADER = 2048
_MOST_REMOTE_SHARDS, _REQUESTS = 256, 16


class RemoteRows:
    """Rendered rows have no checksums of their parts. So after each read, its shards must be as they were at first."""

    is_remote = True

    def __init__(
        self, url: str, manifest: Manifest, shards: Sequence[Shard], versions: Sequence[ranges.Version]
    ) -> None:
        self._url, self._shards, self._versions = url, shards, versions
        self._starts, self._kept = [0, *itertools.accumulate(shard.rows for shard in shards)], manifest.kept_columns
        self._opened = functools.lru_cache(_MOST_REMOTE_SHARDS)(
            lambda index, process: _RemoteShard(url, self._shards[index], is_compressed=bool(manifest.compression))
        )

    def _shard(self, index: int) -> "_RemoteShard":
        """A fork opens its own, since one of its parent's threads may have held a shard's lock."""
        return self._opened(index, os.getpid())

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        try:
            rows = self._fetch(spans)
        except files.StoreError:
            raise
        except VarprepError:  # another dataset's bytes look like damage
            self._check_unchanged(spans)
            raise
        self._check_unchanged(spans)
        return rows

    def _check_unchanged(self, spans: Sequence[slice]) -> None:
        for index in {index for span in spans for index, _, _ in overlaps(self._starts, span.start, span.stop)}:
            if ranges.version(files.join(self._url, self._shards[index].data.path)) != self._versions[index]:
                self._opened.cache_clear()
                raise replaced_error(self._url)

    def _fetch(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        shard_at = functools.cache(self._shard)  # the shared cache may drop a shard, and what was walked of it
        places: list[list[tuple[tuple[int, int], int, int]]] = []
        wanted: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for span in spans:
            places.append([])
            for number, start, stop in overlaps(self._starts, span.start, span.stop):
                for index, low, high in overlaps(shard_at(number).starts_up_to(stop), start, stop):
                    places[-1].append(((number, index), low, high))
                    wanted.setdefault((number, index), []).append((low, high))
        with ThreadPoolExecutor(_REQUESTS) as pool:
            records = pool.map(lambda key: shard_at(key[0]).batch(key[1], np.array(wanted[key])), wanted)
            views = {key: NumpyView(record, self._kept) for key, record in zip(wanted, records, strict=True)}
        return ([views[key].rows(low, high) for key, low, high in parts] for parts in places)


class _RemoteShard:
    def __init__(self, location: str, shard: Shard, *, is_compressed: bool) -> None:
        self._url, self._size = files.join(location, shard.data.path), shard.data.size
        self._is_compressed, self._lock = is_compressed, threading.Lock()
        header = self._header_at(0)
        self._schema = pa.ipc.read_schema(pa.py_buffer(header))
        self._headers: list[bytes] = []
        self._offsets, self._starts = [len(header)], [0]

    def starts_up_to(self, rows: int) -> list[int]:
        """The first row of each batch, as far as it takes to hold this many. A stream has no index, so it is walked."""
        with self._lock:
            while self._starts[-1] < rows:
                header = self._header_at(self._offsets[-1])
                try:
                    count, body = sizes_in(header[_PREFIX:])
                except struct.error as error:
                    raise broken_stream(self._url) from error
                self._headers.append(header)
                self._offsets.append(self._offsets[-1] + len(header) + body)
                self._starts.append(self._starts[-1] + count)
            return list(self._starts)

    def batch(self, index: int, spans: Ints) -> pa.RecordBatch:
        """A batch in which only the rows from each `spans[i, 0]` to `spans[i, 1]` may be used."""
        header, offset = self._headers[index], self._offsets[index]
        data = np.frombuffer(mmap.mmap(-1, self._offsets[index + 1] - offset), np.uint8)
        data[: len(header)] = np.frombuffer(header, np.uint8)

        def fill(wanted: list[Ints]) -> None:
            lows, highs = np.concatenate([np.zeros((0, 2), np.int64), *wanted]).T
            lows, highs = lows[highs > lows], highs[highs > lows]
            if len(lows):
                copy_spans(*remote_ranges.ranges(self._url, offset + lows, offset + highs), highs - lows, data, lows)

        def bounds(buffer: pa.Buffer) -> Ints:
            start = buffer.address - data.ctypes.data
            return np.array([[start, start + buffer.size]])

        try:
            if self._is_compressed:
                fill([np.array([[len(header), len(data)]])])
            record = pa.ipc.read_record_batch(pa.ipc.read_message(pa.py_buffer(data)), self._schema)
            if not self._is_compressed:
                lists = [column for column in record.columns if column.type.num_fields]
                fill([bounds(buffer) for column in record.columns for buffer in _whole_buffers(column)])
                fill([bounds(c.buffers()[-1])[0, 0] + _value_bytes(c, spans) for c in lists if c.buffers()[-1]])
            record.validate()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise broken_stream(self._url) from error
        return record

    def _header_at(self, offset: int) -> bytes:
        size = _USUAL_HEADER
        while offset + _PREFIX < self._size:
            stop = min(offset + size, self._size)
            data = remote_ranges.ranges(self._url, np.array([offset]), np.array([stop]))[0].tobytes()
            size = _PREFIX + int.from_bytes(data[4:_PREFIX], "little")
            if not data.startswith(b"\xff" * 4) or offset + size > self._size:
                break
            if size <= len(data):
                return data[:size]
        raise broken_stream(self._url)


def _whole_buffers(column: pa.Array) -> list[pa.Buffer]:
    """The buffers that are small enough to fetch whole: all but the innermost values of a list column."""
    buffers = column.buffers()[:-1] if column.type.num_fields else column.buffers()
    return [buffer for buffer in buffers if buffer]


def _value_bytes(column: pa.Array, spans: Ints) -> Ints:
    """The bytes of a list column's innermost values that hold these spans of its entries."""
    if pa.types.is_fixed_size_list(column.type):
        return _value_bytes(column.values, spans * column.type.list_size)
    if pa.types.is_list(column.type):
        return _value_bytes(column.values, np.frombuffer(column.buffers()[1], np.int32)[spans].astype(np.int64))
    places: Ints = (spans * column.type.bit_width + np.array([0, 7])) // 8
    return places
