"""The most valuable rows when each length has a price: a knapsack, solved exactly in integers."""

from collections import Counter

import numpy as np

from varprep.base.arrays import Ints
from varprep.plan.packing.histogram import Histogram

Column = tuple[tuple[int, int], ...]
"""One row's content, as (the length's place in the histogram, copies), ascending."""


def pricing_cost(histogram: Histogram) -> int:
    """How much of the work budget one call of `dearest_rows` takes."""
    return 500 + histogram.width * (6 + len(histogram.lengths) * _layers(histogram) // 100)


def dearest_rows(histogram: Histogram, prices: Ints, above: int) -> tuple[int, list[Column]]:
    """The highest price of any row, and for each length the dearest row that holds it, if its price is `above`."""
    lengths, width, layers = histogram.lengths, histogram.width, _layers(histogram)
    limited = int(layers > 1)
    # worth[k, space] is the highest price of at most k pieces in that space, and choice[k, space] one of them.
    # Without a limit on pieces there is one layer, which builds on itself.
    worth = np.zeros((layers, width + 1), np.int64)
    choice = np.full((layers, width + 1), -1)
    below, every = worth[: layers - limited], np.arange(layers - limited)
    for space, fitting in enumerate(np.searchsorted(lengths, np.arange(width + 1), side="right").tolist()):
        if fitting:
            offers = below.take(space - lengths[:fitting], axis=1) + prices[:fitting]
            choice[limited:, space] = chosen = fitting - 1 - offers[:, ::-1].argmax(axis=1)
            worth[limited:, space] = offers[every, chosen]

    sizes, choices = lengths.tolist(), choice.tolist()
    columns = []
    for kind in np.flatnonzero(below[-1, width - lengths] + prices > above).tolist():
        kinds, layer, space = [], layers - 1, width
        while kind >= 0:
            kinds.append(kind)
            layer, space = layer - limited, space - sizes[kind]
            kind = choices[layer][space]
        columns.append(tuple(sorted(Counter(kinds).items())))
    return int(worth[-1, width]), columns


def _layers(histogram: Histogram) -> int:
    return histogram.most + 1 if histogram.most < histogram.width // int(histogram.lengths[0]) else 1
