"""The `best` strategy: the fewest rows that a fixed amount of work can find."""

import numpy as np

from varprep.arrays import Ints, ends_of
from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.bound import lower_bound
from varprep.plan.packing.deal import deal
from varprep.plan.packing.histogram import Histogram
from varprep.plan.packing.result import Packing
from varprep.plan.rows import Rows


def pack_best(lengths: Ints, width: int, *, max_per_row: int | None, seed: int) -> Packing:
    """Pack into no more rows than best-fit-decreasing, in a random order. Lengths are from 1 to `width`."""
    numbers, bound = best_rows(lengths, width, max_per_row, seed)
    return Packing(Rows(np.argsort(numbers, kind="stable"), ends_of(np.bincount(numbers))), bound)


def best_rows(lengths: Ints, width: int, max_per_row: int | None, seed: int) -> tuple[Ints, int]:
    """Each piece's row, and a lower bound on the rows."""
    if not len(lengths):
        return np.zeros(0, np.int64), 0
    histogram = Histogram.of(lengths, width, max_per_row)
    return deal(lengths, histogram, best_fit(histogram), seed), lower_bound(histogram)
