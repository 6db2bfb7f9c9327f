"""The endless sequence of epochs, of which a run is the beginning."""

from collections.abc import Iterator
from itertools import count, pairwise

import numpy as np

from varprep.base.arrays import Ints, ends_of, take_spans
from varprep.base.seeds import generator
from varprep.plan.rows import Rows
from varprep.plan.steps.repacking import Repacker
from varprep.plan.steps.request import Request

_POOL_PIECES = 1 << 16
"""Pieces that are handled at once: few enough to stay in the processor's cache."""
_POOL_ROWS = 256
"""Rows that trade pieces, at least. Two companions meet again about once in that many tries."""


def endless_epochs(rows: Rows, lengths: Ints, width: int, request: Request) -> Iterator[Rows]:
    """The rows of epoch 0, 1, 2, ..., some at a time. They don't depend on how many are asked for."""
    order, counts = np.ascontiguousarray(rows.order), rows.counts
    repacker = Repacker(lengths, width, request.max_per_row, len(order))
    for part, (chosen, epochs) in enumerate(_row_numbers(len(rows), len(order), request)):
        sizes = counts[chosen]
        taken = Rows(take_spans(order, rows.ends[chosen] - sizes, sizes), ends_of(sizes))
        if request.repack and request.shuffle:
            taken = repacker.repack(taken, epochs, generator(request.seed, "repack", part))
        yield taken


def _row_numbers(rows: int, pieces: int, request: Request) -> Iterator[tuple[Ints, int]]:
    """Row numbers, and how many epochs they span: a part of one large epoch, or several small ones whole."""
    parts = max(1, min(pieces // _POOL_PIECES, rows // _POOL_ROWS))
    epochs = 1
    for batch in count():
        numbers = np.tile(np.arange(rows), (epochs, 1))
        if request.shuffle:
            generator(request.seed, "epoch", batch).permuted(numbers, axis=1, out=numbers)
        for start, stop in pairwise(np.arange(parts + 1) * numbers.size // parts):
            yield numbers.ravel()[start:stop], epochs
        epochs = max(1, min(2 * epochs, _POOL_PIECES // pieces))
