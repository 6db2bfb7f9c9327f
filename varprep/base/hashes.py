"""A 64-bit hash for each entry of some arrays, by which pieces are compared once their tokens are gone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from varprep.base.arrays import Bools, Ints, ramps, run_sums, starts_of

_SHORT_SPAN = 512  # bytes
_ODD = np.uint64(0x9E3779B97F4A7C15)


def of_spans(values: NDArray[np.generic], starts: Ints, lengths: Ints) -> Ints:
    """The XXH3 of each span."""
    if not len(starts):
        return np.zeros(0, np.uint64)
    # Copying a short span out of bytes is quicker than making a view of it.
    data: Any = values.tobytes() if values.nbytes < _SHORT_SPAN * len(starts) else values.data.cast("B")
    begins, ends = starts * values.itemsize, (starts + lengths) * values.itemsize
    spans = map(data.__getitem__, map(slice, begins.tolist(), ends.tolist()))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64, len(starts))


def of_ids(ids: Ints, lengths: Ints) -> Ints:
    """The provenance's `hash` of examples that lie end to end: the XXH3 of their ids as little-endian int32."""
    return of_spans(np.ascontiguousarray(ids, "<i4"), starts_of(lengths), lengths)


def of_masks(trained: Bools, starts: Ints, lengths: Ints, counts: Ints) -> Ints:
    """A digest of which tokens are trained, after each piece's first. It is 0 where `counts` says that all are."""
    digests, partly = np.zeros(len(starts), np.uint64), counts < lengths - 1
    digests[partly] = of_spans(trained, starts[partly] + 1, lengths[partly] - 1)
    return digests


def of_values(columns: Iterable[Ints], starts: Ints, lengths: Ints) -> Ints:
    """A digest of each span's weights and token columns. It is 0 if there are none."""
    digests = [of_spans(v.reshape(-1), starts * (v.size // len(v)), lengths * (v.size // len(v))) for v in columns]
    return of_columns(*digests) if digests else np.zeros(len(starts), np.uint64)


def of_lists(values: Ints, counts: Ints) -> Ints:
    """A digest of each list of numbers, which lie end to end. It is 0 for an empty one."""
    return run_sums(of_columns(values, ramps(counts)).view(np.int64), counts).view(np.uint64)


def of_columns(*columns: Ints) -> Ints:
    """A digest of each entry's numbers."""
    digests = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        digests *= _ODD  # or a column that is itself such a hash could trade places with those before it
        digests += column.astype(np.uint64)
        digests *= _ODD
        digests ^= digests >> np.uint64(29)
    return digests
