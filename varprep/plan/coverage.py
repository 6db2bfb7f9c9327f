"""How many times each token was trained, worked out from spans of examples. No token is read."""

from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ramps, run_sums, span_indexes, total
from varprep.base.frozen import frozen
from varprep.plan.key_sort import stable_order
from varprep.plan.memory import require_memory

_POSITION_BITS = 31
_CELL_BYTES = 64


@frozen
class Spans:
    """Span `i` is the tokens from `start[i]` up to `stop[i]` of the example `key[i]`."""

    key: Ints
    start: Ints
    stop: Ints

    @classmethod
    def join(cls, parts: Sequence["Spans"]) -> "Spans":
        if len(parts) == 1:
            return parts[0]
        parts = parts or [cls(np.zeros(0, np.uint64), np.zeros(0, np.int32), np.zeros(0, np.int32))]
        return cls(*(large.concatenate([getattr(part, name) for part in parts]) for name in ("key", "start", "stop")))

    def __len__(self) -> int:
        return len(self.key)

    def take(self, chosen: Ints | Bools | slice) -> "Spans":
        return Spans(self.key[chosen], self.start[chosen], self.stop[chosen])

    @property
    def lengths(self) -> Ints:
        lengths: Ints = self.stop - self.start
        return lengths


@frozen
class TrainedCounts:
    """How many times the tokens of some spans were trained."""

    most: Ints
    """For each span, the count of its most-trained token."""
    uneven: Spans
    """The spans whose tokens differ, cut where the count changes. The key is the span's index, and it rises."""
    uneven_counts: Ints

    def part(self, chunk: slice) -> "TrainedCounts":
        """The counts of some consecutive spans, keyed from 0."""
        own = slice(*np.searchsorted(self.uneven.key, [chunk.start, chunk.stop]))
        keys = large.compute(lambda key: key - chunk.start, self.uneven.key[own])
        return TrainedCounts(
            self.most[chunk], Spans(keys, self.uneven.start[own], self.uneven.stop[own]), self.uneven_counts[own]
        )

    def chunks(self) -> Iterator[tuple[slice, "TrainedCounts"]]:
        """The counts of some spans at a time, keyed from 0 in each chunk."""
        return ((chunk, self.part(chunk)) for chunk in large.chunks(len(self.most)))

    def stretches(self, spans: Spans) -> tuple[Spans, Ints]:
        """All of `spans` in stretches of one count, keyed like `uneven`, and those counts."""
        is_even = np.ones(len(spans), bool)
        is_even[self.uneven.key] = False
        even = np.flatnonzero(is_even)
        whole = Spans(even, spans.start[even], spans.stop[even])
        return Spans.join([whole, self.uneven]), np.concatenate([self.most[even], self.uneven_counts])

    def at_most(self, count: int) -> tuple[Bools, Spans]:
        """What was trained up to `count` times: whole spans, and the longest stretches of others.

        A stretch of one token has nothing to train, so it waits until its neighbours are due.
        """
        whole: Bools = self.most <= count
        due = self.uneven.take((self.uneven_counts <= count) & ~whole[self.uneven.key])
        parts = merge_spans(due)
        return whole, parts.take(parts.lengths > 1)

    def next_above(self, count: int) -> int | None:
        """The lowest count of any token that is above `count`."""
        above = (some[some > count] for counts in (self.most, self.uneven_counts) for (some,) in large.each(counts))
        return min((int(some.min()) for some in above if len(some)), default=None)


class TrainedSpans:
    """Trained spans, in any order and with any overlap, ready to be looked up by their example."""

    def __init__(self, spans: Spans, times: Ints | None = None) -> None:
        """Each was trained so many `times`, by default once."""
        order = stable_order(spans.key)
        self._spans = spans = spans.take(order)
        self._firsts, self._sizes = _runs(spans.key)
        self._times = None if times is None else times[order]
        self._totals = self._sizes if self._times is None else run_sums(self._times, self._sizes)
        self._keys = spans.key[self._firsts]
        differs = _changes(spans.start) | _changes(spans.stop)
        differs[self._firsts] = False
        self._is_alike = run_sums(differs, self._sizes) == 0

    def counts(self, spans: Spans, owners: Ints | None = None) -> TrainedCounts:
        """Spans that hold the same tokens share those tokens' count evenly, as if each had been trained in turn.

        With `owners`, only the spans of one owner share.
        """
        order = stable_order(spans.key)
        groups, is_known = self._find(spans.key[order])
        order, groups = order[is_known], groups[is_known]
        sharers = groups
        if owners is not None and len(owners) and owners.min() != owners.max():
            sharers = groups * (int(owners.max()) + 1) + owners[order]
            by_owner = np.argsort(sharers, kind="stable")
            order, groups, sharers = order[by_owner], groups[by_owner], sharers[by_owner]
        start, stop, first = spans.start[order], spans.stop[order], self._firsts[groups]
        # Most examples were trained whole and are asked for whole. Only the others need a count for each stretch.
        matches = self._is_alike[groups] & (start == self._spans.start[first]) & (stop == self._spans.stop[first])
        sizes = _runs(sharers)[1]
        is_simple = np.repeat(run_sums(matches, sizes) == sizes, sizes)
        most = np.zeros(len(spans), np.int32)
        most[order] = _deal_counts(self._totals[groups], sizes)

        rest = np.flatnonzero(~is_simple)
        cells, counts = self._by_stretch(groups[rest], Spans(sharers[rest], start[rest], stop[rest]))
        firsts, sizes = _runs(cells.key)
        if len(rest):
            most[order[rest]] = np.maximum.reduceat(counts, firsts)
        uneven = np.flatnonzero(np.repeat(sizes > 1, sizes))
        indexes = order[rest][cells.key[uneven]]
        by_index = stable_order(indexes)
        uneven = uneven[by_index]
        return TrainedCounts(most, Spans(indexes[by_index], cells.start[uneven], cells.stop[uneven]), counts[uneven])

    def _find(self, keys: Ints) -> tuple[Ints, Bools]:
        if not len(self._keys):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        groups = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return groups, self._keys[groups] == keys

    def _of_groups(self, groups: Ints) -> tuple[Spans, Ints]:
        """The spans of these groups, keyed by their group, and their times."""
        sizes = self._sizes[groups]
        entries = span_indexes(self._firsts[groups], sizes)
        times = np.ones(len(entries), np.int64) if self._times is None else self._times[entries]
        return Spans(np.repeat(groups, sizes), self._spans.start[entries], self._spans.stop[entries]), times

    def _by_stretch(self, groups: Ints, asked: Spans) -> tuple[Spans, Ints]:
        """The stretches of one count in each asked span, keyed by its index. Neighbours with one key share counts."""
        is_first = _changes(asked.key)
        by_example = Spans(groups, asked.start, asked.stop)
        groups, asked = groups[is_first], Spans(np.cumsum(is_first) - 1, asked.start, asked.stop)
        trained, times = self._of_groups(groups[_changes(groups)])
        matched, depths = trained_stretches(groups, trained, times)
        edges, (asked_ends, trained_ends) = _edges([asked, matched])
        (low, high), counts = asked_ends, _depths(*trained_ends, len(edges), depths)
        spans = high - low
        require_memory(_CELL_BYTES * total(spans), "matching so many repeats", "Remove them with `varprep dedup`.")
        owners, cells = np.repeat(np.arange(len(asked)), spans), span_indexes(low, spans)
        shares = counts[cells]
        if _depths(low, high, len(edges)).max(initial=0) > 1:
            # A span that was trained just as it stands is served first, so that its overlapping copies stay whole.
            exact, order = _times_of(by_example, trained, times), stable_order(places := low * len(edges) + high)
            exact[order] = _deal_counts(exact[order], _runs(places[order])[1])
            order = stable_order(cells * (int(exact.max()) + 1) - exact[owners] + exact.max())
            shares[order] = _deal_counts(shares[order], _runs(cells[order])[1])
        firsts, sizes = _runs(owners, shares)
        start, stop = _position(edges[cells[firsts]]), _position(edges[cells[firsts] + sizes])
        return Spans(owners[firsts], start, stop), shares[firsts].astype(np.int32)


def overlay(layers: Sequence[tuple[Spans, Ints | None]]) -> tuple[Spans, list[Ints]]:
    """Cut examples wherever a span begins or ends. Gives the stretches, and each layer's sum of weights on them.

    A layer is spans and their weights, which default to 1. Keys are numbers from 0 up.
    """
    edges, ends = _edges([spans for spans, _ in layers])
    keys = edges >> _POSITION_BITS
    inside = np.flatnonzero(keys[1:] == keys[:-1])
    sums = [_depths(*pair, len(edges), weights)[inside] for pair, (_, weights) in zip(ends, layers, strict=True)]
    return Spans(keys[inside], _position(edges[inside]), _position(edges[inside + 1])), sums


def trained_stretches(examples: Ints, trained: Spans, times: Ints) -> tuple[Spans, Ints]:
    """The stretches of one count in each of these examples, keyed by its index among them, and those counts.

    An example may be listed very often, as when many sources hold it. So its spans are summed once, and then copied.
    """
    order = stable_order(trained.key)
    trained = trained.take(order)
    is_new = _changes(trained.key)
    cells, (counts,) = overlay([(Spans(np.cumsum(is_new) - 1, trained.start, trained.stop), times[order])])
    firsts, sizes = _runs(cells.key, counts)
    keys = trained.key[is_new][cells.key[firsts]]
    low, high = (np.searchsorted(keys, examples, side) for side in ("left", "right"))
    found = span_indexes(low, high - low)
    owners, first, last = np.repeat(np.arange(len(examples)), high - low), firsts[found], (firsts + sizes - 1)[found]
    return Spans(owners, cells.start[first], cells.stop[last]), counts[first]


def distinct_spans(spans: Spans, times: Ints) -> tuple[Spans, Ints]:
    """Each of these spans once, sorted, with the sum of its `times`."""
    places = spans.start.astype(np.int64) << _POSITION_BITS | spans.stop
    order = stable_order(places)
    order = order[stable_order(spans.key[order])]
    firsts, sizes = _runs(spans.key[order], places[order])
    return spans.take(order[firsts]), run_sums(times[order], sizes)


def merge_spans(spans: Spans) -> Spans:
    """Sorted spans that don't overlap, with those that touch made one."""
    begins = _changes(spans.key)
    begins[1:] |= spans.start[1:] != spans.stop[:-1]
    return Spans(spans.key[begins], spans.start[begins], spans.stop[np.roll(begins, -1)])


def _edges(layers: Sequence[Spans]) -> tuple[Ints, list[tuple[Ints, Ints]]]:
    """The places where spans begin or end, on one line through all examples, and each span's two among them."""
    places = np.concatenate(
        [spans.key.astype(np.int64) << _POSITION_BITS | end for spans in layers for end in (spans.start, spans.stop)]
    )
    order = stable_order(places)
    places = places[order]
    is_new, numbers = _changes(places), np.empty(len(places), np.int64)
    numbers[order] = np.cumsum(is_new) - 1
    parts = np.split(numbers, np.cumsum(np.repeat([len(spans) for spans in layers], 2))[:-1])
    return places[is_new], list(zip(parts[::2], parts[1::2], strict=True))


def _position(edges: Ints) -> Ints:
    return (edges & (1 << _POSITION_BITS) - 1).astype(np.int32)


def _depths(low: Ints, high: Ints, edges: int, weights: Ints | None = None) -> Ints:
    """For the stretch after each edge, the weights of the spans that cover it."""
    return np.cumsum((np.bincount(low, weights, edges) - np.bincount(high, weights, edges)).astype(np.int64))


def _times_of(asked: Spans, trained: Spans, times: Ints) -> Ints:
    """For each asked span, the sum of the `times` of the trained ones that equal it."""
    edges, ends = _edges([asked, trained])
    wanted, known = (low * len(edges) + high for low, high in ends)
    order = stable_order(known)
    known, before = known[order], np.append(0, np.cumsum(times[order]))
    return np.asarray(before[np.searchsorted(known, wanted, side="right")] - before[np.searchsorted(known, wanted)])


def _deal_counts(counts: Ints, sizes: Ints) -> Ints:
    """Each run of these sizes has one count, repeated. Deal it out among the run, from its first entry on."""
    if len(sizes) == len(counts):
        return counts
    holders = np.repeat(sizes, sizes)
    shares: Ints = (counts + holders - 1 - ramps(sizes)) // holders
    return shares


def _changes(values: Ints) -> Bools:
    """Whether each value differs from the one before. The first does."""
    changes = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return changes


def _runs(values: Ints, others: Ints | None = None) -> tuple[Ints, Ints]:
    """Where each run of equal values begins, and its size. With `others`, those must be equal too."""
    firsts = np.flatnonzero(_changes(values) if others is None else _changes(values) | _changes(others))
    return firsts, np.diff(firsts, append=len(values))
