"""Finding equal values by sorting them."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints


def is_new(values: Ints) -> Bools:
    """Whether each value differs from the one before it."""
    new = large.zeros(len(values), bool)
    new[:1] = True
    np.not_equal(values[1:], values[:-1], out=new[1:])
    return new


def sorted_unique(values: Ints) -> Ints:
    """Sorts `values` in place. Several times faster than `np.unique` on large integers."""
    values.sort()
    return large.compute(np.compress, is_new(values), values)


def is_among(values: Ints, ordered: Ints) -> Bools:
    """Whether each value is in a sorted array."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, values), mode="clip") == values)


def hashes_with_places(hashes: Ints, places: Ints, count: int) -> Ints:
    """Each hash with a place below `count` in its low bits, so that one plain sort brings equal hashes together."""
    return np.asarray(hashes & ~_place_mask(count) | places.astype(np.uint64))


def followers(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """Of what `bucketed` gave: each place that isn't the first with its hash, and that first. Sorts `keys` in place."""
    keys.sort()
    mask = _place_mask(count)
    later = large.compute(lambda before, key: key[before ^ key <= mask], keys[:-1], keys[1:])
    firsts = large.compute(lambda key: (keys[np.searchsorted(keys, key & ~mask)] & mask).astype(np.int64), later)
    return large.compute(lambda key: (key & mask).astype(np.int64), later), firsts


def _place_mask(count: int) -> np.uint64:
    return np.uint64((1 << count.bit_length()) - 1)
