"""Keeps each source's passes in order through a run, so that the run can be stopped at any step.

Packing and shuffling mix pieces from far apart. So a draw is cut into stretches wherever a source ends a pass, and
pieces are mixed only within a stretch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Ints, ends_of, total
from varprep.base.frozen import frozen
from varprep.plan.mixing import queue_entries
from varprep.plan.packing import BestFit
from varprep.plan.packing.prefix_tree import PrefixTree
from varprep.plan.rows import Rows
from varprep.plan.steps.tree_repacking import TreeFit

MOST_STRETCHES = 400
"""Each costs a search for the fewest rows."""
_OPEN_ROWS = 8
"""How many of a stretch's emptiest rows are filled up from the next stretch."""
_FULL_ENOUGH = 0.97
_CANDIDATES = 1024
"""How many pieces of the next stretch are tried in those rows."""
_KEY_STEPS = 1024
"""Random places between one row and the next."""


def cut_points(pass_ends: NDArray[np.float64], shortest: float) -> list[float]:
    """Where to cut a draw that goes from 0 to 1. A pass ends at a cut, or inside a stretch of the `shortest` length.

    That length is doubled until there are at most `MOST_STRETCHES`.
    """
    ends, cuts = np.sort(pass_ends), [0.0]
    while (following := int(np.searchsorted(ends, cuts[-1], "right"))) < len(ends):
        cuts.append(max(float(ends[following]), cuts[-1] + shortest))
        if len(cuts) > MOST_STRETCHES:
            return cut_points(ends, 2 * shortest)
    return [cut for cut in cuts[1:] if cut < 1]


@frozen
class _FittedStretch:
    filled: list[list[int]]
    """The open rows of the stretch before, with what they took from this one."""
    entries: Ints
    fit: BestFit | TreeFit | None


class StretchPacker:
    """Packs a draw with `best`, a stretch at a time. The last stretch may be tried with several lengths.

    The entries are those of queues that lie end to end. A cut, and the draw's end, give an entry of each queue.
    """

    def __init__(
        self,
        lengths: Ints,
        cuts: Sequence[Ints],
        tokens: int,
        width: int,
        max_per_row: int | None,
        seed: int,
        tree: PrefixTree | None = None,
    ) -> None:
        """`cuts` begins with the draw's start. The whole draw has about so many `tokens`.

        With the `tree` of the entries, the rows share prefixes.
        """
        self._lengths, self._tokens, self._seed, self._tree = lengths, tokens, seed, tree
        self._width, self._max_per_row = width, max_per_row
        self._open_rows: list[list[int]] = []
        self._tried: dict[bytes, _FittedStretch] = {}
        self._stretch_ends = [0]
        self._start = cuts[0]
        order, counts = large.Growing(), large.Growing()
        order.append(np.zeros(0, np.int64))
        counts.append(np.zeros(0, np.int64))
        for stop in cuts[1:]:
            parts = self._dealt(self._fitted(stop))
            self._open_rows, parts[-1] = self._without_emptiest(parts[-1])
            for part in parts:
                order.append(part.order)
                counts.append(part.counts)
                self._stretch_ends.append(len(order))
            self._start = stop
        self._order, self._counts = order.finish(), counts.finish()

    def can_end_at(self, stop: Ints) -> bool:
        return bool((self._start <= stop).all())

    def row_count(self, stop: Ints) -> int:
        last = self._last(stop)
        return len(self._counts) + len(last.filled) + (last.fit.rows if last.fit else 0)

    def rows(self, stop: Ints) -> tuple[Rows, Ints]:
        """The rows, and the number of pieces up to the end of each stretch. The filled-up rows are stretches too."""
        parts = self._dealt(self._last(stop))
        order = large.concatenate([some for some in (self._order, *(part.order for part in parts)) if len(some)])
        counts = large.concatenate([self._counts, *(part.counts for part in parts)])
        last_ends = len(self._order) + ends_of(np.array([len(part.order) for part in parts]))
        return Rows(order, large.cumsum(counts)), np.append(self._stretch_ends[1:], last_ends).astype(np.int64)

    def _last(self, stop: Ints) -> _FittedStretch:
        if (key := stop.tobytes()) not in self._tried:
            self._tried = {key: self._fitted(stop)}
        return self._tried[key]

    def _fitted(self, stop: Ints) -> _FittedStretch:
        entries = queue_entries(self._start, stop)
        filled, entries = self._filled_up(entries)
        if not len(entries):
            return _FittedStretch(filled, entries, None)
        lengths = large.take(self._lengths, entries)
        if self._tree is not None:
            return _FittedStretch(filled, entries, TreeFit(self._tree.take(entries, lengths), self._tokens))
        return _FittedStretch(filled, entries, BestFit(lengths, self._width, self._max_per_row, self._tokens))

    def _dealt(self, stretch: _FittedStretch) -> list[Rows]:
        """The filled-up rows, and the stretch's own."""
        filled = Rows(
            np.array([entry for row in stretch.filled for entry in row], np.int64),
            ends_of(np.array([len(row) for row in stretch.filled], np.int64)),
        )
        if stretch.fit is None:
            return [filled, Rows.singles(0)]
        own = stretch.fit.dealt(self._seed + len(self._stretch_ends))
        return [filled, Rows(large.take(stretch.entries, own.order), own.ends)]

    def _without_emptiest(self, rows: Rows) -> tuple[list[list[int]], Rows]:
        """The entries of the emptiest rows that could take more, and the other rows."""
        if not len(rows):
            return [], rows
        held, counts = rows.sums(self._lengths), rows.counts
        most, enough = self._max_per_row or self._width, _FULL_ENOUGH * self._width
        roomy = large.where(lambda tokens, pieces: (tokens < enough) & (pieces < most), held, counts)
        emptiest = np.sort(roomy[large.argsort(large.take(held, roomy))[:_OPEN_ROWS]]).tolist()
        if not emptiest:
            return [], rows
        spans = [(int(rows.ends[row] - counts[row]), int(rows.ends[row])) for row in emptiest]
        others = Rows(
            _outside_spans(rows.order, spans),
            large.cumsum(_outside_spans(counts, [(row, row + 1) for row in emptiest])),
        )
        opened = [rows.order[start:stop].tolist() for start, stop in spans]
        return sorted(opened, key=lambda row: total(self._lengths[row])), others

    def _filled_up(self, entries: Ints) -> tuple[list[list[int]], Ints]:
        """Each open row takes the longest of these entries that fit. Gives those rows, and the other entries."""
        filled = [list(row) for row in self._open_rows]
        if not filled or not len(entries):
            return filled, entries
        candidates = np.array(entries[:: -(-len(entries) // _CANDIDATES)])
        candidates = candidates[np.argsort(self._lengths[candidates], kind="stable")]
        taken = []
        for row in reversed(filled):  # the fullest has the least choice
            free = self._width - total(self._lengths[row])
            while len(row) != self._max_per_row and (fit := np.searchsorted(self._lengths[candidates], free, "right")):
                row.append(int(candidates[fit - 1]))
                taken.append(row[-1])
                free, candidates = free - int(self._lengths[row[-1]]), np.delete(candidates, fit - 1)
        return filled, large.compute(lambda some: some[~np.isin(some, taken)], entries)


def _outside_spans(values: Ints, spans: Sequence[tuple[int, int]]) -> Ints:
    """The values outside these rising spans."""
    edges = [0, *(edge for span in spans for edge in span), len(values)]
    return large.concatenate([values[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)])


def shuffled_within_passes(rows: Rows, sources: Ints, passes: Ints, rng: np.random.Generator) -> Rows:
    """Each row at a random place among those at which all its pieces' passes are under way.

    `sources` and `passes` are given for each piece, and each source's passes rise through the rows.
    """
    pass_counts = np.zeros(int(sources.max()) + 1, np.int64)
    for source, number in large.each(sources, passes):
        np.maximum.at(pass_counts, source, number.astype(np.int64) + 1)
    firsts = ends_of(pass_counts + 1) - pass_counts - 1  # after its passes, each source has an entry for its end
    numbers = large.compute(lambda source, number: firsts[source] + number, sources, passes)
    start_rows = large.copy(np.broadcast_to(np.int64(len(rows)), total(pass_counts + 1)))
    for piece, row in large.each(rows.order, large.repeat(large.arange(len(rows)), rows.counts)):
        np.minimum.at(start_rows, numbers[piece], row)
    start_rows[firsts] = 0

    def keys(some: Rows) -> Ints:
        own, row_starts = numbers[some.order], some.ends - some.counts
        low = np.maximum.reduceat(start_rows[own], row_starts)
        high = np.minimum.reduceat(start_rows[own + 1], row_starts)
        return np.asarray((low + rng.random(len(some)) * (high - low)) * _KEY_STEPS, np.int64)

    return rows.take(large.argsort(large.concatenate(map(keys, rows.chunks()))))
