"""`repeat-epochs --after`: the first epochs of a run, which hold only what earlier runs trained least."""

import math
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints, run_sums, starts_of, total
from varprep.data import sequences
from varprep.data.contents import Contents, Split
from varprep.data.ledger import Count
from varprep.data.manifest import Manifest
from varprep.data.pieces import Pieces
from varprep.errors import VarprepError
from varprep.plan.coverage import Counts
from varprep.plan.rows import Rows
from varprep.plan.steps import MOST_EPOCHS, Repack, Request, Run, plan_run
from varprep.stages import pack
from varprep.stages.history import Pass, partial_passes


@dataclass(frozen=True)
class Continued:
    run: Run
    pieces: Pieces
    """Those that the run's rows refer to."""
    unscheduled: Count
    """The given pieces that no epoch holds whole, and the tokens that they lack in the fullest."""
    first_tokens: int
    """The tokens of the first epoch."""


def plan_after(contents: Contents, counts: Counts, request: Request, repack: Repack) -> Continued | None:
    """None if all is due at once. `counts` is for the train split's pieces, which stand in the order of its rows."""
    manifest, train = contents.manifest, contents.train
    assert manifest.rows is not None and train.rows is not None
    tables, opening, sizes = [train.pieces], list[Rows](), list[int]()
    for due, times in partial_passes(counts):
        if _is_enough(request, list(map(len, opening)), sizes):
            break
        if found := _in_rows(due, train, manifest, request.seed):
            (pieces, rows), times = found, min(times, MOST_EPOCHS + 1)
            opening += [Rows(rows.order + sum(map(len, tables)), rows.ends)] * times
            sizes += [total(pieces.length)] * times
            tables.append(pieces)
    if not opening:
        return None
    room = np.concatenate([sequences.room(table, manifest) for table in tables])
    lengths = np.concatenate([table.length for table in tables])
    run = plan_run(train.rows, room, lengths, manifest.rows.width, request, opening, repack)

    is_used = np.zeros(len(lengths), bool)
    is_used[run.rows.order] = True
    run.rows.order[:] = starts_of(is_used)[run.rows.order]
    used = np.split(is_used, np.cumsum(list(map(len, tables)))[:-1])
    tables = [
        table if chosen.all() else table.take(np.flatnonzero(chosen))
        for table, chosen in zip(tables, used, strict=True)
    ]
    fullest: Ints = np.zeros(len(train.pieces))
    for table in tables:
        fullest = np.maximum(fullest, np.bincount(table.packed_piece, table.length, len(fullest)))
    lacking = train.pieces.length - fullest.astype(np.int64)
    return Continued(run, Pieces.join(tables), Count(int(np.count_nonzero(lacking)), total(lacking)), sizes[0])


def _is_enough(request: Request, rows: list[int], tokens: list[int]) -> bool:
    """Whether opening epochs of these sizes hold the whole run, with its last step."""
    if request.steps is not None:
        return sum(rows) >= request.steps * request.step_rows
    needed = math.ceil(request.epochs or np.searchsorted(np.cumsum(tokens), request.tokens or 0) + 1)
    return len(rows) >= needed and sum(rows[needed:]) >= request.step_rows - 1


def _in_rows(due: Pass, train: Split, manifest: Manifest, seed: int) -> tuple[Pieces, Rows] | None:
    """A pass in rows of the same kind as the given ones. None if it is too short for one."""
    assert manifest.rows is not None and train.rows is not None
    pieces = due.pieces(train.pieces)
    if not manifest.rows.packed:
        return pieces, Rows.singles(len(pieces))
    is_due = np.zeros(len(train.pieces), bool)
    is_due[due.parent] = True
    held = run_sums(is_due, train.rows.counts)
    if not len(due.parts) and np.array_equal(held[held > 0], train.rows.counts[held > 0]):
        return pieces, Rows(np.arange(len(pieces)), np.cumsum(held[held > 0]))
    try:
        pieces, packing, _ = pack.packed(pieces, manifest, seed, "train")
    except VarprepError:
        return None
    return pieces, packing.rows
