"""The order in which a source gives its pieces: pass after pass, and the least-trained tokens first."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.seeds import generator
from varprep.model.history import with_parts
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Counts, Spans

_SPARE = 2
"""Entries beyond its amount that a queue has, so that rounding up never runs out."""


@dataclass(frozen=True)
class Entries:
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
    def join(cls, parts: Sequence["Entries"] | Iterator["Entries"]) -> "Entries":
        return cls(*large.concatenate_all(tuple(vars(part).values()) for part in parts))

    def __len__(self) -> int:
        return len(self.parent)

    def take(self, chosen: Ints | slice) -> "Entries":
        columns = vars(self).values()
        return Entries(*(c[chosen] if isinstance(chosen, slice) else _taken(c, chosen) for c in columns))

    @property
    def parts(self) -> Ints:
        """Which entries are not whole pieces."""
        if large.is_uniform(self.stop) and not self.stop[0]:
            return np.zeros(0, np.int64)
        return large.where(np.asarray, self.stop)

    def pieces(self, pool: Pieces, chosen: Ints | None = None) -> Pieces:
        if chosen is not None:
            return dataclasses.replace(self, size=_repeated(0, len(self))).take(chosen).pieces(pool)
        pieces, cut = pool.take(self.parent).replace(copy=self.copy), self.parts
        return with_parts(pieces, Spans(cut, large.take(self.start, cut), large.take(self.stop, cut)))


def _taken(column: Ints, chosen: Ints) -> Ints:
    return np.broadcast_to(column[0], len(chosen)) if large.is_uniform(column) else large.take(column, chosen)


def _repeated(value: int, count: int) -> Ints:
    return np.broadcast_to(np.int32(value), count)


@dataclass(frozen=True)
class SourceQueue:
    """The endless queue of the source that is the pool's pieces from `first` on, of these `lengths` and `sizes`."""

    first: int
    lengths: Ints
    sizes: Ints
    counts: Counts | None
    """How often their tokens were trained before."""
    seed: tuple[int, int] | None
    """Without one, each pass has the pool's order."""

    def beginning(self, amount: float, *, is_steady: bool = False) -> Entries:
        """Enough entries for `amount`, and a few more.

        If it `is_steady`, other `counts` would leave the pieces of a pass in the same order.
        """
        return Entries.join(_until(self._parts(math.ceil(amount), is_steady), math.ceil(amount)))

    def _parts(self, amount: int, is_steady: bool) -> Iterator[Entries]:
        """The queue a chunk at a time, to the end of the pass that reaches the amount, and the spare entries."""
        rng = generator(self.seed[0], "mix", self.seed[1]) if self.seed else None
        count, passes = len(self.sizes), 0
        for due, times in partial_passes(self.counts) if self.counts else ():
            one = entries_of(due, self.lengths, self.sizes)
            for _ in range(times):
                order = _permutations(count if is_steady else len(one), 1, rng)
                if is_steady:
                    order = large.argsort(large.take(order, one.parent))
                for (some,) in large.each(order):
                    part = one.take(some)
                    yield dataclasses.replace(part, parent=part.parent + self.first, copy=_repeated(passes, len(some)))
                amount, passes = amount - total(one.size), passes + 1
        whole_passes = max(math.ceil(amount / total(self.sizes)), 0)
        order = _permutations(count, whole_passes, rng)
        for chunk in large.chunks(len(order)):
            first, last = chunk.start // count, (chunk.stop - 1) // count
            copies = _repeated(passes + first, chunk.stop - chunk.start)
            if last > first:
                copies = (passes + np.arange(chunk.start, chunk.stop) // count).astype(np.int32)
            yield self._whole(order[chunk], copies)
        # The spare entries need only come from the next pass. Shuffling all of it would double a short run's work.
        spare = np.arange(_SPARE) % count
        if rng is not None and count >= _SPARE:
            spare = rng.choice(count, _SPARE, replace=False)
        yield self._whole(spare, (passes + whole_passes + np.arange(_SPARE) // count).astype(np.int32))

    def _whole(self, pieces: Ints, copies: Ints) -> Entries:
        zeros = _repeated(0, len(pieces))
        return Entries(pieces + self.first, copies, zeros, zeros, _taken(self.sizes, pieces))

    def beginning_apart(self, whole_passes: int, amount: float) -> Entries:
        """For a source that overlaps others: some whole passes, and only then by the `counts`."""
        size = whole_passes * total(self.sizes)
        rest = self.beginning(max(amount - size, 0), is_steady=True)
        if not whole_passes:
            return rest
        seed = self.seed and (self.seed[0] + 1, self.seed[1])
        whole = dataclasses.replace(self, counts=None, seed=seed).beginning(size)
        rest = dataclasses.replace(rest, copy=large.compute(lambda copy: copy + whole_passes, rest.copy))
        return Entries.join([whole.take(slice(whole_passes * len(self.sizes))), rest])


def _permutations(count: int, times: int, rng: np.random.Generator | None) -> Ints:
    """So many orders of `count` things, end to end."""
    order = large.tiled_range(count, times)
    if rng is not None:
        rng.permuted(order, axis=1, out=order)
    return order.ravel()


def _until(parts: Iterator[Entries], amount: int) -> Iterator[Entries]:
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


def entries_of(due: "Pass", lengths: Ints, sizes: Ints) -> Entries:
    size, count = large.take(sizes, due.parent), len(due.parent)
    if not len(due.parts):
        return Entries(due.parent, _repeated(0, count), _repeated(0, count), _repeated(0, count), size)
    start, stop, size = large.zeros(count, np.int32), large.zeros(count, np.int32), large.copy(size)
    for key, low, high in large.each(due.parts.key, due.parts.start, due.parts.stop):
        start[key], stop[key] = low, high
        size[key] = size[key].astype(np.int64) * (high - low) // lengths[due.parent[key]]
    return Entries(due.parent, _repeated(0, count), start, stop, size)


@dataclass(frozen=True)
class Pass:
    """The pieces that are due in one pass, in the order of their table: whole ones, and parts of others."""

    parent: Ints
    """The index of each one in that table."""
    parts: Spans
    """The parts among them, keyed by their place in `parent`."""

    def pieces(self, table: Pieces) -> Pieces:
        return with_parts(table.take(self.parent), self.parts)


def partial_passes(counts: Counts) -> Iterator[tuple[Pass, int]]:
    """The passes until every token is due, and how often each is made. Each takes the least-trained tokens."""
    count = counts.next_above(-1)
    while count is not None and (following := counts.next_above(count)) is not None:
        parent, *parts = large.concatenate_all(_due(counts, count))
        if len(parent):
            yield Pass(parent, Spans(*parts)), following - count
        count = following


def _due(counts: Counts, count: int) -> Iterator[tuple[Ints, ...]]:
    """The columns of a `Pass`, a chunk at a time."""
    before = 0
    for chunk, some in counts.chunks():
        whole, parts = some.at_most(count)
        parent = np.concatenate([np.flatnonzero(whole), parts.key])
        order = np.argsort(parent, kind="stable")
        places = np.flatnonzero(order >= len(parent) - len(parts))
        yield parent[order] + chunk.start, places + before, parts.start, parts.stop
        before += len(parent)
