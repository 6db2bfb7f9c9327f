"""How long the examples are."""

import numpy as np

from varprep.base.arrays import Ints, ends_of, total
from varprep.base.frozen import frozen

_DENSE = 2**22


@frozen
class Lengths:
    """`counts[i]` examples have `values[i]` tokens. The values ascend."""

    values: Ints
    counts: Ints

    @classmethod
    def of(cls, lengths: Ints) -> "Lengths":
        if lengths.max(initial=0) > _DENSE:
            values, counts = np.unique(lengths, return_counts=True)
            return cls(values.astype(np.int64), counts)
        counts = np.bincount(lengths)
        return cls(np.flatnonzero(counts), counts[counts > 0])

    def __add__(self, other: "Lengths") -> "Lengths":
        values, places = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        return Lengths(values, np.bincount(places, np.concatenate([self.counts, other.counts])).astype(np.int64))

    def summary(self) -> dict[str, float]:
        return {
            "min": int(self.values[0]),
            "mean": total(self.values * self.counts) / total(self.counts),
            **{f"p{percent}": self.percentile(percent) for percent in (50, 90, 95, 99)},
            "max": int(self.values[-1]),
        }

    def percentile(self, percent: int) -> int:
        """The least width that holds this share of the examples whole."""
        return int(self.values[np.searchsorted(100 * ends_of(self.counts), percent * total(self.counts))])

    def bins(self, most: int) -> list[tuple[int, int, int]]:
        """The shortest length, the longest and the count of each bin. Every power of two ends one.

        The bins are alike on a logarithmic scale, and as fine as gives at most `most` of them.
        """
        shortest, longest = int(self.values[0]), int(self.values[-1])
        for parts in (16, 8, 4, 2, 1):
            edges = np.unique(np.round(2 ** (np.arange(32 * parts) / parts)).astype(np.int64))
            edges = edges[np.searchsorted(edges, shortest) : np.searchsorted(edges, longest) + 1]
            if len(edges) <= most:
                break
        counts = np.bincount(np.searchsorted(edges, self.values), self.counts).astype(np.int64)
        lows, highs = [shortest, *(edges[:-1] + 1).tolist()], [*edges[:-1].tolist(), longest]
        return list(zip(lows, highs, counts.tolist(), strict=True))
