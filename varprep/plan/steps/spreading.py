"""Spreading the pieces of a few rows over more rows, so that an epoch ends on a step."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, ramps, span_indexes, starts_of
from varprep.plan.rows import Rows


def spread(rows: Rows, lengths: Ints, count: int) -> Rows:
    """The same pieces in the same order, in `count` rows that each have a piece longer than 1.

    There must be `count` such pieces. The rows that have the most of them are divided first, into even parts.
    """
    extra = count - len(rows)
    if not extra:
        return rows
    trained = trainable_counts(rows, lengths)
    dividable = large.where(lambda count: count > 1, trained)
    crowded = large.take(dividable, large.argsort(large.compute(lambda row: -trained[row], dividable))[:extra])
    room = np.minimum(trained[crowded] - 1, extra)
    cuts = _share_out(extra, room)
    held, counts = trained[crowded], rows.counts[crowded]
    entries = span_indexes(rows.ends[crowded] - counts, counts)
    within = (ramps(cuts) + 1) * np.repeat(held, cuts) // np.repeat(cuts + 1, cuts)
    places = entries[lengths[rows.order[entries]] > 1][np.repeat(starts_of(held), cuts) + within]
    ends = large.concatenate([rows.ends, places])
    ends.sort()
    return Rows(rows.order, ends)


def trainable_counts(rows: Rows, lengths: Ints) -> Ints:
    """How many pieces longer than 1 each row has."""
    return rows.counts if lengths.min() > 1 else rows.sums(large.compute(lambda some: some > 1, lengths))


def _share_out(amount: int, room: Ints) -> Ints:
    """Shares that sum to `amount`, as even as the falling limits in `room` allow."""
    shares = np.zeros_like(room)
    while amount:
        takers = np.flatnonzero(shares < room)[:amount]
        given = np.minimum(amount // len(takers), (room - shares)[takers])
        shares[takers] += given
        amount -= int(given.sum())
    return shares
