"""How many entries each source gives, so that all have their shares, and in what order those come."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Bools, Ints

Amounts = NDArray[np.float64]
"""A number for each source, in the unit that shares are counted in."""

_ROUNDING = 1 + 1e-12
_HALVINGS = 64
_MOMENTS = 2**40


@dataclass(frozen=True)
class Quotas:
    """What each source should give: a fixed amount, or its rate times the length of the blend's flexible part."""

    fixed: Amounts
    rates: Amounts
    """They sum to 1."""

    def at(self, length: float) -> Amounts:
        return self.fixed + self.rates * length


@dataclass(frozen=True)
class Queues:
    """Each source's entries in the order in which it gives them. The queues lie end to end."""

    edges: Ints
    """Where each queue begins, and then where the last ends."""
    sums: Ints
    """The sum of the sizes before each entry, and then of all."""

    def held(self, counts: Ints, sums: Ints | None = None) -> Ints:
        """The size of the first `counts` entries of each queue, or their total by other running `sums`."""
        sums, firsts = self.sums if sums is None else sums, self.edges[:-1]
        return np.asarray(sums[firsts + counts] - sums[firsts])

    def within(self, amounts: Amounts) -> tuple[Ints, Amounts, Ints]:
        """How many entries of each queue fit in these amounts, what is left over, and the size of the next entry."""
        firsts, stops = self.edges[:-1], self.edges[1:]
        limits = self.sums[firsts] + np.floor(amounts * _ROUNDING).astype(np.int64)
        places = np.where(amounts > 0, np.minimum(np.searchsorted(self.sums, limits, "right") - 1, stops), firsts)
        following = self.sums[np.minimum(places + 1, stops)] - self.sums[places]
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


def interleaving(queues: Queues, counts: Ints, rng: np.random.Generator) -> Ints:
    """The first `counts` entries of each queue, in an order that reads all queues at a steady rate.

    Each has a random phase. Otherwise the sources that give one entry would all give it in the middle.
    """
    firsts, sizes, phases = queues.edges[:-1], queues.held(counts), rng.random(len(counts))

    def moments(source: int, chunk: slice) -> tuple[Ints, Ints]:
        entries = np.arange(firsts[source] + chunk.start, firsts[source] + chunk.stop)
        sums = queues.sums[firsts[source] + chunk.start : firsts[source] + chunk.stop + 1] - queues.sums[firsts[source]]
        return entries, ((sums[:-1] + np.diff(sums) * phases[source]) * (_MOMENTS / max(sizes[source], 1))).astype(int)

    giving = np.flatnonzero(counts).tolist()
    entries, times = large.concatenate_all(moments(s, chunk) for s in giving for chunk in large.chunks(int(counts[s])))
    return entries if len(giving) == 1 else large.take(entries, large.argsort(times))
