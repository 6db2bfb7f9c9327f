"""`repeat-epochs --after`: the first epochs of a run, which hold only what earlier runs trained least."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import total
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
            opening += [
                Rows(large.compute(functools.partial(np.add, np.int64(sum(map(len, tables)))), rows.order), rows.ends)
            ] * times
            sizes += [total(pieces.length)] * times
            tables.append(pieces)
    if not opening:
        return None
    room = large.concatenate([sequences.room(table, manifest) for table in tables])
    lengths = large.concatenate([table.length for table in tables])
    run = plan_run(train.rows, room, lengths, manifest.rows.width, request, opening, repack)

    is_used = large.zeros(len(lengths), bool)
    large.put(is_used, run.rows.order, True)
    numbers = large.cumsum(is_used, before=True)
    for (order,) in large.each(run.rows.order):
        order[:] = numbers[order]
    used = np.split(is_used, np.cumsum(list(map(len, tables)))[:-1])
    tables = [table.take(large.where(np.asarray, some)) for table, some in zip(tables, used, strict=True)]
    held = [large.bincount(table.packed_piece, len(train.pieces), table.length) for table in tables]
    lacking = large.compute(lambda length, *each: length - np.max(each, axis=0), train.pieces.length, *held)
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
    is_due = large.zeros(len(train.pieces), bool)
    large.put(is_due, due.parent, True)
    held = train.rows.sums(is_due)
    if not len(due.parts) and not large.total(lambda some, whole: (some > 0) & (some < whole), held, train.rows.counts):
        return pieces, Rows(large.arange(len(pieces)), large.cumsum(large.compute(lambda some: some[some > 0], held)))
    try:
        pieces, packing, _ = pack.packed(pieces, manifest, seed, "train")
    except VarprepError:
        return None
    return pieces, packing.rows
