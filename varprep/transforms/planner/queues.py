"""The order in which a source gives its pieces: pass after pass, and the least-trained tokens first."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.model.history import Recount, with_parts
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Spans, TrainedCounts

_SPARE = 2
"""Entries beyond its amount that a queue has, so that rounding up never runs out."""


@frozen
class QueueEntries:
    """Pieces of a pool, or stretches of them, by their index in the pool."""

    parent: Ints
    copy: Ints
    """How many passes over its source came before this one's."""
    start: Ints
    stop: Ints
    """Where the stretch lies in its example. Both are 0 for a whole piece."""
    size: Ints
    """What it counts towards its source's share."""

    @classmethod
    def join(cls, parts: Sequence["QueueEntries"] | Iterator["QueueEntries"]) -> "QueueEntries":
        return cls(*large.concatenate_all(tuple(vars(part).values()) for part in parts))

    def __len__(self) -> int:
        return len(self.parent)

    def take(self, chosen: Ints | slice) -> "QueueEntries":
        columns = vars(self).values()
        return QueueEntries(*(c[chosen] if isinstance(chosen, slice) else _take(c, chosen) for c in columns))

    @property
    def parts(self) -> Ints:
        """Which entries are not whole pieces."""
        if large.is_uniform(self.stop) and not self.stop[0]:
            return np.zeros(0, np.int64)
        return large.where(np.asarray, self.stop)

    def pieces(self, pool: Pieces, chosen: Ints | None = None, recount: Recount | None = None) -> Pieces:
        if chosen is not None:
            return (
                dataclasses.replace(self, size=_constant_column(0, len(self)))
                .take(chosen)
                .pieces(pool, recount=recount)
            )
        pieces, cut = pool.take(self.parent).replace(copy=self.copy), self.parts
        return with_parts(pieces, Spans(cut, large.take(self.start, cut), large.take(self.stop, cut)), recount)


def _take(column: Ints, chosen: Ints) -> Ints:
    return np.broadcast_to(column[0], len(chosen)) if large.is_uniform(column) else large.take(column, chosen)


def _constant_column(value: int, count: int) -> Ints:
    return np.broadcast_to(np.int32(value), count)


@frozen
class SourceQueue:
    """The endless queue of a source, which is the pool's pieces from `first` on, of these `sizes`."""

    source: int
    first: int
    sizes: Ints
    entries_of: Callable[["DuePieces"], QueueEntries]
    counts: TrainedCounts | None
    """How often their tokens were trained before."""
    seed: int | None
    """Without one, each pass has the pool's order."""
    whole_passes: int = 0
    """So many passes over all pieces come before any that go by the `counts`."""
    is_stable: bool = False
    """Other `counts` would leave the pieces of a pass in the same order. That takes longer to shuffle."""
    groups: Ints | None = None
    """A shuffled pass gives the pieces that have the same number here one after another."""

    def beginning(self, amount: float) -> QueueEntries:
        """Enough entries for `amount`, and a few more."""
        return QueueEntries.join(_until(self._parts(math.ceil(amount)), math.ceil(amount)))

    def _parts(self, amount: int) -> Iterator[QueueEntries]:
        """The queue a chunk at a time, to the end of the pass that reaches the amount, and the spare entries."""
        rng = None if self.seed is None else generator(self.seed, "mix", self.source)
        count, size, passes = len(self.sizes), total(self.sizes), self.whole_passes
        yield from self._whole_passes(0, passes, rng)
        amount -= passes * size
        for due, times in partial_passes(self.counts) if self.counts else ():
            one = self.entries_of(due)
            for _ in range(times):
                order = _permutations(count if self.is_stable else len(one), 1, rng)
                if self.is_stable:
                    order = large.argsort(large.take(order, one.parent))
                if self.groups is not None and rng is not None:
                    order = _keep_groups_together(order, large.take(self.groups, one.parent), rng)
                for (some,) in large.each(order):
                    part = one.take(some)
                    yield dataclasses.replace(
                        part, parent=part.parent + self.first, copy=_constant_column(passes, len(some))
                    )
                amount, passes = amount - total(one.size), passes + 1
        last_passes = max(math.ceil(amount / size), 0)
        yield from self._whole_passes(passes, last_passes, rng)
        # The spare entries need only come from the next pass. Shuffling all of it would double a short run's work.
        spare = np.arange(_SPARE) % count
        if rng is not None and count >= _SPARE:
            spare = rng.choice(count, _SPARE, replace=False)
        yield self._whole(spare, (passes + last_passes + np.arange(_SPARE) // count).astype(np.int32))

    def _whole_passes(self, before: int, passes: int, rng: np.random.Generator | None) -> Iterator[QueueEntries]:
        count = len(self.sizes)
        order = _permutations(count, passes, rng)
        if self.groups is not None and rng is not None and passes:
            order = _keep_groups_together(order, self.groups, rng)
        for chunk in large.chunks(len(order)) if passes else ():
            first, last = chunk.start // count, (chunk.stop - 1) // count
            copies = _constant_column(before + first, chunk.stop - chunk.start)
            if last > first:
                copies = (before + np.arange(chunk.start, chunk.stop) // count).astype(np.int32)
            yield self._whole(order[chunk], copies)

    def _whole(self, pieces: Ints, copies: Ints) -> QueueEntries:
        zeros = _constant_column(0, len(pieces))
        return QueueEntries(pieces + self.first, copies, zeros, zeros, _take(self.sizes, pieces))


def _permutations(count: int, times: int, rng: np.random.Generator | None) -> Ints:
    """So many orders of `count` things, end to end."""
    order = large.tiled_range(count, times)
    if rng is not None:
        rng.permuted(order, axis=1, out=order)
    return order.ravel()


def _keep_groups_together(order: Ints, groups: Ints, rng: np.random.Generator) -> Ints:
    """Each of these orders of all the things, with its groups at random places and in their own order."""
    passes, salt = large.compute(lambda place: place // len(groups), large.arange(len(order))), rng.integers(2**62)
    keys = large.compute(lambda some, number: hashes.of_columns(groups[some], number + salt), order, passes)
    return large.take(order, large.argsort(passes, keys))


def _until(parts: Iterator[QueueEntries], amount: int) -> Iterator[QueueEntries]:
    """These entries until they hold the amount, and the spare ones."""
    spare = _SPARE
    for part in parts:
        if (size := total(part.size)) < amount:
            amount -= size
            yield part
            continue
        needed = int(np.searchsorted(starts_of(part.size), amount))
        yield part.take(slice(needed + spare))
        amount, spare = 0, spare - (len(part) - needed)
        if spare <= 0:
            return


def entries_of(due: "DuePieces", lengths: Ints, sizes: Ints) -> QueueEntries:
    """A part has its share of its piece's size, as a part of a text does."""
    size, count = large.take(sizes, due.parent), len(due.parent)
    if not len(due.parts):
        return QueueEntries(
            due.parent, _constant_column(0, count), _constant_column(0, count), _constant_column(0, count), size
        )
    start, stop, size = large.zeros(count, np.int32), large.zeros(count, np.int32), large.copy(size)
    for key, low, high in large.each(due.parts.key, due.parts.start, due.parts.stop):
        start[key], stop[key] = low, high
        size[key] = size[key].astype(np.int64) * (high - low) // lengths[due.parent[key]]
    return QueueEntries(due.parent, _constant_column(0, count), start, stop, size)


@frozen
class DuePieces:
    """The pieces that are due in one pass, in the order of their table: whole ones, and parts of others."""

    parent: Ints
    """The index of each one in that table."""
    parts: Spans
    """The parts among them, keyed by their place in `parent`."""

    def pieces(self, table: Pieces, recount: Recount | None = None) -> Pieces:
        return with_parts(table.take(self.parent), self.parts, recount)


def partial_passes(counts: TrainedCounts) -> Iterator[tuple[DuePieces, int]]:
    """The passes until every token is due, and how often each is made. Each takes the least-trained tokens."""
    count = counts.next_above(-1)
    while count is not None and (following := counts.next_above(count)) is not None:
        parent, *parts = large.concatenate_all(_due(counts, count))
        if len(parent):
            yield DuePieces(parent, Spans(*parts)), following - count
        count = following


def _due(counts: TrainedCounts, count: int) -> Iterator[tuple[Ints, ...]]:
    """The columns of a `DuePieces`, a chunk at a time."""
    before = 0
    for chunk, some in counts.chunks():
        whole, parts = some.at_most(count)
        parent = np.concatenate([np.flatnonzero(whole), parts.key])
        order = np.argsort(parent, kind="stable")
        places = np.flatnonzero(order >= len(parent) - len(parts))
        yield parent[order] + chunk.start, places + before, parts.start, parts.stop
        before += len(parent)
