"""Queues for sources that hold the same examples. Each counts as trained what those before it take."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model.grouping import by_hash
from varprep.plan.coverage import Spans, distinct_spans
from varprep.plan.mixing import Quotas
from varprep.transforms.planner.choosing import QueueTable
from varprep.transforms.planner.pool import PiecePool
from varprep.transforms.planner.queues import SourceQueue


@frozen
class OverlapPlan:
    queues: dict[int, SourceQueue]
    """For each source that overlaps another."""
    quotas: Quotas
    settled: list[int]
    """All those sources but the last. The queues after theirs rely on what they take, so their quotas are fixed."""


class _Taken:
    """The spans that sources have taken, and how many times. Every later source reads them all, so equal ones are
    summed whenever their number has doubled."""

    def __init__(self) -> None:
        self.spans, self._summed = Spans.join([]), 0
        self.times: Ints = np.zeros(0, np.int64)

    def add(self, spans: Spans) -> None:
        once = np.broadcast_to(1, len(spans))
        if not self.spans:
            self.spans, self.times, self._summed = spans, once, len(spans)
            return
        self.spans, self.times = Spans.join([self.spans, spans]), large.concatenate([self.times, once])
        if len(self.spans) > 2 * max(self._summed, len(spans)):
            groups = (distinct_spans(self.spans.take(some), self.times[some]) for (some,) in by_hash(self.spans.key))
            *columns, self.times = large.concatenate_all((s.key, s.start, s.stop, times) for s, times in groups)
            self.spans, self._summed = Spans(*columns), len(self.times)


def drawing_order(pool: PiecePool, quotas: Quotas) -> list[int]:
    """The overlapping sources that the quotas take any of. The largest has the most to choose from, and comes last."""
    is_taken = quotas.at(1) > 0
    order = sorted((source for source in pool.overlapping if is_taken[source]), key=lambda s: pool.sizes.tokens[s])
    flexible = [source for source in order if quotas.rates[source] > 0]
    if len(flexible) == np.count_nonzero(quotas.rates):  # one must be left to make up the draw's length
        order.remove(flexible[-1])
        order.append(flexible[-1])
    return order


def plan_overlap(
    pool: PiecePool, queues: Sequence[SourceQueue], quotas: Quotas, length: float, longest_whole: float | None
) -> OverlapPlan:
    """For a draw whose flexible part has this length. `queues` are the sources' own, in their `drawing_order`.

    `longest_whole` is as in `QueueTable.choice`.
    """
    amounts, fixed, rates = quotas.at(length), quotas.fixed.copy(), quotas.rates.copy()
    whole_passes = 0
    if not (pool.manifest.is_weighted or pool.manifest.history):  # an epoch passes over each, whatever they share
        whole_passes = int(round(pool.sizes.passes(amounts)[queues[0].source], 9))
    hashed = pool.sized_pieces.replace(hash=pool.pieces.hash, packed_piece=pool.pieces.packed_piece)
    planned, taken, rounded_off = dict[int, SourceQueue](), _Taken(), 0.0
    for queue in queues:
        source = queue.source
        counts = pool.counts_after(source, taken.spans, taken.times)
        planned[source] = dataclasses.replace(queue, counts=counts, whole_passes=whole_passes, is_stable=True)
        if queue is queues[-1]:
            break
        own = np.zeros(len(amounts))
        own[source] = max(amounts[source] + rounded_off if rates[source] else amounts[source], 1)
        table = QueueTable(pool, {source: planned[source].beginning(float(own[source]))})
        choice = table.choice(own, np.zeros(len(own), bool), longest_whole)
        fixed[source], rates[source] = table.sizes(choice)[source], 0
        rounded_off += amounts[source] - fixed[source]
        entries = table.cut_entries(choice)
        first = int(np.searchsorted(entries.copy, np.int32(whole_passes)))
        taken.add(pool.shared_spans(entries.take(slice(first, choice.counts[source])).pieces(hashed)))
    return OverlapPlan(planned, Quotas(fixed, rates), list(planned)[:-1])
