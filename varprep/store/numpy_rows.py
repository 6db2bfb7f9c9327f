"""Rendered Arrow batches as the NumPy arrays that a reader gives."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Ints, ends_of

Columns = dict[str, Any]
_Column = Callable[[int, int], Any]
"""Gives new copies of some consecutive rows of one Arrow batch: an array, or a list with an entry for each row."""


class NumpyView:
    """Copies rows out of one Arrow batch. Columns of nulls are left out, since no collator stacks None."""

    def __init__(self, record: pa.RecordBatch, kept: Collection[str]) -> None:
        self._columns = {
            name: _as_python(column) if name in kept else _as_arrays(column)
            for name, column in zip(record.schema.names, record.columns, strict=True)
            if name in kept or not pa.types.is_null(column.type)
        }

    def rows(self, start: int, stop: int) -> Columns:
        return {name: column(start, stop) for name, column in self._columns.items()}


def concatenate_rows(parts: list[Columns], *, stack: bool) -> Columns:
    """Rows of several widths are stored ragged, but those of one step have one width, and can `stack`."""
    columns = parts[0]
    if len(parts) > 1:
        columns = {name: _concatenate([part[name] for part in parts]) for name in columns}
    return {name: _stack(values) for name, values in columns.items()} if stack else columns


def _concatenate(parts: list[Any]) -> Any:
    return list(itertools.chain.from_iterable(parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def _stack(values: Any) -> Any:
    return np.array(values) if isinstance(values, list) and len(set(map(len, values))) == 1 else values


def _as_python(column: pa.Array) -> _Column:
    return lambda start, stop: column[start:stop].to_pylist()


def _as_arrays(column: pa.Array) -> _Column:
    is_ragged = pa.types.is_list(column.type)
    cells = _cells(column.flatten() if is_ragged else column)
    dtype = np.dtype(np.int64) if cells.dtype.kind in "iu" else cells.dtype
    if not is_ragged:
        return lambda start, stop: cells[start:stop].astype(dtype)
    bounds = np.append(0, ends_of(np.diff(arrow.numbers(column.offsets))))
    return lambda start, stop: [
        cells[low:high].astype(dtype) for low, high in itertools.pairwise(bounds[start : stop + 1].tolist())
    ]


def _cells(column: pa.Array) -> Ints:
    """Numbers, or lists of a fixed size at any depth, as one array."""
    if not pa.types.is_fixed_size_list(column.type):
        return arrow.numbers(column)
    inner = _cells(column.flatten())
    return inner.reshape(len(column), column.type.list_size, *inner.shape[1:])
