"""The pieces that are still to be packed, with a quick search for those that fill a gap exactly."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Ints, total
from varprep.plan.packing.histogram import Histogram
from varprep.plan.packing.search_budget import SearchBudget

LONGEST = 1 << 20
"""A stock has a bit for every length up to its longest. Beyond this, its searches cost more than they find."""

_TRIPLE_TRIES = 4


class Stock:
    """`lengths` ascends and holds only those of which a piece is left. Every change and search is paid for."""

    def __init__(self, histogram: Histogram, budget: SearchBudget) -> None:
        self.lengths: list[int] = histogram.lengths.tolist()
        self.counts: dict[int, int] = dict(zip(self.lengths, histogram.counts.tolist(), strict=True))
        self.pieces, self.tokens = total(histogram.counts), histogram.tokens
        self._top = self.lengths[-1]
        # Shifting the mirror image against the set lines up every two lengths that have a given sum.
        self._bits, self._mirror = _bitset(histogram.lengths), _bitset(self._top - histogram.lengths)
        self._budget = budget
        self._bitset_cost = 2 + self._top // 16384

    def longest(self, limit: int) -> int:
        """The longest length left that is at most `limit`, or 0."""
        place = bisect_right(self.lengths, limit)
        return self.lengths[place - 1] if place else 0

    def take(self, length: int, copies: int) -> None:
        self.counts[length] -= copies
        self.pieces -= copies
        self.tokens -= length * copies
        self._budget.left -= 1
        if not self.counts[length]:
            del self.lengths[bisect_left(self.lengths, length)]
            self._bits ^= 1 << length
            self._mirror ^= 1 << (self._top - length)
            self._budget.left -= self._bitset_cost // 2

    def closing(self, gap: int, size: int) -> tuple[int, ...]:
        """One, two or three pieces, as `size` says, that add up to `gap` and are alike in length; or none."""
        for lengths in self._sums(gap, size):
            if all(self.counts[length] >= lengths.count(length) for length in lengths):
                return lengths
        return ()

    def _sums(self, gap: int, size: int) -> Iterator[tuple[int, ...]]:
        if size == 1:
            if gap in self.counts:
                yield (gap,)
        elif size == 2:
            self._budget.left -= self._bitset_cost
            mirror = self._mirror >> (self._top - gap) if gap <= self._top else self._mirror << (gap - self._top)
            shorter = self._bits & mirror & ((2 << gap // 2) - 1)
            while shorter:
                length = shorter.bit_length() - 1
                yield (gap - length, length)
                shorter ^= 1 << length
        else:
            first = bisect_left(self.lengths, gap // 3)
            for length in self.lengths[first : first + _TRIPLE_TRIES]:
                if length < gap:
                    yield from ((length, *pair) for pair in self._sums(gap - length, 2))


def _bitset(numbers: Ints) -> int:
    present = np.zeros(numbers.max() + 1, np.bool_)
    present[numbers] = True
    return int.from_bytes(np.packbits(present, bitorder="little").tobytes(), "little")
