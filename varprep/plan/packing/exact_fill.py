"""Rows that are filled to the last token, where best-fit would leave a gap too small for any piece."""

import numpy as np

from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.histogram import Histogram, Pattern
from varprep.plan.packing.search_budget import SearchBudget
from varprep.plan.packing.stock import Stock

_CLOSING = 3
"""The most pieces that are chosen together to close a row."""


def exact_fill(histogram: Histogram, budget: SearchBudget, *, share_from: int | None) -> list[Pattern]:
    """Start a row with the longest piece left, close it exactly, and repeat it while its pieces last.

    Taking long pieces first leaves the short ones to crowd the last rows, or to waste them when a row's pieces are
    limited. So once the rows to come average `share_from` pieces, each takes its share of the shortest.
    What is left when the budget ends is packed by best-fit.
    """
    stock, width, most = Stock(histogram, budget), histogram.width, histogram.most
    patterns = []
    while stock.pieces and budget.left > 0:
        share = min(-(-stock.pieces * width // stock.tokens), most)
        row = _take_row(stock, width, most, share if share_from and share >= share_from else 0)
        if more := min(stock.counts[length] // copies for length, copies in row.items()):
            for length, copies in row.items():
                stock.take(length, more * copies)
        patterns.append(Pattern(1 + more, list(row.items())))
    return patterns + best_fit(histogram.holding(np.array(list(stock.counts.values()))))


def _take_row(stock: Stock, free: int, room: int, wanted: int) -> dict[int, int]:
    """The copies of each length in a row of at most `free` tokens and `room` pieces, that aims at `wanted` pieces."""
    row: dict[int, int] = {}
    runs = [(stock.lengths[-1], 1)]
    while runs:
        for length, copies in runs:
            stock.take(length, copies)
            row[length] = row.get(length, 0) + copies
            free, room, wanted = free - length * copies, room - copies, wanted - copies
        runs = _next_runs(stock, free, room, wanted)
    return row


def _next_runs(stock: Stock, free: int, room: int, wanted: int) -> list[tuple[int, int]]:
    longest = stock.longest(free)
    if not room or not longest:
        return []
    shortest = stock.lengths[0]
    if wanted > _CLOSING:
        # Two average pieces' space is kept, since a gap of that size can be closed in many ways.
        spare = free - 2 * (stock.tokens // stock.pieces) - (wanted - 2) * shortest
        if 0 < longest - shortest <= spare:
            return [(longest, min(spare // (longest - shortest), wanted - _CLOSING, stock.counts[longest]))]
        if free >= _CLOSING * shortest:
            return [(shortest, min(free // shortest - 2, wanted - _CLOSING, stock.counts[shortest]))]
    if free <= _CLOSING * longest:
        for size in (1, 2, 3) if wanted < 2 else (2, 1, 3) if wanted == 2 else (3, 2, 1):
            if size <= room and (closing := stock.closing(free, size)):
                return [(length, 1) for length in closing]
    if wanted > 1:
        longest = stock.longest(free - (wanted - 1) * shortest) or longest
    return [(longest, max(min(free // longest - 2, room - _CLOSING, stock.counts[longest]), 1))]
