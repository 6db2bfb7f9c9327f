"""How many entries each source gives, so that all have their shares, and in what order those come."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Bools, Ints, span_indexes, total
from varprep.base.frozen import frozen

Amounts = NDArray[np.float64]
"""A number for each source, in the unit that shares are counted in."""

_ROUNDING = 1 + 1e-12
_HALVINGS = 64
_MOMENTS = 2**32


@frozen
class Quotas:
    """What each source should give: a fixed amount, or its rate times the length of the blend's flexible part."""

    fixed: Amounts
    rates: Amounts
    """They sum to 1."""

    def at(self, length: float) -> Amounts:
        return self.fixed + self.rates * length


@frozen
class QueueSums:
    """The sizes of each source's entries, in the order in which it gives them. The queues lie end to end."""

    edges: Ints
    """Where each queue begins, and then where the last ends."""
    before: Ints
    """The sum of the sizes before each entry, and then of all."""

    def held(self, counts: Ints, sums: Ints | None = None) -> Ints:
        """The size of the first `counts` entries of each queue, or their total by other running `sums`."""
        sums, firsts = self.before if sums is None else sums, self.edges[:-1]
        return np.asarray(sums[firsts + counts] - sums[firsts])

    def within(self, amounts: Amounts) -> tuple[Ints, Amounts, Ints]:
        """How many entries of each queue fit in these amounts, what is left over, and the size of the next entry."""
        firsts, stops = self.edges[:-1], self.edges[1:]
        limits = self.before[firsts] + np.floor(amounts * _ROUNDING).astype(np.int64)
        places = np.where(amounts > 0, np.minimum(np.searchsorted(self.before, limits, "right") - 1, stops), firsts)
        following = self.before[np.minimum(places + 1, stops)] - self.before[places]
        return places - firsts, np.maximum(amounts - self.held(places - firsts), 0), following

    def apportion(self, amounts: Amounts, flexible: Bools, entries: int | None = None) -> Ints:
        """Whole entries for these amounts, by the largest remainder. Each source comes within one entry of its own.

        The total is the nearest to that of the amounts, or is `entries` if those are given. A source that is not
        `flexible` is rounded by itself.
        """
        counts, rest, following = self.within(amounts)
        counts += ~flexible & (following > 0) & (2 * rest >= following)
        waiting = np.flatnonzero(flexible & (following > 0))
        waiting = waiting[np.argsort(-rest[waiting] / following[waiting], kind="stable")]
        if entries is None:
            middles = np.cumsum(following[waiting]) - following[waiting] / 2
            more = int(np.searchsorted(middles, rest[waiting].sum(), "right"))
        else:
            more = max(entries - int(counts.sum()), 0)
        counts[waiting[:more]] += 1
        return counts


def boundary(holds: Callable[[float], bool], longest: float) -> tuple[float, float]:
    """Two lengths next to each other, of which only the second is long enough for `holds`. `longest` must be."""
    low, high = 0.0, longest
    for _ in range(_HALVINGS):
        if high - low < 1e-3:
            break
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high


class Interleaving:
    """The first `counts` entries of each queue, in an order that reads all queues at a steady rate.

    An entry's moment is how far through that order it comes, from 0 to 1. Each queue has a random phase within its
    entries. Otherwise the sources that give one entry would all give it in the middle.
    """

    def __init__(self, queues: QueueSums, counts: Ints, rng: np.random.Generator) -> None:
        self._queues, self._counts, self._firsts = queues, counts, queues.edges[:-1]
        self._sizes, self._phases = np.maximum(queues.held(counts), 1), rng.uniform(0.001, 0.999, len(counts))

    def order(self) -> Ints:
        if np.count_nonzero(self._counts) == 1:
            return large.arange(int(self._counts.max()), int(self._firsts[self._counts.argmax()]))
        entries = queue_entries(self._firsts, self._firsts + self._counts)
        return large.take(entries, large.argsort(self.periods(0, 1 / _MOMENTS)))

    def periods(self, first: float, length: float) -> Ints:
        """The period of each entry, queue after queue. Period 0 ends at `first`, and the others have this `length`."""

        def of(source: int, chunk: slice) -> Ints:
            start = self._firsts[source]
            sums = self._queues.before[start + chunk.start : start + chunk.stop + 1] - self._queues.before[start]
            moments = (sums[:-1] + np.diff(sums) * self._phases[source]) / self._sizes[source]
            return np.asarray(np.maximum((moments - first) / length + 1, 0), np.int64)

        giving = np.flatnonzero(self._counts).tolist()
        return large.concatenate(of(s, chunk) for s in giving for chunk in large.chunks(int(self._counts[s])))

    def counts_before(self, moment: float) -> Ints:
        """How many entries each queue has given by then."""
        counts, rest, following = self._queues.within(self._sizes * moment)
        return np.asarray(np.minimum(counts + (rest > following * self._phases), self._counts))

    def moments_before(self, entries: Ints) -> NDArray[np.float64]:
        """For each of these entries that is taken, a moment between it and the one before it in its queue."""
        source = np.searchsorted(self._firsts, entries, "right") - 1
        before = self._queues.before[entries] - self._queues.before[self._firsts[source]]
        return np.asarray((before / self._sizes[source])[entries < (self._firsts + self._counts)[source]])


def queue_entries(starts: Ints, stops: Ints) -> Ints:
    """The entries of each queue from its start to its stop, queue after queue."""
    if large.fits(8 * total(stops - starts)):
        return span_indexes(starts, stops - starts)
    return large.concatenate(large.arange(stop - start, start) for start, stop in zip(starts, stops, strict=True))
