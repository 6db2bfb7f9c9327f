"""How long a run is, and what it does about a last step that isn't full."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from varprep.base.arrays import Ints, ends_of, total
from varprep.base.words import counted
from varprep.errors import VarprepError
from varprep.plan.memory import require_memory
from varprep.plan.rows import Rows
from varprep.plan.steps.arranging import arrange, step_widths
from varprep.plan.steps.epochs import endless_epochs
from varprep.plan.steps.request import Request
from varprep.plan.steps.spreading import spread

_COSTLY_SPREAD = 1.1


@dataclass(frozen=True)
class Run:
    rows: Rows
    """The whole run in training order."""
    epochs: Ints
    """The epoch of each row. Near a seam, two epochs may interleave."""
    widths: Ints | None
    """With buckets, the width of each row, equal within a step."""
    steps: int
    full_epochs: int
    """This many epochs hold every piece exactly once. A later one holds none twice."""
    spread: bool
    """The rows are repacked, and spread as far as needed for every full epoch to end on a step."""
    notes: list[str]
    warnings: list[str]


def plan_run(rows: Rows, lengths: Ints, tokens: Ints, width: int, request: Request) -> Run:
    """Repeat `rows` for a whole number of steps.

    `lengths` is the room that each piece takes in a row, and `tokens` what it counts towards `request.tokens`. The
    plan depends on the lengths as they stand in the rows, never on how the pieces are numbered.
    """
    notes: list[str] = []
    warnings: list[str] = []
    size = request.step_rows
    is_spread = False
    if request.repack and request.shuffle and request.remainder is None:
        rows, is_spread = _spread_to_steps(rows, lengths, request, notes, warnings)
    if len(rows) < size:
        raise VarprepError(
            f"the data fills {counted(len(rows), 'row')} of {width:,}, and one step takes {_step_size(request)}. "
            "Lower one of those, make the rows narrower with --seq-len, or add data."
        )

    if request.epochs is not None:
        most = _rows_of_epochs(len(rows), request.epochs, request, is_spread, notes)
    elif request.steps is not None:
        most = request.steps * size
    else:
        assert request.tokens is not None
        most = _round_up(-(-request.tokens // total(tokens[rows.order])) * len(rows), size)
    room = -(-most // len(rows)) * len(rows.order)
    piece_type = np.dtype(np.int32 if len(lengths) < 2**31 else np.int64)
    require_memory(
        room * piece_type.itemsize + 32 * most,
        f"a run of {most:,} rows ({counted(most // len(rows), 'epoch')})",
        "Ask for a shorter run.",
    )
    run = Rows(np.empty(room, piece_type), np.empty(most, np.int64))
    run = _fill(run, endless_epochs(rows, lengths, width, request), tokens, request)

    full_epochs, beyond = divmod(len(run), len(rows))
    epochs = np.repeat(np.arange(full_epochs + 1, dtype=np.int32), len(rows))[: len(run)]
    if request.epochs is None and beyond:
        notes.append(
            f"the run is {counted(full_epochs, 'full epoch')} and {beyond:,} of the next one's {len(rows):,} rows"
        )
    if request.shuffle:
        arrange(run, epochs, lengths, request)
    elif request.balance_steps > 1:
        warnings.append(f"--balance-steps {request.balance_steps} does nothing while the order is kept")
    widths = step_widths(run, lengths, request) if request.buckets else None
    return Run(run, epochs, widths, len(run) // size, full_epochs, is_spread, notes, warnings)


def _spread_to_steps(
    rows: Rows, lengths: Ints, request: Request, notes: list[str], warnings: list[str]
) -> tuple[Rows, bool]:
    wanted = _round_up(len(rows), request.step_rows)
    if wanted == len(rows):
        return rows, True
    trained = int(np.count_nonzero(lengths[rows.order] > 1))
    if trained < wanted:
        notes.append(
            f"epochs run on without a gap: ending each on a step takes {wanted:,} rows, "
            f"and there are only {counted(trained, 'piece')} to spread over them"
        )
        return rows, False
    line = f"spread each epoch from {len(rows):,} rows over {wanted:,}, so that it ends on a step"
    if wanted > _COSTLY_SPREAD * len(rows):
        remedy = "--remainder repeat" if len(rows) >= request.step_rows else "A smaller step or a lower --seq-len"
        warnings.append(f"{line}: {wanted / len(rows) - 1:.0%} more rows to train. {remedy} keeps them full")
    else:
        notes.append(line)
    return spread(rows, lengths, wanted), True


def _rows_of_epochs(epoch_rows: int, epochs: float, request: Request, is_spread: bool, notes: list[str]) -> int:
    # As a float, 1.1 epochs of 10 rows would be just over 11.
    asked = math.ceil(Fraction(str(epochs)) * epoch_rows)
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
    if is_spread or (asked % epoch_rows and asked % epoch_rows + added <= epoch_rows):
        notes.append(f"took {counted(added, 'more row')} of the last epoch to complete the last step")
    else:
        notes.append(f"repeated {counted(added, 'row')} to complete the last step")
    return asked + added


def _fill(run: Rows, parts: Iterator[Rows], tokens: Ints, request: Request) -> Rows:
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


def _step_size(request: Request) -> str:
    return (
        f"{request.step_rows:,} (--batch-size {request.batch_size} × --world-size {request.world_size} "
        f"× --grad-accum {request.grad_accum})"
    )
