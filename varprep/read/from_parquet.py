"""Parquet. Small row groups are blocks by reference; a file with large ones is streamed.

Nothing here asks for a column chunk's metadata: where that is damaged, pyarrow aborts the process.
"""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.read.blocks import Block
from varprep.read.from_arrow import TableBlock, arrow_errors, serialize, table_blocks
from varprep.read.opening import CHUNK, OpenedFile, file_changed_error, read_errors

_LARGEST_GROUP = 16 << 20
_MOST_ROWS = 1 << 18


def cut(opened: OpenedFile) -> Iterable[Block]:
    if opened.path is None or opened.size is None:
        return _stream_blocks(opened)
    with read_errors(opened.path, opened.name), opened.seekable() as stored, arrow_errors(opened.name, "Parquet"):
        groups = _groups(_open(stored), opened.name)
    most = min(_LARGEST_GROUP, opened.limit)
    # Dictionary encoding can make a group of very many rows look small.
    if any(group.total_byte_size > most or group.num_rows > _MOST_ROWS for group in groups):
        return _stream_blocks(opened)
    return list(_references(opened, opened.path, opened.size, groups))


def _open(stored: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(stored, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True)


def _groups(file: pq.ParquetFile, name: str) -> list[Any]:
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    _require_rows(sum(group.num_rows for group in groups), file.metadata.num_rows, name)
    return groups


def _require_rows(found: int, stated: int, name: str) -> None:
    if found != stated:
        raise VarprepError(
            f"{name}: damaged, with {found:,} rows where it states {stated:,}. Download or copy it again."
        )


def _stream_blocks(opened: OpenedFile) -> Iterator[Block]:
    with opened.seekable() as stored, arrow_errors(opened.name, "Parquet"):
        yield from table_blocks(_batches(_open(stored), opened), opened.name, opened.block_size, opened.limit)


def _batches(file: pq.ParquetFile, opened: OpenedFile) -> Iterator[tuple[pa.RecordBatch, int]]:
    done, size = 0, opened.size or opened.stored.position
    # One group at a time: across groups, the reader keeps all that it has read.
    for index, group in enumerate(_groups(file, opened.name)):
        rows = opened.block_size * group.num_rows // max(2 * group.total_byte_size, 1)
        for batch in file.iter_batches(min(max(rows, 1), 4096), [index], use_threads=False):
            done += len(batch)
            yield batch, size * done // max(file.metadata.num_rows, 1)
    _require_rows(done, file.metadata.num_rows, opened.name)


def _references(opened: OpenedFile, path: str, size: int, groups: list[Any]) -> Iterator[Block]:
    total = sum(group.num_rows for group in groups)
    first = held = done = counted = 0
    for index, group in enumerate(groups):
        held, done = held + group.total_byte_size, done + group.num_rows
        if group.num_rows and (held >= opened.block_size // 2 or done == total):
            reached = size * done // total
            yield _RowGroups(reached - counted, opened.name, path, size, range(first, index + 1))
            first, held, counted = index + 1, 0, reached


@frozen
class _RowGroups:
    """Neighbouring row groups."""

    size: int
    name: str
    path: str
    file_size: int
    indices: range

    def load(self) -> TableBlock:
        with (
            read_errors(self.path, self.name),
            files.open_read(self.path) as stored,
            arrow_errors(self.name, "Parquet"),
        ):
            if stored.seek(0, 2) != self.file_size:
                raise file_changed_error(self.name)
            file = _open(stored)
            table = file.read_row_groups(self.indices, use_threads=False)
            _require_rows(len(table), sum(file.metadata.row_group(index).num_rows for index in self.indices), self.name)
            return TableBlock(self.size, serialize(table.to_batches()))
