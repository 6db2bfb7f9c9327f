"""Several tables of examples, cut alike into groups that fit in memory."""

from collections.abc import Iterator

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ends_of
from varprep.base.large_array import as_large_array


def by_hash(*hashes: Ints) -> Iterator[list[Ints | slice]]:
    """For each group, its entries in each table, in ascending order. Entries with one hash are in one group."""
    count = sum(map(len, hashes))
    if large.fits(8 * count):
        yield [slice(None) for _ in hashes]
        return
    groups = count // large.CHUNK + 1
    numbers = [large.compute(lambda some: (some % np.uint64(groups)).astype(np.int32), table) for table in hashes]
    orders = [large.argsort(table) for table in numbers]
    edges = [np.append(0, ends_of(large.bincount(table, groups))) for table in numbers]
    for group in range(groups):
        yield [order[ends[group] : ends[group + 1]] for order, ends in zip(orders, edges, strict=True)]


def is_among(hashes: Ints, many: Ints) -> Bools:
    """`isin`, which sorts only those of the `many` that occur."""
    return as_large_array(large.isin(hashes, large.compute(np.extract, large.isin(many, hashes), many)))
