"""The tree of the beginnings that pieces share, as numbers alone.

Sorted by their tokens, the pieces below any fork stand together. So the tree is that order, and how many tokens each
piece shares with the one before it. A row holds its pieces in that order too, and each takes only what it adds.
"""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.base.frozen import frozen
from varprep.plan.mixing import queue_entries

_CHANCE_TOKENS = 12
"""Examples share so many tokens by chance, such as "Write a story about". That is no reason to put them together."""
_LEAST_SAVING, _CLEAR_SAVING = 0.02, 0.125
"""Nor is a saving under the first share of an example. One over the second is, however few tokens it has."""
_GROUP_ROWS = 4


@frozen
class Forks:
    """Some subtrees that are too large for a row, and their branches. Each is a range of a `SortedPieces`."""

    starts: Ints
    stops: Ints
    depths: Ints
    """The tokens that all the pieces of each subtree share."""
    branch_starts: Ints
    branch_stops: Ints
    """The branches that are too large for a row are the subtrees of the next level."""


@frozen
class SortedPieces:
    """Pieces in the tree's order."""

    widths: Ints
    """The positions that each takes in a row of its own."""
    shared: Ints
    """How many of those it saves after the piece before it."""

    def __len__(self) -> int:
        return len(self.widths)

    @cached_property
    def _ends(self) -> Ints:
        return large.cumsum(large.compute(np.subtract, self.widths, self.shared))

    @cached_property
    def shared_by_next(self) -> Ints:
        return large.concatenate([self.shared[1:], np.zeros(1, self.shared.dtype)])

    def size(self, starts: Ints, stops: Ints) -> Ints:
        """The positions that each of these ranges takes."""
        return np.asarray(self.widths[starts] + self._ends[stops - 1] - self._ends[starts])

    def levels(self, width: int, ends: Ints | None = None, *, ignores_chance: bool = False) -> Iterator[Forks]:
        """The subtrees that exceed `width`, from the root down. There are several roots if their `ends` are given.

        With `ignores_chance`, pieces that share little more than their whole subtree does are in separate branches.
        """
        stops = np.array([len(self)]) if ends is None else ends
        starts = np.append(0, stops[:-1])
        while len(starts):
            joints = queue_entries(starts + 1, stops)
            owners, shared = (
                large.repeat(large.arange(len(starts)), stops - starts - 1),
                large.take(self.shared, joints),
            )
            depths = highest = large.least(shared, owners, len(starts)) * (stops - starts > 1)
            if ignores_chance:
                mean = self.size(starts, stops) / (stops - starts)
                highest = depths + np.clip(_CHANCE_TOKENS, _LEAST_SAVING * mean, _CLEAR_SAVING * mean)
            cuts = large.take(joints, large.where(np.less_equal, shared, large.take(highest, owners)))
            firsts, lasts = _merge(starts, cuts), _merge(cuts, stops)
            fits = large.compute(lambda first, last: self.size(first, last) <= width, firsts, lasts)
            yield Forks(starts, stops, depths, firsts, lasts)
            too_large = large.where(np.logical_not, fits)
            starts, stops = firsts[too_large], lasts[too_large]

    def shared_between(self, earlier: Ints, later: Ints) -> Ints:
        """What each later piece shares with an earlier one: the least that any two neighbours between them do."""
        found, least, span = np.zeros(len(later), np.int32), self.shared, 1
        while (chosen := np.flatnonzero(later - earlier >= span)).size:
            found[chosen] = np.minimum(least[earlier[chosen] + 1], least[later[chosen] + 1 - span])
            least, span = np.minimum(least[:-span], least[span:]), 2 * span
        return found


def _merge(*parts: Ints) -> Ints:
    values = large.copy(large.concatenate(parts))
    values.sort()
    return values


@frozen
class PrefixTree:
    """It counts only the sharing that is worth planning for. A row may find more."""

    whole: SortedPieces
    width: int
    """That of a row."""
    tokens: int
    """No rows hold all the pieces in fewer positions."""
    ranks: Ints
    """Each piece's place in `whole`."""
    widths: Ints
    limits: Ints
    """The most that each piece can share, which it does with a copy of itself."""

    @classmethod
    def of(cls, order: Ints, common: Ints, widths: Ints, limits: Ints, width: int) -> "PrefixTree":
        """`order` sorts the pieces by their tokens, and `common` is how many each then has like the one before it."""
        ranks = large.zeros(len(order))
        large.put(ranks, order, large.arange(len(order)))
        exact = SortedPieces(large.take(widths, order), large.compute(np.minimum, common, large.take(limits, order)))
        shared = large.copy(exact.shared)
        for forks in exact.levels(width, ignores_chance=True):
            for (firsts,) in large.each(forks.branch_starts):
                owners = np.searchsorted(forks.starts, firsts, "right") - 1
                is_later = firsts > forks.starts[owners]
                shared[firsts[is_later]] = forks.depths[owners[is_later]]
        tokens = total(widths) - min(total(common), total(limits))
        return cls(SortedPieces(exact.widths, shared), width, tokens, ranks, widths, limits)

    def take(self, pieces: Ints, widths: Ints) -> "PrefixTree":
        """The same tree, for a table of these pieces. Texts may have been cut, so it has its own `widths`."""
        return dataclasses.replace(
            self, ranks=large.take(self.ranks, pieces), widths=widths, limits=large.take(self.limits, pieces)
        )

    def added_widths(self) -> Ints:
        """What each piece adds to the whole tree."""
        return large.compute(lambda width, rank: width - self.whole.shared[rank], self.widths, self.ranks)

    def subset(self, pieces: Ints) -> SortedPieces:
        """A few pieces whose ranks rise. Where one falls, another tree begins."""
        ranks = self.ranks[pieces]
        shared = np.zeros(len(pieces), np.int32)
        if len(pieces) > 1:
            low = int(ranks.min())
            between = np.minimum.reduceat(self.whole.shared_by_next[low : int(ranks.max()) + 1], ranks - low)[:-1]
            steps = np.diff(ranks)
            shared[1:] = np.select([steps > 0, steps == 0], [between, self.limits[pieces[1:]]], 0)
        return SortedPieces(self.widths[pieces], shared)

    @cached_property
    def groups(self) -> Ints:
        """A number for each piece. Pieces that have the same one save much if they are drawn together."""
        begins = large.zeros(len(self.whole), bool)
        for forks in self.whole.levels(_GROUP_ROWS * self.width):
            large.put(begins, forks.branch_starts, True)
        return large.take(large.cumsum(begins), self.ranks)
