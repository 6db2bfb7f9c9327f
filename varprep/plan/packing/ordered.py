"""The `ordered` strategy: full rows that keep a curriculum."""

import numpy as np

from varprep.arrays import Ints
from varprep.plan.packing.bound import lower_bound
from varprep.plan.packing.histogram import Histogram
from varprep.plan.packing.result import Packing
from varprep.plan.rows import Rows

ORDERED_REACH = 32
"""No piece ends more than this many places from where it began, in either direction."""


def pack_ordered(lengths: Ints, width: int, *, max_per_row: int | None) -> Packing:
    """Start each row with the oldest piece left, and fill it from the `ORDERED_REACH` pieces after that one."""
    sizes = lengths.tolist()
    order: list[int] = []
    ends: list[int] = []
    for first in range(len(sizes)):
        if not sizes[first]:
            continue
        free, room = width, max_per_row or width
        for place in range(first, min(first + ORDERED_REACH, len(sizes))):
            if room and 0 < sizes[place] <= free:
                free, room, sizes[place] = free - sizes[place], room - 1, 0
                order.append(place)
        ends.append(len(order))
    bound = lower_bound(Histogram.of(lengths, width, max_per_row)) if order else 0
    return Packing(Rows(np.array(order, np.int64), np.array(ends, np.int64)), bound)
