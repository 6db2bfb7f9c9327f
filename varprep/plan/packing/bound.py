"""A lower bound on the rows of any packing, from the histogram alone."""

import numpy as np

from varprep.plan.packing.histogram import Histogram


def lower_bound(histogram: Histogram) -> int:
    """The best of three proofs: by tokens, by pieces, and by the space that long pieces leave unusable."""
    lengths, counts, width = histogram.lengths, histogram.counts, histogram.width
    pieces_from = np.cumsum(counts[::-1])[::-1]
    by_pieces = -(-pieces_from // np.minimum(width // lengths, histogram.most))

    # Martello and Toth's L2. For each length up to half the width, leave out all shorter pieces. A piece that
    # nothing left can join then takes a whole row, and the others take at least their tokens.
    tokens_before = np.concatenate([[0], np.cumsum(lengths * counts)])
    short = lengths[lengths <= width // 2]
    alone = np.searchsorted(lengths, width - short, side="right")
    by_space = np.append(pieces_from, 0)[alone] - (tokens_before[: len(short)] - tokens_before[alone]) // width
    return max(-(-histogram.tokens // width), int(by_pieces.max()), int(by_space.max(initial=0)))
