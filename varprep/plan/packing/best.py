"""The `best` strategy: the fewest rows that a fixed amount of work can find."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.bound import lower_bound
from varprep.plan.packing.deal import deal
from varprep.plan.packing.histogram import Histogram, Pattern, row_count
from varprep.plan.packing.packed_rows import NOTHING, Packing
from varprep.plan.packing.search import search
from varprep.plan.packing.search_budget import SearchBudget
from varprep.plan.rows import Rows

_BLOCK = 1 << 18
_LEAST_WORK = 20_000
_MOST_OF_IT, _NEAR_ENOUGH = 0.9, 0.0002


def pack_best(lengths: Ints, width: int, *, max_per_row: int | None, seed: int) -> Packing:
    """Pack into no more rows than best-fit-decreasing. Lengths are from 1 to `width`.

    The rows come in a random order, and the pieces of a row in their own.
    """
    if not len(lengths):
        return NOTHING
    numbers, bound = best_rows(lengths, width, max_per_row, seed)
    return Packing(_group_into_rows(numbers), bound)


class BestFit:
    """`pack_best` in two steps, for a caller who tries several sets of lengths before it keeps one."""

    def __init__(self, lengths: Ints, width: int, max_per_row: int | None, of_tokens: int) -> None:
        """The lengths are a part of so many tokens, and get their share of the work that those would get."""
        self._lengths, self._histogram = lengths, Histogram.of(lengths, width, max_per_row)
        self._patterns = _patterns_of_part(self._histogram, of_tokens)
        self.rows = row_count(self._patterns)

    def dealt(self, seed: int) -> Rows:
        return _group_into_rows(deal(self._lengths, self._histogram, self._patterns, seed))


def _patterns_of_part(histogram: Histogram, of_tokens: int) -> list[Pattern]:
    """A draw may have many parts, and the search for each one's last rows would add up."""
    if histogram.tokens < _MOST_OF_IT * of_tokens:
        quick = best_fit(histogram)
        if row_count(quick) <= lower_bound(histogram) * (1 + _NEAR_ENOUGH):
            return quick
    share = int(SearchBudget.for_tokens(of_tokens).left * min(histogram.tokens / of_tokens, 1))
    return search(histogram, SearchBudget(max(share, _LEAST_WORK)))[0]


def best_rows(lengths: Ints, width: int, max_per_row: int | None, seed: int) -> tuple[Ints, int]:
    """The row of each of at least one piece, as int64, and a lower bound on the rows."""
    histogram = Histogram.of(lengths, width, max_per_row)
    patterns, bound = search(histogram, SearchBudget.for_tokens(histogram.tokens))
    return deal(lengths, histogram, patterns, seed), bound


def _group_into_rows(numbers: Ints) -> Rows:
    """The rows that `numbers` names, built in its memory."""
    if len(numbers) >= 1 << 32:
        return Rows(large.argsort(numbers), large.cumsum(large.bincount(numbers, int(numbers.max()) + 1)))
    # Sorting (row, piece) as one integer is several times as fast as a stable argsort, and needs no second array.
    keys = numbers.view(np.uint64)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        block <<= np.uint64(32)
        block |= np.arange(start, start + len(block), dtype=np.uint64)
    keys.sort()
    ends = large.Growing()
    for start in range(0, len(keys), _BLOCK):
        rows = keys[start : start + _BLOCK + 1] >> np.uint64(32)
        ends.append(np.flatnonzero(rows[1:] != rows[:-1]) + start + 1)
    keys &= np.uint64(2**32 - 1)
    ends.append(np.array([len(keys)]))
    return Rows(numbers, ends.finish())
