"""How long a run is, and what it does about a last step that isn't full."""

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, ends_of, total
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.base.words import counted, decimal
from varprep.errors import VarprepError
from varprep.plan.memory import require_scratch
from varprep.plan.rows import Rows
from varprep.plan.steps.arranging import AttentionCosts, arrange, step_widths
from varprep.plan.steps.request import RunRequest
from varprep.plan.steps.row_pools import Repack, RowPool, one_by_one, pools_of, pools_within
from varprep.plan.steps.spreading import spread, trainable_counts

MOST_EPOCHS = 10_000
_COSTLY_SPREAD = 1.1
_ENTRY_BYTES, _ROW_BYTES = 32, 48
"""What planning, describing and writing a run keep in scratch files, for each stored piece and each row."""


@frozen
class Schedule:
    rows: Rows
    """The whole run in training order."""
    epochs: Ints
    """The epoch of each row. Near a seam, two epochs may interleave."""
    widths: Ints | None
    """With buckets, the width of each row, equal within a step."""
    steps: int
    full_epochs: int
    """This many epochs hold each of their pieces exactly once. A later one holds none twice."""
    spread: bool
    """The rows are repacked, and spread as far as needed for every full epoch to end on a step."""
    notes: list[str]
    warnings: list[str]


def plan_run(
    rows: Rows,
    lengths: Ints,
    tokens: Ints,
    width: int,
    request: RunRequest,
    opening: Sequence[Rows] = (),
    repack: Repack = one_by_one,
    closing: Callable[[Rows, int], Rows | None] | None = None,
    attention: AttentionCosts | None = None,
) -> Schedule:
    """Repeat `rows` for a whole number of steps, after the `opening` epochs, which each have rows of their own.

    `lengths` is the room that each piece takes in a row, and `tokens` what it counts towards `request.tokens`. The
    plan depends on the lengths as they stand in the rows, never on how the pieces are numbered.

    A shuffled run that ends inside an epoch takes random rows of it, unless `closing` makes so many from its pieces.
    """
    notes: list[str] = []
    warnings: list[str] = []
    size = request.step_rows
    is_spread = False
    if request.repack and request.shuffle and request.remainder is None:
        is_reached = request.epochs is None or request.epochs > len(opening)
        said = (notes, warnings) if is_reached else (list[str](), list[str]())
        rows, is_spread = spread_to_steps(rows, lengths, request, *said, "each epoch")
        if opening:
            first = spread_to_steps(opening[0], lengths, request, notes, warnings, "the first epoch")[0]
            opening = [first, *opening[1:]]
    if len(rows) < size:
        raise VarprepError(
            f"the data fills {counted(len(rows), 'row')} of {width:,}, and one step takes {_step_size(request)}. "
            "Lower one of those, make the rows narrower with --seq-len, or add data."
        )

    sizes = _EpochEnds(ends_of(np.array([len(first) for first in opening], np.int64)), len(rows))
    if request.epochs is not None:
        most = _rows_of_epochs(sizes, request.epochs, request, notes)
    elif request.steps is not None:
        most = request.steps * size
    else:
        assert request.tokens is not None
        missing = max(request.tokens - sum(large.total(tokens.__getitem__, first.order) for first in opening), 0)
        most = _round_up(sizes.rows(len(opening) + -(-missing // large.total(tokens.__getitem__, rows.order))), size)
    begun = sizes.locate(most - 1)[0] + 1
    room = sum(len(first.order) for first in opening) + max(begun - len(opening), 0) * len(rows.order)
    what = f"a run of {most:,} rows ({counted(sizes.locate(most)[0], 'epoch')})"
    if begun > MOST_EPOCHS:
        raise VarprepError(f"{what} is over the limit of {decimal(MOST_EPOCHS)} epochs. Ask for a shorter run.")
    require_scratch(room * _ENTRY_BYTES + most * _ROW_BYTES, what, "Ask for a shorter run.")
    run = Rows(large.zeros(room, np.int32 if len(lengths) < 2**31 else np.int64), large.zeros(most))
    later = pools_of(rows, lengths, width, request, most - sizes.rows(len(opening)))
    pools = itertools.chain(_once_each(opening, lengths, width, request), later)
    parts = repack(pools) if request.repack and request.shuffle else (pool.rows for pool in pools)
    with contextlib.closing(parts):
        run = _fill(run, parts, tokens, request)

    full_epochs, beyond = sizes.locate(len(run))
    if beyond and closing and request.shuffle:
        last = closing(opening[full_epochs] if full_epochs < len(opening) else rows, beyond)
        run = _ending_with(run, last, tokens, request) if last else run
    ends = [*map(sizes.rows, range(full_epochs + 1)), len(run)]
    epochs = large.copy(
        large.concatenate(np.broadcast_to(np.int32(n), size) for n, size in enumerate(np.diff(ends).tolist()))
    )
    if request.epochs is None and beyond:
        notes.append(
            f"the run ends in epoch {full_epochs + 1:,}, after {beyond:,} of its "
            f"{sizes.rows(full_epochs + 1) - sizes.rows(full_epochs):,} rows"
        )
    return _arrange_rows(
        Schedule(run, epochs, None, len(run) // size, full_epochs, is_spread, notes, warnings),
        epochs,
        lengths,
        request,
        attention,
    )


def run_of_rows(
    rows: Rows,
    stretch_ends: Ints | None,
    lengths: Ints,
    width: int,
    request: RunRequest,
    repack: Repack,
    epochs: float,
    attention: AttentionCosts | None = None,
) -> Schedule:
    """The run of so many epochs whose steps these rows fill. They are in a random order already, if that is wanted.

    Pieces are repacked, and rows sorted into buckets, only within the stretches that end at these numbers of pieces.
    """
    row_ends = np.array([len(rows)])
    if stretch_ends is not None:
        row_ends = np.unique(np.searchsorted(rows.ends, stretch_ends[stretch_ends > 0]) + 1)
    if request.repack:
        with contextlib.closing(repack(pools_within(rows, row_ends, lengths, width, request))) as parts:
            empty = Rows(large.zeros(len(rows.order)), large.zeros(len(rows)))
            rows = _fill(empty, parts, lengths, dataclasses.replace(request, tokens=None))
    elif request.shuffle:
        rows = Rows(large.copy(rows.order), large.copy(rows.ends))  # they are arranged in place
    ends = row_ends if request.buckets else row_ends[-1:]
    stretches = large.copy(large.repeat(np.arange(len(ends), dtype=np.int32), np.diff(ends, prepend=0)))
    per_row = round(epochs, 2) / len(rows)
    numbers = large.compute(lambda row: (row * per_row).astype(np.int32), large.arange(len(rows)))
    run = Schedule(rows, numbers, None, len(rows) // request.step_rows, 0, False, [], [])
    return _arrange_rows(run, stretches, lengths, request, attention)


def _arrange_rows(
    run: Schedule, parts: Ints, lengths: Ints, request: RunRequest, attention: AttentionCosts | None
) -> Schedule:
    """`parts` has a rising number for each row. Rows move only within a part, and take their numbers along."""
    if request.shuffle:
        arrange(run.rows, parts, lengths, request, attention)
    elif request.balance_steps > 1:
        run.warnings.append(f"--balance-steps {request.balance_steps} does nothing while the order is kept")
    return dataclasses.replace(run, widths=step_widths(run.rows, lengths, request)) if request.buckets else run


def _ending_with(run: Rows, last: Rows, tokens: Ints, request: RunRequest) -> Rows:
    """With these in place of its last rows, unless it would then fall short of its tokens."""
    kept = len(run) - len(last)
    before = int(run.ends[kept - 1]) if kept else 0
    order = large.concatenate([run.order[:before], last.order])
    if large.total(tokens.__getitem__, order) < (request.tokens or 0):
        return run
    return Rows(order, large.concatenate([run.ends[:kept], large.compute(lambda ends: ends + before, last.ends)]))


@frozen
class _EpochEnds:
    """Where the epochs end, in rows."""

    opening_ends: Ints
    later_rows: int

    def rows(self, epochs: int | Fraction) -> int:
        """The rows of so many epochs, the last of which may be a part."""
        whole, opened = int(epochs), min(int(epochs), len(self.opening_ends))
        before = (int(self.opening_ends[opened - 1]) if opened else 0) + (whole - opened) * self.later_rows
        return before if whole == epochs else before + math.ceil((epochs - whole) * (self.rows(whole + 1) - before))

    def locate(self, row: int) -> tuple[int, int]:
        """A row's epoch, and its place in that."""
        opened = bisect.bisect(self.opening_ends.tolist(), row)
        epoch = opened if opened < len(self.opening_ends) else opened + (row - self.rows(opened)) // self.later_rows
        return epoch, row - self.rows(epoch)


def _once_each(opening: Iterable[Rows], lengths: Ints, width: int, request: RunRequest) -> Iterator[RowPool]:
    """One epoch of each of these sets of rows, shuffled and repacked like any other epoch."""
    for number, rows in enumerate(opening, 1):
        own = dataclasses.replace(request, seed=int(generator(request.seed, "opening", number).integers(2**62)))
        yield from pools_of(rows, lengths, width, own, len(rows))


def spread_to_steps(
    rows: Rows, lengths: Ints, request: RunRequest, notes: list[str], warnings: list[str], which: str
) -> tuple[Rows, bool]:
    wanted = _round_up(len(rows), request.step_rows)
    if wanted == len(rows):
        return rows, True
    trained = total(trainable_counts(rows, lengths))
    if trained < wanted:
        notes.append(
            f"a step may span two epochs: ending each epoch on a step takes {wanted:,} rows, "
            f"and there are only {counted(trained, 'piece')} to spread over them"
        )
        return rows, False
    line = f"spread {which} over {wanted:,} rows instead of {len(rows):,}, to fill its last step"
    if wanted > _COSTLY_SPREAD * len(rows):
        remedy = "--remainder repeat" if len(rows) >= request.step_rows else "A smaller step or a lower --seq-len"
        warnings.append(f"{line}: {wanted / len(rows) - 1:.0%} more rows to train. {remedy} keeps them full")
    else:
        notes.append(line)
    return spread(rows, lengths, wanted), True


def _rows_of_epochs(sizes: _EpochEnds, epochs: float, request: RunRequest, notes: list[str]) -> int:
    # As a float, 1.1 epochs of 10 rows would be just over 11.
    asked = sizes.rows(Fraction(str(epochs)))
    over = asked % request.step_rows
    if not over:
        return asked
    if request.remainder == "drop":
        if asked == over:
            raise VarprepError(
                f"--epochs {epochs} is {counted(asked, 'row')}, and one step takes {_step_size(request)}. "
                "Raise --epochs, or pass --remainder repeat."
            )
        notes.append(f"dropped the last {counted(over, 'row')}, short of a step of {request.step_rows:,}")
        return asked - over
    added = request.step_rows - over
    epoch, place = sizes.locate(asked)
    if place and asked + added <= sizes.rows(epoch + 1):
        notes.append(f"took {counted(added, 'more row')} of the last epoch to complete the last step")
    else:
        notes.append(f"repeated {counted(added, 'row')} to complete the last step")
    return asked + added


def _fill(run: Rows, parts: Iterator[Rows], tokens: Ints, request: RunRequest) -> Rows:
    """Write `parts` into `run` until it is full, or until the end of the step that reaches `request.tokens`."""
    wanted, missing = len(run), request.tokens or 0
    rows = pieces = 0
    while rows < wanted:
        part = next(parts)
        if missing > 0:
            held = ends_of(part.sums(tokens))
            if held[-1] >= missing:
                wanted = _round_up(rows + int(np.searchsorted(held, missing)) + 1, request.step_rows)
            missing -= int(held[-1])
        part = part.slice(0, min(len(part), wanted - rows))
        run.order[pieces : pieces + len(part.order)] = part.order
        run.ends[rows : rows + len(part)] = part.ends + pieces
        rows, pieces = rows + len(part), pieces + len(part.order)
    return Rows(run.order[:pieces], run.ends[:rows])


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _step_size(request: RunRequest) -> str:
    return (
        f"{request.step_rows:,} (--batch-size {request.batch_size} × --world-size {request.world_size} "
        f"× --grad-accum {request.grad_accum})"
    )
