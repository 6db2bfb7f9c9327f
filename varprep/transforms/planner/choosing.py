"""How much of each source's queue makes up some amounts: whole entries, and a part of the last if it is a text."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ends_of, total
from varprep.base.frozen import frozen
from varprep.model.history import spans_of
from varprep.plan.mixing import Amounts, QueueSums
from varprep.transforms.planner.pool import PiecePool
from varprep.transforms.planner.queues import QueueEntries


@frozen
class Choice:
    amounts: Amounts
    """What each source was to give."""
    counts: Ints
    """How many entries of each queue are taken."""
    cut_off: Ints
    """How many tokens are left at the end of the last of those."""


class QueueTable:
    """The queues of some sources, end to end. The others' are empty."""

    def __init__(self, pool: PiecePool, by_source: Mapping[int, QueueEntries]) -> None:
        self._pool = pool
        self.entries = QueueEntries.join([by_source[source] for source in sorted(by_source)])
        counts = np.zeros(len(pool.manifest.sources), np.int64)
        counts[list(by_source)] = [len(entries) for entries in by_source.values()]
        self.sums = QueueSums(np.append(0, ends_of(counts)), running_sums(self.entries.size))
        self.firsts = self.sums.edges[:-1]

    @cached_property
    def lengths(self) -> Ints:
        """The tokens of each entry."""
        entries = self.entries
        if self._pool.by != "tokens":
            return entries.pieces(self._pool.sized_pieces).length
        # The size of a stretch leaves out a BOS before it.
        parts = entries.take(entries.parts)
        if not len(parts) or not large.total(np.not_equal, parts.pieces(self._pool.sized_pieces).length, parts.size):
            return entries.size
        return entries.pieces(self._pool.sized_pieces).length

    @cached_property
    def token_sums(self) -> Ints:
        return self.sums.before if self.lengths is self.entries.size else running_sums(self.lengths)

    @cached_property
    def pass_starts(self) -> Ints:
        """The entries that begin a later pass."""
        changes = large.run_ends(self.entries.copy)[:-1]
        return np.asarray(changes[~np.isin(changes, self.firsts)])

    def choice(
        self, amounts: Amounts, is_flexible: Bools, longest_whole: Amounts | float | None, entries: int | None = None
    ) -> Choice:
        """The entries that come nearest to these amounts, as in `QueueSums.apportion`.

        A last text that is longer than `longest_whole` is cut at its source's amount. With None, no text is cut.
        """
        if longest_whole is None:
            return Choice(amounts, self.sums.apportion(amounts, is_flexible, entries), np.zeros(len(amounts), np.int64))
        counts, rest, following = self.sums.within(amounts)
        parents = self.entries.parent[np.minimum(self.firsts + counts, len(self.entries) - 1)]
        is_cut = (following > longest_whole) & (self._pool.pieces.plain[parents] != 0)
        is_cut &= (rest >= 2) & (rest <= following - 2)  # one token alone has nothing to train
        rounded = self.sums.apportion(amounts, is_flexible & ~is_cut)
        cut_off = np.where(is_cut, following - rest.astype(np.int64), 0)
        return Choice(amounts, np.where(is_cut, counts + 1, rounded), cut_off)

    def sizes(self, choice: Choice) -> Ints:
        """What each source gives towards its share."""
        sizes = self.sums.held(choice.counts)
        return sizes if self._pool.by == "examples" else sizes - choice.cut_off

    def tokens(self, choice: Choice) -> int:
        return total(self.sums.held(choice.counts, self.token_sums) - choice.cut_off)

    def trimmed(self, choice: Choice, tokens: int, is_flexible: Bools) -> Choice:
        """With exactly so many tokens of text. The sources that are furthest above their amounts give back the rest."""
        choice = Choice(choice.amounts, choice.counts.copy(), choice.cut_off.copy())
        while (excess := self.tokens(choice) - tokens) > 0:
            can_give = choice.counts > 0
            if (can_give & is_flexible).any():
                can_give &= is_flexible
            source = int(np.where(can_give, self.sizes(choice) - choice.amounts, -np.inf).argmax())
            if excess < self.lengths[self.firsts[source] + choice.counts[source] - 1] - choice.cut_off[source]:
                choice.cut_off[source] += excess
            else:
                choice.counts[source] -= 1
                choice.cut_off[source] = 0
        return choice

    def cut_entries(self, choice: Choice) -> QueueEntries:
        """All entries, with those cut down that the choice takes a part of."""
        if not choice.cut_off.any():
            return self.entries
        is_cut = choice.cut_off > 0
        last = (self.firsts + choice.counts - 1)[is_cut]
        spans = spans_of(self.entries.take(last).pieces(self._pool.pieces))
        start, stop = large.copy(self.entries.start), large.copy(self.entries.stop)
        start[last], stop[last] = spans.start, spans.stop - choice.cut_off[is_cut]
        return dataclasses.replace(self.entries, start=start, stop=stop)


def running_sums(values: Ints) -> Ints:
    """The sum of the values before each place, and of them all."""
    sums, carried = large.Growing(), 0
    sums.append(np.zeros(1, np.int64))
    for (some,) in large.each(values):
        part = np.cumsum(some, dtype=np.int64)
        part += carried
        sums.append(part)
        carried = int(part[-1]) if len(part) else carried
    return sums.finish()
