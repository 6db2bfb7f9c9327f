"""Which pieces go in which row."""

from collections.abc import Iterator

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, run_sums, take_spans
from varprep.base.frozen import frozen
from varprep.base.large_array import as_large_array


@frozen
class Rows:
    """Row `i` holds the pieces `order[ends[i - 1] : ends[i]]`, left to right. Only `filter` empties a row."""

    order: Ints
    ends: Ints

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", as_large_array(self.order))
        object.__setattr__(self, "ends", as_large_array(self.ends))

    @classmethod
    def singles(cls, count: int) -> "Rows":
        """One piece a row, in order."""
        return cls(large.arange(count), large.arange(count, 1))

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def counts(self) -> Ints:
        """The number of pieces in each row."""
        return as_large_array(large.differences(self.ends))

    def chunks(self) -> Iterator["Rows"]:
        """The rows in order, few enough at a time for plain NumPy."""
        for rows, entries in large.run_chunks(self.ends):
            yield Rows(self.order[entries], self.ends[rows] - entries.start)

    def sums(self, values: Ints) -> Ints:
        """Each row's sum of a value that is given for each piece."""
        return as_large_array(large.concatenate(run_sums(values[some.order], some.counts) for some in self.chunks()))

    def of_pieces(self, values: Ints) -> Ints:
        """A value for each row, once for each of its pieces."""
        return as_large_array(large.repeat(values, self.counts))

    def left_out(self, count: int) -> Ints:
        """Which of so many pieces no row holds."""
        is_held = large.zeros(count, bool)
        large.put(is_held, self.order, True)
        return large.where(np.logical_not, is_held)

    def take(self, rows: Ints) -> "Rows":
        """These rows, whole, in this order."""
        starts = large.compute(lambda some: np.where(some > 0, self.ends[some - 1], 0), rows)
        counts = large.compute(lambda some, first: self.ends[some] - first, rows, starts)
        order, ends = np.ascontiguousarray(self.order), large.cumsum(counts)
        parts = (take_spans(order, starts[some], counts[some]) for some, _ in large.run_chunks(ends))
        return Rows(large.concatenate(parts), ends)

    def slice(self, start: int, stop: int) -> "Rows":
        """Rows `start` to `stop`, of which there is at least one."""
        first = int(self.ends[start - 1]) if start else 0
        return Rows(
            self.order[first : self.ends[stop - 1]], large.compute(lambda ends: ends - first, self.ends[start:stop])
        )
