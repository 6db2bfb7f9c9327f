"""A lower bound on the rows of any packing, from the histogram alone."""

import numpy as np

from varprep.plan.packing.histogram import Histogram


def lower_bound(histogram: Histogram) -> int:
    """Martello and Toth's L2, which is never below tokens / width, with the same argument made for pieces.

    For each length up to half the width, leave out all shorter pieces. A piece that nothing left can join then takes
    a whole row, and the others need rows enough for their tokens and for their number.
    """
    lengths, counts, width = histogram.lengths, histogram.counts, histogram.width
    pieces_before = np.concatenate([[0], np.cumsum(counts)])
    tokens_before = np.concatenate([[0], np.cumsum(lengths * counts)])
    short = np.flatnonzero(lengths <= width // 2)
    alone = np.searchsorted(lengths, width - lengths[short], side="right")
    for_tokens = -((tokens_before[short] - tokens_before[alone]) // width)
    for_pieces = -((pieces_before[short] - pieces_before[alone]) // np.minimum(width // lengths[short], histogram.most))
    bounds = pieces_before[-1] - pieces_before[alone] + np.maximum(for_tokens, for_pieces)
    over_half = pieces_before[-1] - pieces_before[len(short)]
    return int(bounds.max(initial=over_half))
