"""Some rows of a rendered shard in an object store, without the rest of it.

Arrow reads a batch in place. So it is given a buffer as large as the batch, in which only the wanted bytes are filled.
"""

import mmap
import struct
import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from varprep.base import files, ranges
from varprep.base.arrays import Ints, copy_spans
from varprep.model.manifest import Shard
from varprep.store import fetching, folder, mapped

_PREFIX = 8  # bytes before a message's header: a mark, and the header's length
_USUAL_HEADER = 2048


def known(location: str, shards: Sequence[Shard]) -> list[ranges.Version]:
    """These shards as they are now. One that is missing or cut is an error here, not hours into a run."""
    urls, found = [files.join(location, shard.data.path) for shard in shards], []
    for shard, url, version in zip(shards, urls, ranges.versions(urls), strict=True):
        if version is None:
            raise folder.damaged(url, "is missing")
        if version.size not in (None, shard.data.size):
            raise folder.damaged(url, f"has {version.size:,} bytes, not {shard.data.size:,}")
        found.append(version)
    return found


class RemoteShard:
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
                    count, body = mapped.sizes_in(header[_PREFIX:])
                except struct.error as error:
                    raise folder.damaged(self._url, "is not a whole Arrow stream") from error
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
                copy_spans(*fetching.ranges(self._url, offset + lows, offset + highs), highs - lows, data, lows)

        def bounds(buffer: pa.Buffer) -> Ints:
            start = buffer.address - data.ctypes.data
            return np.array([[start, start + buffer.size]])

        try:
            if self._is_compressed:
                fill([np.array([[len(header), len(data)]])])
            record = pa.ipc.read_record_batch(pa.ipc.read_message(pa.py_buffer(data)), self._schema)
            if not self._is_compressed:
                lists = [column for column in record.columns if column.type.num_fields]
                fill([bounds(b) for c in record.columns for b in c.buffers()[: -1 if c.type.num_fields else None] if b])
                fill([bounds(c.buffers()[-1])[0, 0] + _value_bytes(c, spans) for c in lists if c.buffers()[-1]])
            record.validate()
        except (OSError, ValueError, pa.ArrowException) as error:
            raise folder.damaged(self._url, "is not a whole Arrow stream") from error
        return record

    def _header_at(self, offset: int) -> bytes:
        size = _USUAL_HEADER
        while offset + _PREFIX < self._size:
            stop = min(offset + size, self._size)
            data = fetching.ranges(self._url, np.array([offset]), np.array([stop]))[0].tobytes()
            size = _PREFIX + int.from_bytes(data[4:_PREFIX], "little")
            if not data.startswith(b"\xff" * 4) or offset + size > self._size:
                break
            if size <= len(data):
                return data[:size]
        raise folder.damaged(self._url, "is not a whole Arrow stream")


def _value_bytes(column: pa.Array, spans: Ints) -> Ints:
    """The bytes of a list column's innermost values that hold these spans of its entries."""
    if pa.types.is_fixed_size_list(column.type):
        return _value_bytes(column.values, spans * column.type.list_size)
    if pa.types.is_list(column.type):
        return _value_bytes(column.values, np.frombuffer(column.buffers()[1], np.int32)[spans].astype(np.int64))
    places: Ints = (spans * column.type.bit_width + np.array([0, 7])) // 8
    return places
