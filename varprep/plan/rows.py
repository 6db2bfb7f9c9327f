"""Which pieces go in which row."""

from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints, ends_of, run_sums, take_spans


@dataclass(frozen=True)
class Rows:
    """Row `i` holds the pieces `order[ends[i - 1] : ends[i]]`, left to right. Only `filter` empties a row."""

    order: Ints
    ends: Ints

    @classmethod
    def singles(cls, count: int) -> "Rows":
        """One piece a row, in order."""
        return cls(np.arange(count), np.arange(1, count + 1))

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def counts(self) -> Ints:
        """The number of pieces in each row."""
        return np.diff(self.ends, prepend=0)

    def sums(self, values: Ints) -> Ints:
        """Each row's sum of a value that is given for each piece."""
        return run_sums(values[self.order], self.counts)

    def take(self, rows: Ints) -> "Rows":
        """These rows, whole, in this order."""
        starts = np.where(rows > 0, self.ends[rows - 1], 0)
        counts = self.ends[rows] - starts
        return Rows(take_spans(np.ascontiguousarray(self.order), starts, counts), ends_of(counts))

    def slice(self, start: int, stop: int) -> "Rows":
        """Rows `start` to `stop`, of which there is at least one."""
        first = int(self.ends[start - 1]) if start else 0
        return Rows(self.order[first : self.ends[stop - 1]], self.ends[start:stop] - first)
