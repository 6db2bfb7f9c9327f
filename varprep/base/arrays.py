"""Ragged data as flat NumPy arrays: the few operations that every layer needs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]
Bools = NDArray[np.bool_]

IGNORE = -100
"""The label of a token that is not trained."""

_LONG_SPAN = 512
_TINY_SPAN = 8
_FEW_SPANS = 24


def ends_of(lengths: Ints) -> Ints:
    """Where each run ends when runs of these lengths lie end to end."""
    return np.cumsum(lengths, dtype=np.int64)


def starts_of(lengths: Ints) -> Ints:
    starts = ends_of(lengths)
    starts -= lengths
    return starts


def total(values: Ints) -> int:
    return int(values.sum(dtype=np.int64))


def round_up(lengths: Ints, multiple: Ints | int) -> Ints:
    """Each length, rounded up to a multiple."""
    return lengths if isinstance(multiple, int) and multiple == 1 else lengths + -lengths % multiple


def ramps(lengths: Ints) -> Ints:
    """The index of each entry within its own run: 0, 1, 2, ... for every run."""
    places: Ints = np.arange(total(lengths)) - np.repeat(starts_of(lengths), lengths)
    return places


def span_indexes(starts: Ints, lengths: Ints) -> Ints:
    """Every index that these spans cover, span after span."""
    indexes = np.repeat(starts.astype(np.int64) - starts_of(lengths), lengths)
    indexes += np.arange(len(indexes))
    return indexes


def run_sums(values: NDArray[Any], lengths: Ints) -> Ints:
    """The sum of each run of `values`. An empty run gives 0."""
    sums = np.zeros(len(lengths), np.int64)
    filled = lengths > 0
    if filled.any():
        sums[filled] = np.add.reduceat(values, starts_of(lengths)[filled], dtype=np.int64)
    return sums


def run_lengths(*keys: Ints) -> Ints:
    """The length of each run of entries that are equal in all the keys. There is at least one entry."""
    changes = np.flatnonzero(np.logical_or.reduce([key[1:] != key[:-1] for key in keys])) + 1
    return np.diff(changes, prepend=0, append=len(keys[0]))


def merge_ranges(lows: Ints, highs: Ints, gap: int = 0) -> tuple[Ints, Ints]:
    """The fewest ranges, in order, that cover these. Ranges at most `gap` apart become one."""
    order = np.argsort(lows)
    lows, reach = lows[order], np.maximum.accumulate(highs[order])
    begins = np.flatnonzero(lows[1:] > reach[:-1] + gap) + 1
    return lows[np.append(0, begins)], reach[np.append(begins, len(lows)) - 1]


def copy_spans(source: Ints, starts: Ints, lengths: Ints, out: Ints, places: Ints) -> None:
    """Set `out[place : place + length] = source[start : start + length]` for every span, at memcpy speed.

    An index for each token would cost several times the copy. A short span of 2**k to 2**(k+1) - 1 items is instead
    two overlapping items of a 2**k-wide type, so all spans of one size class move in two array assignments.
    """
    if source.ndim > 1:  # each item is a list of numbers
        starts, lengths, places = (part * np.int64(source.shape[1]) for part in (starts, lengths, places))
        source, out = source.reshape(-1), out.reshape(-1)
    singly = lengths >= (_LONG_SPAN if len(lengths) > _FEW_SPANS else 1)
    for start, length, place in zip(
        starts[singly].tolist(), lengths[singly].tolist(), places[singly].tolist(), strict=True
    ):
        out[place : place + length] = source[start : start + length]
    if singly.all():
        return
    classes = np.frexp(np.where(singly, 0, lengths).astype(np.float32))[1]
    for size_class in np.flatnonzero(np.bincount(classes)[1:]).tolist():
        size = 1 << size_class
        chosen = np.flatnonzero(classes == size_class + 1)
        start, place, rest = starts[chosen], places[chosen], lengths[chosen] - size
        read, write = _windows(source, size), _windows(out, size)
        for shift in (0, rest):
            items = read[start + shift].view(source.dtype).astype(out.dtype, copy=False)
            write[place + shift] = items.view(write.dtype)


def take_spans(source: Ints, starts: Ints, lengths: Ints, dtype: Any = None) -> Ints:
    """The spans of `source`, end to end in a new array."""
    count = total(lengths)
    if count < _TINY_SPAN * len(lengths):  # such as the few pieces of each row: an index for each item costs less
        return np.asarray(source[span_indexes(starts, lengths)], dtype)
    out = np.empty((count, *source.shape[1:]), dtype or source.dtype)
    copy_spans(source, starts, lengths, out, starts_of(lengths))
    return out


def _windows(array: Ints, size: int) -> NDArray[np.void]:
    """Every stretch of `size` items of a contiguous array, each seen as one opaque item."""
    return np.ndarray((len(array) - size + 1,), f"V{size * array.itemsize}", array, strides=(array.itemsize,))


def common_prefix_lengths(ids: Ints, first: Ints, second: Ints, limits: Ints) -> Ints:
    """For spans that start at `first` and at `second`, how many ids agree, up to `limits`."""
    lengths = limits.copy()
    if len(differing := np.flatnonzero(take_spans(ids, first, limits) != take_spans(ids, second, limits))):
        owners = np.searchsorted(ends_of(limits), differing, "right")
        np.minimum.at(lengths, owners, differing - starts_of(limits)[owners])
    return lengths
