"""The packing problem as a histogram of lengths, and its answer as patterns. Neither grows with the examples."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.base.frozen import frozen

_BLOCK = 1 << 18


@frozen
class Histogram:
    """`counts[i]` pieces of `lengths[i]` tokens, for rows of at most `width` tokens and `most` pieces.

    The lengths ascend, and no count is 0.
    """

    lengths: Ints
    counts: Ints
    width: int
    most: int

    @classmethod
    def of(cls, lengths: Ints, width: int, max_per_row: int | None) -> "Histogram":
        """The histogram of at least one length, each from 1 to `width`."""
        longest = int(lengths.max())
        if longest > _BLOCK:
            ordered = large.copy(lengths)
            ordered.sort()
            ends = large.run_ends(ordered)
            distinct, counts = ordered[ends - 1], large.differences(ends)
        else:
            counts = np.zeros(longest + 1, np.int64)
            for start in range(0, len(lengths), _BLOCK):
                counts += np.bincount(lengths[start : start + _BLOCK].astype(np.intp), minlength=longest + 1)
            distinct = np.flatnonzero(counts)
            counts = counts[distinct]
        return cls(distinct.astype(np.int64), counts.astype(np.int64), width, min(max_per_row or width, width))

    @property
    def tokens(self) -> int:
        return total(self.lengths * self.counts)

    def holding(self, counts: Ints) -> "Histogram":
        """The same problem with other counts, of which some may be 0."""
        return Histogram(self.lengths[counts > 0], counts[counts > 0], self.width, self.most)


class Pattern(NamedTuple):
    """`rows` rows alike. Each holds, for every (length, copies) in `runs`, that many pieces of that length."""

    rows: int
    runs: list[tuple[int, int]]

    @property
    def pieces(self) -> int:
        return sum(copies for _, copies in self.runs)


def row_count(patterns: Iterable[Pattern]) -> int:
    return sum(pattern.rows for pattern in patterns)
