"""MosaicML's MDS shards, whose columns `index.json` beside them lists.

A shard is its number of rows, the offset of each row and of the end, and then the rows. A row is the size of each value
whose size varies, and then all its values. Every count, offset and size is a uint32.
"""

import itertools
import json
import os
import struct
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import RecordError, VarprepError
from varprep.read.blocks import Block, BytesBlock, ParsedRecords, Record, collect
from varprep.read.companions import MDS_INDEX, mds_index_of
from varprep.read.opening import OpenedFile, too_large

_NUMBER_TYPES = {
    **{bits: f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 1: f"int{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 2: f"float{bits}" for bits in (16, 32, 64)},
}
"""By the byte that starts an array whose column doesn't state its type."""


@frozen
class _MdsBlock(BytesBlock):
    sizes: tuple[int, ...]
    columns: tuple[tuple[str, str, int | None], ...]
    """The name of each, its encoding, and the bytes of a value if all have as many."""

    @property
    def parsing(self) -> str:
        return repr(("mds", self.sizes, self.columns))

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        records = (self._record(self.data[start:stop], columns) for start, stop in bounds)
        return collect(enumerate(records, 1), len(self.sizes))

    def _record(self, row: bytes, wanted: Container[str] | None) -> Record | RecordError:
        varying = sum(size is None for _, _, size in self.columns)
        start, given = 4 * varying, iter(struct.unpack_from(f"<{varying}I", row.ljust(4 * varying)))
        record: Record = {}
        for name, encoding, size in self.columns:
            stop = start + (next(given) if size is None else size)
            if wanted is None or name in wanted:
                try:
                    record[name] = _value(row[start:stop], encoding)
                except (ValueError, LookupError, TypeError) as error:
                    if wanted is not None:
                        return RecordError("unreadable value", f"{name!r} can't be read ({error}). Fix the row.")
                    record[name] = row[start:stop]
            start = stop
        if start != len(row):
            return RecordError("unreadable value", f"the row doesn't fit the columns of {MDS_INDEX}. Copy both again.")
        return record


def _value(data: bytes, encoding: str) -> Any:
    """A value in JSON's types. Images and pickles stay bytes, since loading a pickle would run its code."""
    kind, *details = encoding.split(":")
    if kind == "str":
        return data.decode()
    if kind in ("json", "str_int", "str_float", "str_decimal"):
        return json.loads(data)
    if kind == "int" or kind in _NUMBER_TYPES.values():
        return np.frombuffer(data, "int64" if kind == "int" else kind).item()
    return _array(data, *details) if kind == "ndarray" else data


def _array(data: bytes, dtype: str = "", written_shape: str = "") -> Any:
    """What the column doesn't state comes first: the type, then the number of axes and their sizes."""
    if not dtype:
        dtype, data = _NUMBER_TYPES[data[0]], data[1:]
    if written_shape:
        shape = list(map(int, written_shape.split(",")))
    else:
        axes, width = data[0] >> 2, 1 << (data[0] & 3)
        shape, data = np.frombuffer(data, f"<u{width}", axes, 1).tolist(), data[1 + axes * width :]
    return np.frombuffer(data, dtype).reshape(shape).tolist()


def cut(opened: OpenedFile) -> Iterator[Block]:
    rows, columns = _index_entry(opened)

    def read(size: int) -> bytes:
        if len(data := opened.stream.read(size)) < size:
            raise VarprepError(f"{opened.name}: the shard is cut off. Download or copy it again.")
        return data

    stated, *offsets = struct.unpack(f"<{rows + 2}I", read(4 * (rows + 2)))
    if stated != rows or not np.all(np.diff(offsets, prepend=opened.stream.position) >= 0):
        raise VarprepError(f"{opened.name}: it is damaged, or not what {MDS_INDEX} lists. Download or copy both again.")
    read(offsets[0] - opened.stream.position)  # a copy of the shard's entry in the index may come first
    numbered = enumerate(itertools.pairwise(offsets), 1)
    for _, some in itertools.groupby(numbered, lambda row: row[1][0] // opened.block_size):
        sizes = {row: stop - start for row, (start, stop) in some}
        if sizes[largest := max(sizes, key=sizes.__getitem__)] > opened.limit:
            raise too_large(opened.name, f"row {largest}", opened.limit)
        data = read(sum(sizes.values()))
        yield _MdsBlock(opened.advance(), data, tuple(sizes.values()), columns)


def _index_entry(opened: OpenedFile) -> tuple[int, tuple[tuple[str, str, int | None], ...]]:
    """The shard's rows and columns, by its entry in the index."""
    path = opened.stored_path or ""
    try:
        for shard in json.loads(files.read(mds_index_of(path)))["shards"] if path else ():
            stored_as = filter(None, [shard["raw_data"], shard.get("zip_data")])
            if os.path.basename(path) in (os.path.basename(file["basename"]) for file in stored_as):
                columns = zip(shard["column_names"], shard["column_encodings"], shard["column_sizes"], strict=True)
                return int(shard["samples"]), tuple(columns)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        pass
    raise VarprepError(f"{opened.name}: no {MDS_INDEX} beside it lists its columns. Download or copy the whole folder.")
