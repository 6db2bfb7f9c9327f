"""What a packer returns, and the order of its rows."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.plan.rows import Rows


@frozen
class Packing:
    rows: Rows
    bound: int
    """No packing of these lengths, under the same limits, has fewer rows."""


NOTHING = Packing(Rows.singles(0), 0)


def by_longest(rows: Rows, lengths: Ints, *, descending: bool) -> Rows:
    """The same rows, ordered by their longest piece. Rows that tie keep their order."""
    if not len(rows):
        return rows
    sign = np.int64(-1 if descending else 1)
    longest = (sign * np.maximum.reduceat(lengths[some.order], some.ends - some.counts) for some in rows.chunks())
    return rows.take(large.argsort(large.concatenate(longest)))
