"""The endless sequence of epochs, of which a run is the beginning."""

from collections.abc import Callable, Generator, Iterator
from itertools import count, pairwise

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, ends_of, take_spans
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.plan.rows import Rows
from varprep.plan.steps.repacking import Repacker
from varprep.plan.steps.request import RunRequest

_POOL_PIECES = 1 << 16
"""Pieces that are handled at once: few enough to stay in the processor's cache."""
_POOL_ROWS = 256
"""Rows that trade pieces, at least. Two companions meet again about once in that many tries."""


@frozen
class RowPool:
    """Rows that trade pieces among themselves. In a shuffled run they are drawn at random from the whole epoch."""

    rows: Rows
    repacker: Repacker
    """It knows the lengths of these rows' pieces alone, in their order here."""
    epochs: int
    seed: int
    number: int

    @property
    def settings(self) -> list[int | None]:
        """With the rows and their lengths, all that decides the result."""
        limits = self.repacker.width, self.repacker.max_per_row, self.repacker.epoch_pieces
        return [len(self.rows), len(self.rows.order), *limits, self.epochs, self.seed, self.number]

    def repacked(self) -> Rows:
        places = Rows(np.arange(len(self.rows.order)), self.rows.ends)
        rng = generator(self.seed, "repack", self.number)
        if self.repacker.epoch_pieces > _POOL_PIECES:  # so the pool is a part of one epoch
            moved = self.repacker.repack_shared(places, rng)
        else:
            moved = self.repacker.repack(places, self.epochs, rng)
        return Rows(self.rows.order[moved.order], moved.ends)


Repack = Callable[[Iterator[RowPool]], Generator[Rows, None, None]]
"""Gives the repacked rows of each pool, in order."""


def one_by_one(pools: Iterator[RowPool]) -> Generator[Rows, None, None]:
    return (pool.repacked() for pool in pools)


def pools_of(rows: Rows, lengths: Ints, width: int, request: RunRequest, wanted: int) -> Iterator[RowPool]:
    """The rows of epoch 0, 1, 2, ..., until there are at least `wanted`. They don't depend on how many that is."""
    order, counts = np.ascontiguousarray(rows.order), rows.counts
    numbers = enumerate(_row_numbers(len(rows), len(order), request))
    while wanted > 0:
        part, (chosen, epochs) = next(numbers)
        sizes = counts[chosen]
        taken = Rows(take_spans(order, rows.ends[chosen] - sizes, sizes), ends_of(sizes))
        repacker = Repacker(lengths[taken.order], width, request.max_per_row, len(order))
        yield RowPool(taken, repacker, epochs, request.seed, part)
        wanted -= len(taken)


def pools_within(rows: Rows, stretch_ends: Ints, lengths: Ints, width: int, request: RunRequest) -> Iterator[RowPool]:
    """The rows in order, as pools. No pool reaches over the end of a stretch, which is given in rows."""
    numbers = count()
    for first, last in pairwise([0, *stretch_ends.tolist()]):
        pieces = int(rows.ends[last - 1] - (rows.ends[first - 1] if first else 0))
        parts = max(1, min(pieces // _POOL_PIECES, (last - first) // _POOL_ROWS))
        for start, stop in pairwise(first + part * (last - first) // parts for part in range(parts + 1)):
            some = rows.slice(start, stop)
            repacker = Repacker(lengths[some.order], width, request.max_per_row, len(rows.order))
            yield RowPool(Rows(np.array(some.order), np.array(some.ends)), repacker, 1, request.seed, next(numbers))


def _row_numbers(rows: int, pieces: int, request: RunRequest) -> Iterator[tuple[Ints, int]]:
    """Row numbers, and how many epochs they span: a part of one large epoch, or several small ones whole."""
    parts = max(1, min(pieces // _POOL_PIECES, rows // _POOL_ROWS))
    epochs = 1
    for batch in count():
        numbers = large.tiled_range(rows, epochs)
        if request.shuffle:
            generator(request.seed, "epoch", batch).permuted(numbers, axis=1, out=numbers)
        for start, stop in pairwise(np.arange(parts + 1) * numbers.size // parts):
            yield numbers.ravel()[start:stop], epochs
        epochs = max(1, min(2 * epochs, _POOL_PIECES // pieces))
