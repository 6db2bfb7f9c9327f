"""What a packer returns, and the order of its rows."""

from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints
from varprep.plan.rows import Rows


@dataclass(frozen=True)
class Packing:
    rows: Rows
    bound: int
    """No packing of these lengths, under the same limits, has fewer rows."""


NOTHING = Packing(Rows.singles(0), 0)


def by_longest(rows: Rows, lengths: Ints, *, descending: bool) -> Rows:
    """The same rows, ordered by their longest piece. Rows that tie keep their order."""
    if not len(rows):
        return rows
    longest = np.maximum.reduceat(lengths[rows.order], rows.ends - rows.counts).astype(np.int64)
    return rows.take(np.argsort(-longest if descending else longest, kind="stable"))
