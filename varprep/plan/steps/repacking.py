"""Fresh companions: other rows of the same pieces, and just as many."""

import numpy as np

from varprep.arrays import Ints
from varprep.plan.rows import Rows
from varprep.plan.steps.sorting import random_order, stable_order


def repack(
    rows: Rows, pools: Ints, lengths: Ints, width: int, max_per_row: int | None, rng: np.random.Generator
) -> Rows:
    """Trade pieces between the rows of each pool."""
    kinds = np.repeat(pools, rows.counts).astype(np.int64) * (width + 1) + lengths[rows.order]
    order = np.empty_like(rows.order)
    order[stable_order(kinds)] = rows.order[random_order(kinds, rng)]
    return Rows(order, rows.ends)
