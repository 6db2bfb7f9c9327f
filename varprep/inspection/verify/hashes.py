"""64-bit digests of pieces, by which they are compared once their tokens are gone."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from varprep.arrays import Bools, Ints

_ODD = np.uint64(0x9E3779B97F4A7C15)


def of_spans(values: NDArray[np.generic], starts: Ints, lengths: Ints) -> Ints:
    """The XXH3 of each span. For a whole example as int32, that is its `hash` in the provenance."""
    spans = map(values.data.__getitem__, map(slice, starts.tolist(), (starts + lengths).tolist()))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64, len(starts))


def of_masks(trained: Bools, starts: Ints, lengths: Ints, counts: Ints) -> Ints:
    """A digest of which tokens are trained, after each piece's first. It is 0 where `counts` says that all are."""
    digests, partly = np.zeros(len(starts), np.uint64), counts < lengths - 1
    digests[partly] = of_spans(trained, starts[partly] + 1, lengths[partly] - 1)
    return digests


def of_columns(*columns: Ints) -> Ints:
    """A digest of each entry's numbers."""
    digests = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        digests += column.astype(np.uint64)
        digests *= _ODD
        digests ^= digests >> np.uint64(29)
    return digests
