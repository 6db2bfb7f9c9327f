"""Packing for callers who have only lengths."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from varprep.base.arrays import Ints
from varprep.errors import UsageError
from varprep.plan.packing.best import best_rows

_WIDEST = 2**31 - 1


def assign_rows(lengths: Sequence[int] | Ints, seq_len: int, *, max_per_row: int | None = None, seed: int = 0) -> Ints:
    """The row of each example, as int64, when the examples are packed into rows of `seq_len` tokens.

    Rows are numbered from 0 in a random order that `seed` decides, and none is empty. No row has more than
    `max_per_row` examples. There are never more rows than best-fit-decreasing needs.
    """
    seq_len = _whole("seq_len", seq_len)
    if not 1 <= seq_len <= _WIDEST:
        raise UsageError(f"seq_len must be from 1 to {_WIDEST:,}, not {seq_len:,}.")
    if max_per_row is not None and (max_per_row := _whole("max_per_row", max_per_row)) < 1:
        raise UsageError(f"max_per_row must be at least 1, not {max_per_row:,}. Pass None for no limit.")
    seed, array = _whole("seed", seed), _check_lengths(lengths, seq_len)
    return best_rows(array, seq_len, max_per_row, seed)[0] if len(array) else np.zeros(0, np.int64)


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise UsageError(f"{name} must be an integer, not {value!r}.")
    return operator.index(value)


def _check_lengths(lengths: Sequence[int] | Ints, seq_len: int) -> Ints:
    not_flat = "lengths must be a flat sequence with one integer for each example, such as [len(ids) for ids in data]."
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise UsageError(not_flat) from None
    if array.ndim != 1:
        raise UsageError(not_flat)
    if not len(array):
        return array
    if array.dtype.kind not in "iu":
        raise UsageError(f"lengths must be integers of up to 64 bits, with none missing, not {array.dtype.name}.")
    if int(array.min()) < 1:
        first = int(np.argmax(array < 1))
        raise UsageError(f"lengths[{first}] is {array[first]:,}: a length must be at least 1. Leave the example out.")
    if int(array.max()) > seq_len:
        first = int(np.argmax(array > seq_len))
        raise UsageError(
            f"lengths[{first}]: {array[first]:,} tokens exceed seq_len {seq_len:,}. "
            "Raise it, or truncate or split the example first."
        )
    return array
