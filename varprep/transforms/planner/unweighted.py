"""A run without weights: whole passes over the given rows, after those that finish what an earlier run began."""

import functools
import math
from collections.abc import Callable

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.distinct import counts_held
from varprep.model.ledger import Count
from varprep.model.manifest import TRAIN, RowShape
from varprep.model.pieces import Pieces
from varprep.model.prefixes import Prefixes
from varprep.plan.coverage import TrainedCounts
from varprep.plan.rows import Rows
from varprep.plan.steps import MOST_EPOCHS, Repack, RunRequest, Schedule, plan_run, spread
from varprep.plan.steps.tree_repacking import repack_trees
from varprep.runtime.resources import Resources
from varprep.transforms.packing import pack_pieces
from varprep.transforms.planner.drawer import Drawer
from varprep.transforms.planner.pool import SIZE_COLUMNS, PiecePool
from varprep.transforms.planner.queues import DuePieces, partial_passes


def plan_epochs(
    pool: PiecePool, request: RunRequest, repack: Repack, resources: Resources
) -> tuple[Schedule, Pieces, dict[int, Count], bool]:
    """The run, the pieces that its rows refer to, how much of each source it holds, and whether its epochs are equal.

    With a history, the pool's pieces stand in the order of their rows.
    """
    given = pool.contents.as_rows()
    manifest, train = given.manifest, given.train
    tables, opening = _opening_epochs(pool, request)
    pieces = Pieces.join(tables)
    closing = None
    if np.count_nonzero(pool.sizes.pieces) > 1:
        closing = _last_epoch_chooser(pool, manifest.rows, pieces, request.seed, resources)
    room = row_costs.required_width(pieces, manifest)
    attention = row_costs.costs_with_images(pieces, room) if manifest.images else None
    if manifest.has_trees:
        prefixes = Prefixes(pieces, train.tokens, manifest)
        repack, attention = functools.partial(repack_trees, prefixes.tree), prefixes.attention_costs
    run = plan_run(train.rows, room, pieces.length, manifest.rows.width, request, opening, repack, closing, attention)
    is_used = large.zeros(len(pieces), bool)
    large.put(is_used, run.rows.order, True)
    if not opening:
        return run, pieces, pieces.counts(is_used), True

    numbers = large.cumsum(is_used, before=True)
    for (order,) in large.each(run.rows.order):
        order[:] = numbers[order]
    used = pieces.filter(is_used)
    return run, used, pieces.counts(is_used) if len(tables) == 1 else counts_held(train.pieces, used), False


def _opening_epochs(pool: PiecePool, request: RunRequest) -> tuple[list[Pieces], list[Rows]]:
    """The given pieces and those that the opening epochs cut anew, and those epochs' rows over all these tables."""
    train, counts = pool.contents.train, pool.counts
    tables, opening, sizes = [train.pieces], list[Rows](), list[int]()
    for due, times in partial_passes(_above_least(counts, train.pieces.source)) if counts else ():
        if _is_enough(request, list(map(len, opening)), sizes):
            break
        if not (found := _in_rows(due, pool, request.seed)):
            continue
        (pieces, rows), times = found, min(times, MOST_EPOCHS + 1)
        if pieces is None:
            order, tokens = large.take(due.parent, rows.order), large.total(train.pieces.length.__getitem__, due.parent)
        else:
            order = large.compute(functools.partial(np.add, np.int64(sum(map(len, tables)))), rows.order)
            tokens = total(pieces.length)
            tables.append(pieces)
        opening += [Rows(order, rows.ends)] * times
        sizes += [tokens] * times
    return tables, opening


def _above_least(counts: TrainedCounts, sources: Ints) -> TrainedCounts:
    """Each count less the lowest of its source, so that an epoch holds the next pass of every source."""
    if large.is_uniform(sources):
        return counts
    uneven = counts.uneven
    least = np.full(int(sources.max()) + 1, np.iinfo(np.int32).max, np.int32)
    for source, most in large.each(sources, counts.most):
        np.minimum.at(least, source, most)
    for key, start, stop, times in large.each(uneven.key, uneven.start, uneven.stop, counts.uneven_counts):
        np.minimum.at(least, sources[key[stop - start > 1]], times[stop - start > 1])
    most = large.compute(lambda times, source: times - least[source], counts.most, sources)
    within = large.compute(
        lambda times, key: np.maximum(times - least[sources[key]], 0), counts.uneven_counts, uneven.key
    )
    return TrainedCounts(most, uneven, within)


def _is_enough(request: RunRequest, rows: list[int], tokens: list[int]) -> bool:
    """Whether opening epochs of these sizes hold the whole run, with its last step."""
    if request.steps is not None:
        return sum(rows) >= request.steps * request.step_rows
    needed = math.ceil(request.epochs or np.searchsorted(np.cumsum(tokens), request.tokens or 0) + 1)
    return len(rows) >= needed and sum(rows[needed:]) >= request.step_rows - 1


def _in_rows(due: DuePieces, pool: PiecePool, seed: int) -> tuple[Pieces | None, Rows] | None:
    """A pass in rows of the same kind as the given ones, or None if it is too short for one.

    Its pieces are given only if some are cut anew. Otherwise they are those of `due.parent`.
    """
    given = pool.contents.as_rows()
    train, manifest = given.train, given.manifest
    cut = due.pieces(train.pieces, pool.recount) if len(due.parts) else None
    if not manifest.rows.packed:
        return cut, Rows.singles(len(due.parent))
    is_due = large.zeros(len(train.pieces), bool)
    large.put(is_due, due.parent, True)
    held = train.rows.sums(is_due)
    if cut is None and not large.total(lambda some, whole: (some > 0) & (some < whole), held, train.rows.counts):
        return None, Rows(large.arange(len(due.parent)), large.cumsum(large.compute(lambda some: some[some > 0], held)))
    if cut is None and manifest.rows.strategy != "concat":
        needed = train.pieces if manifest.has_trees else train.pieces.only(*SIZE_COLUMNS)
        return None, pack_pieces(due.pieces(needed), train.tokens, manifest, seed, TRAIN)[1].rows
    try:
        pieces, packing, _ = pack_pieces(
            due.pieces(train.pieces) if cut is None else cut, train.tokens, manifest, seed, TRAIN
        )
    except VarprepError:
        return None
    return pieces, packing.rows


def _last_epoch_chooser(
    pool: PiecePool, shape: RowShape, pieces: Pieces, seed: int, resources: Resources
) -> Callable[[Rows, int], Rows | None] | None:
    """How a last epoch that is not whole is chosen, so that each source has the share that it has in a whole one."""
    if shape.strategy == "concat":
        return None

    def part_of(epoch: Rows, rows: int) -> Rows | None:
        own = PiecePool.by_source(
            pool.contents.with_manifest(history=(), mixture=None), pieces.take(epoch.order), resources
        )
        own.overlapping = []  # an epoch holds each piece once, so none may be taken again in place of another
        longest = own.sizes.size.sum() * min(1.1 * rows / len(epoch), 1)
        drawn = Drawer(own, own.quotas, longest, seed).of_rows(rows, shape)
        if drawn.rows is None or drawn.pieces.copy.any() or len(drawn.pieces) == len(own.pieces):
            return None  # the rows have room for nearly all of the epoch, so any choice has the shares
        filled = spread(drawn.rows, drawn.pieces.length, rows)
        return Rows(large.take(epoch.order, large.take(drawn.pieces.packed_piece, filled.order)), filled.ends)

    return part_of
