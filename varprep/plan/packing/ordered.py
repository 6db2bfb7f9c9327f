"""The `ordered` strategy: full rows that keep a curriculum."""

from array import array
from collections.abc import Iterator
from itertools import chain

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.plan.packing.bound import lower_bound
from varprep.plan.packing.histogram import Histogram
from varprep.plan.packing.packed_rows import NOTHING, Packing
from varprep.plan.rows import Rows

ORDERED_REACH = 32
"""No piece ends more than this many places from where it began, in either direction."""


def pack_ordered(lengths: Ints, width: int, *, max_per_row: int | None) -> Packing:
    """Fill one row at a time, in order. Lengths are from 1 to `width`.

    A piece that doesn't fit waits while the next `ORDERED_REACH` pieces try the row, and then starts a new one.
    """
    if not len(lengths):
        return NOTHING
    histogram = Histogram.of(lengths, width, max_per_row)
    order, ends = large.concatenate_all(_rows(lengths, width, histogram.most))
    return Packing(Rows(order, ends), lower_bound(histogram))


def _rows(lengths: Ints, width: int, most: int) -> Iterator[tuple[Ints, Ints]]:
    """The next stretch of the rows' order, and of their ends."""
    order, ends, placed = array("q"), array("q"), 0
    waiting: list[tuple[int, int]] = []
    free, room = width, most
    # Pieces of length 0 follow the last one, so that all who wait get their turn.
    for piece in enumerate(chain(np.ascontiguousarray(lengths, np.int32).data, bytes(ORDERED_REACH))):
        place, length = piece
        if 0 < length <= free and room:
            order.append(place)
            free, room = free - length, room - 1
        elif length:
            waiting.append(piece)
        if waiting and place - waiting[0][0] == ORDERED_REACH:
            ends.append(placed + len(order))
            if len(order) >= large.CHUNK:
                yield np.frombuffer(order, np.int64), np.frombuffer(ends, np.int64)
                order, ends, placed = array("q"), array("q"), ends[-1]
            free, room = width, most
            passed, waiting = waiting, []
            for piece in passed:
                if piece[1] <= free and room:
                    order.append(piece[0])
                    free, room = free - piece[1], room - 1
                else:
                    waiting.append(piece)
    ends.append(placed + len(order))
    yield np.frombuffer(order, np.int64), np.frombuffer(ends, np.int64)
