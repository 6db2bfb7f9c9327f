"""The order in which a source gives its pieces: pass after pass, and the least-trained tokens first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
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

    def pieces(self, pool: Pieces) -> Pieces:
        pieces = pool.take(self.parent).replace(copy=self.copy)
        if large.is_uniform(self.stop) and not self.stop[0]:
            return pieces
        cut = large.where(np.asarray, self.stop)
        return with_parts(pieces, Spans(cut, large.take(self.start, cut), large.take(self.stop, cut)))


def _taken(column: Ints, chosen: Ints) -> Ints:
    return np.broadcast_to(column[0], len(chosen)) if large.is_uniform(column) else large.take(column, chosen)


def _all(value: int, count: int) -> Ints:
    return np.broadcast_to(np.int32(value), count)


def queue(
    first: int, lengths: Ints, sizes: Ints, counts: Counts | None, amount: float, rng: np.random.Generator | None
) -> Entries:
    """The beginning of a source's queue: enough for `amount`, and a little more.

    The source is the pieces of the pool from `first` on, of these `lengths` and `sizes`. `counts` says how often
    their tokens were trained before. Without `rng`, each pass has the pool's order.
    """
    whole, made, passes = total(sizes), list[Entries](), 0
    left, spare = math.ceil(amount), _SPARE
    for due, times in partial_passes(counts) if counts else ():
        one = entries_of(due, lengths, sizes)
        for _ in range(times):
            if left <= 0 and spare <= 0:
                break
            order = large.arange(len(one))
            if rng is not None:
                rng.shuffle(order)
            made.append(_beginning(one, order, left, spare, first, _all(passes, len(order))))
            within = int(np.searchsorted(large.cumsum(made[-1].size, before=True), left))
            left, spare, passes = left - total(made[-1].size), spare - (len(made[-1]) - within), passes + 1
    if left > 0 or spare > 0:
        order = large.tiled_range(len(sizes), max(math.ceil(left / whole), 0))
        if rng is not None:
            rng.permuted(order, axis=1, out=order)
        # The spare entries need only come from the next pass. Shuffling all of it would double a short run's work.
        following = np.arange(_SPARE) % len(sizes)
        if rng is not None and len(sizes) >= _SPARE:
            following = rng.choice(len(sizes), _SPARE, replace=False)
        order = large.concatenate([order.ravel(), following])
        copies = large.compute(lambda n: (passes + n // len(sizes)).astype(np.int32), large.arange(len(order)))
        none = _all(0, len(sizes))
        made.append(
            _beginning(Entries(large.arange(len(sizes)), none, none, none, sizes), order, left, spare, first, copies)
        )
    return Entries.join(made)


def _beginning(one: Entries, order: Ints, amount: int, spare: int, first: int, copies: Ints) -> Entries:
    """Entries in this order, until they hold the amount and so many more."""
    count = int(np.searchsorted(large.cumsum(_taken(one.size, order), before=True), amount)) + max(spare, 0)
    some = one.take(order[:count])
    parent = large.compute(lambda index: index + first, some.parent)
    return Entries(parent, copies[:count], some.start, some.stop, some.size)


def entries_of(due: "Pass", lengths: Ints, sizes: Ints) -> Entries:
    size, count = large.take(sizes, due.parent), len(due.parent)
    if not len(due.parts):
        return Entries(due.parent, _all(0, count), _all(0, count), _all(0, count), size)
    start, stop, size = large.zeros(count, np.int32), large.zeros(count, np.int32), large.copy(size)
    for key, low, high in large.each(due.parts.key, due.parts.start, due.parts.stop):
        start[key], stop[key] = low, high
        size[key] = size[key].astype(np.int64) * (high - low) // lengths[due.parent[key]]
    return Entries(due.parent, _all(0, count), start, stop, size)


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
