"""Best-fit-decreasing, on whole groups of equal rows at a time."""

from heapq import heappop, heappush
from itertools import count

from varprep.plan.packing.histogram import Histogram, Pattern

_Group = tuple[int, int, int, int, list[tuple[int, int]]]
"""Rows alike: their free tokens, their pieces, a serial number that settles ties, how many they are, their runs."""


def best_fit(histogram: Histogram) -> list[Pattern]:
    """Put each piece, longest first, in the fullest row that takes it; of those, in the one with the fewest pieces."""
    width, most = histogram.width, histogram.most
    closed: list[Pattern] = []
    # Lengths only fall, so a group waits until they reach its free space and then fits every later piece.
    waiting: list[tuple[int, _Group]] = []
    fitting: list[_Group] = []
    serials = count()
    for length, left in zip(histogram.lengths[::-1].tolist(), histogram.counts[::-1].tolist(), strict=True):
        while waiting and -waiting[0][0] >= length:
            heappush(fitting, heappop(waiting)[1])
        while left:
            free, pieces, serial, rows, runs = heappop(fitting) if fitting else (width, 0, 0, left, [])
            copies = min(free // length, most - pieces, left)
            taken = min(rows, left // copies)
            if pieces and taken < rows:
                heappush(fitting, (free, pieces, serial, rows - taken, runs.copy()))
            runs.append((length, copies))
            left -= taken * copies
            free -= length * copies
            pieces += copies
            if not free or pieces == most:
                closed.append(Pattern(taken, runs))
            elif free >= length:
                heappush(fitting, (free, pieces, next(serials), taken, runs))
            else:
                heappush(waiting, (-free, (free, pieces, next(serials), taken, runs)))
    return closed + [Pattern(*group[3:]) for group in fitting + [group for _, group in waiting]]
