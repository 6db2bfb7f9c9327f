"""Parquet. Small row groups are blocks by reference; a file with large ones is streamed."""

import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from varprep import digests
from varprep.sources.blocks import Block, Cutting
from varprep.sources.opening import Opened, read_range
from varprep.sources.records import Records
from varprep.sources.stream import CHUNK
from varprep.sources.tables import decoding, table_blocks, to_records

_LARGEST_GROUP = 16 << 20
_MOST_ROWS = 1 << 18


def cut(opened: Opened) -> Cutting:
    if opened.path is None or opened.size is None:
        return Cutting(_streamed(opened))
    with decoding(opened.name, "Parquet"):
        tail = read_range(opened.path, opened.name, max(opened.size - 8, 0), opened.size) if opened.size else b""
        length = int.from_bytes(tail[:4], "little") + 8 if tail.endswith(b"PAR1") else len(tail)
        footer = max(opened.size - length, 0)
        file = pq.ParquetFile(pa.BufferReader(tail and read_range(opened.path, opened.name, footer, opened.size)))
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    most = min(_LARGEST_GROUP, opened.limit)
    # Dictionary encoding can make a group of very many rows look small.
    if any(group.total_byte_size > most or group.num_rows > _MOST_ROWS for group in groups):
        return Cutting(_streamed(opened))
    whole = _File(opened.name, opened.path, footer, opened.size, file.schema_arrow.remove_metadata().to_string())
    return Cutting(_references(whole, groups, opened.block_size), by_reference=True)


def _streamed(opened: Opened) -> Iterator[Block]:
    with opened.seekable() as stored, decoding(opened.name, "Parquet"):
        file = pq.ParquetFile(stored, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True)
        yield from table_blocks(_batches(file, opened), opened)


def _batches(file: pq.ParquetFile, opened: Opened) -> Iterator[tuple[pa.RecordBatch, int]]:
    done, size = 0, opened.size or opened.stored.position
    # One group at a time: across groups, the reader keeps all that it has read.
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = opened.block_size * group.num_rows // max(2 * group.total_byte_size, 1)
        for batch in file.iter_batches(min(max(rows, 1), 4096), [index], use_threads=False):
            done += len(batch)
            yield batch, size * done // max(file.metadata.num_rows, 1)


@dataclass(frozen=True)
class _File:
    name: str
    path: str
    footer: int
    size: int
    schema: str


def _references(file: _File, groups: list[Any], block_size: int) -> Iterator[Block]:
    filled = [index for index, group in enumerate(groups) if group.num_rows]
    held: list[int] = []
    size = counted = 0
    for index in filled:
        held.append(index)
        size += groups[index].total_byte_size
        if size >= block_size // 2 or index == filled[-1]:
            chunks = [groups[group].column(column) for group in held for column in range(groups[group].num_columns)]
            starts = [min(filter(None, (c.dictionary_page_offset, c.data_page_offset)), default=0) for c in chunks]
            start = min(starts, default=0)
            layout = [
                (c.path_in_schema, c.physical_type, c.compression, c.num_values, at - start, c.total_compressed_size)
                for at, c in zip(starts, chunks, strict=True)
            ]
            stop = start + max((place + length for *_, place, length in layout), default=0)
            reached = file.size if index == filled[-1] else max(stop, counted)
            yield _Groups(reached - counted, file, tuple(held), start, stop, digests.of_values(file.schema, layout))
            held, size, counted = [], 0, reached


@dataclass(frozen=True)
class _Groups:
    """Neighbouring row groups, and the range of bytes that holds them."""

    size: int
    file: _File
    indices: tuple[int, ...]
    start: int
    stop: int
    layout: str
    """The digest of what the footer says about these bytes."""

    def load(self) -> "_LoadedGroups":
        file = self.file
        data = read_range(file.path, file.name, self.start, self.stop)
        return _LoadedGroups(self, data, read_range(file.path, file.name, file.footer, file.size))


@dataclass(frozen=True)
class _LoadedGroups:
    groups: _Groups
    data: bytes
    footer: bytes

    @property
    def digest(self) -> str:
        return digests.of_bytes(self.groups.layout.encode(), self.data)

    def parse(self, columns: Collection[str] | None = None) -> Records:
        with decoding(self.groups.file.name, "Parquet"):
            metadata = pq.read_metadata(pa.BufferReader(self.footer))
            part = _Part(self.data, self.groups.start, self.groups.file.size)
            file = pq.ParquetFile(part, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
            names = None if columns is None else [name for name in file.schema_arrow.names if name in columns]
            return to_records(file.read_row_groups(self.groups.indices, names, use_threads=False))


class _Part(io.BufferedIOBase):
    """A file of `size` bytes, of which only `data`, at `start`, is at hand."""

    def __init__(self, data: bytes, start: int, size: int) -> None:
        self._data, self._start, self._size, self._place = data, start, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def tell(self) -> int:
        return self._place

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None
        start = self._place - self._start
        self._place += size
        return self._data[start : start + size]
