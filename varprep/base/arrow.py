"""NumPy to Arrow and back without a copy.

`pyarrow.array` and `Array.to_numpy` import pandas when it is installed, which takes longer than packing a small
dataset. Going through buffers avoids that.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from varprep.base.arrays import Ints


def flat(values: NDArray[Any]) -> pa.Array:
    """A column of numbers or booleans. An array of two dimensions gives a `FixedSizeList` for each of its rows."""
    if values.ndim > 1:
        return fixed_list_column(values.reshape(-1), values.shape[1])
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def list_column(values: NDArray[Any] | pa.Array, lengths: Ints) -> pa.Array:
    """A `List` column whose entries have these lengths."""
    if len(values) >= 2**31:
        raise OverflowError("an Arrow batch holds fewer than 2**31 values")
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    child = values if isinstance(values, pa.Array) else flat(values)
    return pa.Array.from_buffers(pa.list_(child.type), len(lengths), [None, pa.py_buffer(offsets)], children=[child])


def fixed_list_column(values: NDArray[Any], width: int) -> pa.Array:
    """A `FixedSizeList` column."""
    child = flat(values)
    return pa.Array.from_buffers(pa.list_(child.type, width), len(child) // width, [None], children=[child])


def strings(values: Sequence[bytes]) -> pa.Array:
    """A `LargeBinary` column."""
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def numbers(column: pa.Array) -> NDArray[Any]:
    """The inverse of `flat`: a read-only view of a column that has no nulls."""
    if pa.types.is_fixed_size_list(column.type):
        return lists(column)[0].reshape(len(column), column.type.list_size)
    kind, data = column.type, column.buffers()[1] or b""
    stop = column.offset + len(column)
    if pa.types.is_boolean(kind):
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[column.offset :].view(bool)
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.frombuffer(data, f"{letter}{kind.bit_width // 8}", stop)[column.offset :]


def lists(column: pa.Array) -> tuple[NDArray[Any], Ints]:
    """The values of a list column of any kind, end to end, and the length of each entry."""
    values = numbers(column.values)
    if pa.types.is_fixed_size_list(column.type):
        width = column.type.list_size
        start = column.offset * width
        return values[start : start + len(column) * width], np.full(len(column), width, np.int64)
    offsets = numbers(column.offsets).astype(np.int64)
    return values[offsets[0] : offsets[-1]], np.diff(offsets)


def fresh(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A copy whose bytes depend on the values alone, not on what the column was sliced or joined from."""
    whole = pa.concat_arrays(column.chunks) if isinstance(column, pa.ChunkedArray) else column
    return whole.take(flat(np.arange(len(whole))))


def as_bytes(data: Any) -> bytes:
    """A file's content without a copy, for code that only writes, hashes, measures and slices it."""
    return cast(bytes, memoryview(data).cast("B"))
