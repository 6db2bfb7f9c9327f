"""The optimum for a handful of pieces: a tiny dataset, or the last that rounding the linear program leaves."""

from collections import Counter

import numpy as np

from varprep.plan.packing.histogram import Histogram, Pattern

HANDFUL = 12


def fit_into(histogram: Histogram, count: int) -> list[Pattern] | None:
    """A packing of at most `HANDFUL` pieces in at most `count` rows, or None if there is none."""
    lengths = np.repeat(histogram.lengths, histogram.counts).tolist()
    rows: list[list[int]] = [[] for _ in range(count)]
    seen: set[tuple[tuple[int, int], ...]] = set()

    def place(left: int) -> bool:
        if not left:
            return True
        state = tuple(sorted((sum(row), len(row)) for row in rows))
        if state in seen:
            return False
        seen.add(state)
        for row in rows:
            if len(row) < histogram.most and sum(row) + lengths[left - 1] <= histogram.width:
                row.append(lengths[left - 1])
                if place(left - 1):
                    return True
                row.pop()
        return False

    return [Pattern(1, list(Counter(row).items())) for row in rows if row] if place(len(lengths)) else None
