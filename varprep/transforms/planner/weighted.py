"""A run or a blend that is drawn by weight."""

import dataclasses
import functools
import math

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import total
from varprep.base.seeds import generator
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.manifest import RowShape, RowsManifest
from varprep.model.mixture import length_for
from varprep.model.prefixes import Prefixes
from varprep.plan.mixing import Amounts, Quotas
from varprep.plan.steps import Repack, RunRequest, Schedule, run_of_rows, spread, spread_to_steps
from varprep.plan.steps.tree_repacking import repack_trees
from varprep.plan.stretches import shuffled_within_passes
from varprep.transforms.planner.continuing import seed_after
from varprep.transforms.planner.drawer import Drawer, in_rows
from varprep.transforms.planner.pool import PiecePool
from varprep.transforms.planner.row_layout import Drawn

_MARGIN = 1.05
_STEPS_PER_BUCKET = 4


def draw_epochs(pool: PiecePool, request: RunRequest | None) -> tuple[Drawer, Drawn]:
    """The epochs of a run, or without a `request` the one of a blend, and the queues that they came from."""
    mixture, quotas = pool.manifest.mixture, pool.quotas
    epochs = request.epochs if request and request.epochs else 1
    amounts = min(epochs, 1) * pool.epoch_amounts(first=True)
    if epochs > 1:
        amounts += (epochs - 1) * pool.epoch_amounts(first=False)
    flexible = np.where(quotas.rates > 0, amounts, 0)
    length = float(flexible.sum())
    _check_estimate(pool, amounts, request)
    drawer = _drawer(pool, Quotas(amounts - flexible, flexible / length), 1.01 * length, request)
    if mixture and mixture.tokens and pool.sizes.tokens_in(amounts) >= epochs * mixture.tokens * (1 - 1e-9):
        return drawer, drawer.of_tokens(math.ceil(epochs * mixture.tokens))
    return drawer, drawer.of_length(length)


def plan_weighted(
    pool: PiecePool, manifest: RowsManifest, request: RunRequest, repack: Repack
) -> tuple[Schedule, Drawn, float]:
    """The run, what its rows refer to, and its length in epochs."""
    shape, size = manifest.rows, request.step_rows
    notes, warnings = list[str](), list[str]()
    if request.epochs is not None:
        drawer, drawn = draw_epochs(pool, request)
        drawn = in_rows(drawn, pool)
        epoch_tokens = total(drawn.pieces.length) / request.epochs
        drawn = _in_whole_steps(drawer, drawn, pool, shape, request, notes, warnings)
        del drawer  # its queues are as long as the run
    else:
        drawn = _of_length(pool, shape, request)
        epoch_tokens = pool.sizes.tokens_in(pool.epoch_amounts(first=False))
    rows, room = drawn.filled_rows, row_costs.required_width(drawn.pieces, pool.manifest)
    epochs = total(drawn.pieces.length) / epoch_tokens
    assert len(rows) % size == 0
    if request.shuffle and shape.strategy == "concat":
        rows = shuffled_within_passes(rows, drawn.pieces.source, drawn.pieces.copy, generator(request.seed, "rows"))
    attention = row_costs.costs_with_images(drawn.pieces, room) if pool.manifest.images else None
    if pool.prefixes is not None:
        repack = functools.partial(repack_trees, pool.prefixes.tree.take(pool.indexes_of(drawn.pieces), room))
        attention = Prefixes(drawn.pieces, pool.contents.train.tokens, manifest).attention_costs
    run = run_of_rows(rows, drawn.stretch_ends, room, shape.width, request, repack, epochs, attention)
    return dataclasses.replace(run, notes=notes + run.notes, warnings=warnings + run.warnings), drawn, epochs


def _drawer(pool: PiecePool, quotas: Quotas, longest: float, request: RunRequest | None) -> Drawer:
    """For a run, or without a `request` for a blend."""
    mixture = pool.manifest.mixture
    seed = int(digests.of_values(request.seed if request else 0, mixture.seed if mixture else 0)[:15], 16)
    seed = seed_after(seed, pool.manifest)
    if request is None:
        return Drawer(pool, quotas, longest, seed, shuffle=pool.manifest.is_weighted)
    # Buckets need several steps of each width to save any padding.
    window = request.step_rows * max(_STEPS_PER_BUCKET * len(request.buckets), 1)
    return Drawer(pool, quotas, longest, seed, shuffle=request.shuffle, window=window)


def _of_length(pool: PiecePool, shape: RowShape, request: RunRequest) -> Drawn:
    """The draw of a run of so many steps or tokens."""
    quotas = pool.quotas
    row_tokens: float = shape.width
    if not shape.packed:
        row_tokens = pool.sizes.tokens_in(quotas.rates) / float(pool.sizes.passes(quotas.rates) @ pool.sizes.pieces)
    rows = (request.steps or 0) * request.step_rows
    tokens = (request.tokens or 0) + (rows or request.step_rows) * row_tokens
    if request.tokens:
        length_for(request.tokens, quotas, pool.sizes)
    longest = _MARGIN * length_for(tokens, quotas, pool.sizes)
    if not shape.max_per_row:  # or rows may be far from full
        _check_estimate(pool, quotas.at(longest / _MARGIN), request)
    drawer = _drawer(pool, quotas, longest, request)
    if not request.tokens:
        return _in_so_many_rows(drawer, pool, shape, rows)
    least = drawer.of_tokens(request.tokens)
    rows = math.ceil(request.tokens / shape.width) if shape.strategy == "concat" else len(least.filled_rows)
    rows = math.ceil(rows / request.step_rows) * request.step_rows
    drawn = _in_so_many_rows(drawer, pool, shape, rows)
    return drawn if total(drawn.pieces.length) >= request.tokens else _spread_over(least, rows)


def _in_whole_steps(
    drawer: Drawer,
    drawn: Drawn,
    pool: PiecePool,
    shape: RowShape,
    request: RunRequest,
    notes: list[str],
    warnings: list[str],
) -> Drawn:
    """The same pieces spread over a few more rows, or else as much more or less as fills the last step."""
    whole_steps = math.ceil(len(drawn.filled_rows) / request.step_rows) * request.step_rows
    if request.repack and request.remainder is None and len(drawn.pieces) >= whole_steps:
        rows = spread_to_steps(drawn.filled_rows, drawn.pieces.length, request, notes, warnings, "the run")[0]
        return dataclasses.replace(drawn, rows=rows)
    held, over = len(drawn.filled_rows), len(drawn.filled_rows) % request.step_rows
    if not over:
        return drawn
    if request.remainder == "drop" and held > over:
        notes.append(f"dropped the last {words.counted(over, 'row')}, short of a step of {request.step_rows:,}")
        return _in_so_many_rows(drawer, pool, shape, held - over)
    notes.append(f"drew {words.counted(request.step_rows - over, 'more row')} to complete the last step")
    return _in_so_many_rows(drawer, pool, shape, held - over + request.step_rows)


def _in_so_many_rows(drawer: Drawer, pool: PiecePool, shape: RowShape, rows: int) -> Drawn:
    return _spread_over(in_rows(drawer.of_rows(rows, shape), pool), rows)


def _spread_over(drawn: Drawn, rows: int) -> Drawn:
    return dataclasses.replace(drawn, rows=spread(drawn.filled_rows, drawn.pieces.length, rows))


def _check_estimate(pool: PiecePool, amounts: Amounts, request: RunRequest | None) -> None:
    """Refuse what is plainly over `--max-passes`, before any of it is drawn."""
    passes = np.where(amounts > 0, pool.passes_before + pool.sizes.passes(amounts), 0)
    limit = pool.manifest.mixture and pool.manifest.mixture.max_passes
    if limit and passes.max() > 2 * limit:
        check_passes(pool, passes, request)


def check_passes(pool: PiecePool, passes: Amounts, request: RunRequest | None) -> None:
    """Refuse more passes over a source, its history included, than `--max-passes` allows."""
    limit, most = pool.manifest.mixture and pool.manifest.mixture.max_passes, int(passes.argmax())
    if not limit or passes[most] <= limit * (1 + 1e-9):
        return
    if most in pool.overlapping:
        remedy = "Another source holds its examples too: remove them from one with `filter` or `dedup`."
    elif not pool.manifest.is_weighted:
        remedy = "Shorten the run, or raise that limit."
    elif pool.quotas.fixed[most]:
        remedy = "Lower its passes or the epochs, or raise that limit."
    elif shorter := _longest_within(pool, limit, request):
        remedy = f"{shorter}, or lower its weight."
    else:
        remedy = "Lower its weight, or raise that limit."
    earlier = ", with what --after trained" if pool.manifest.history else ""
    raise VarprepError(
        f"{pool.manifest.sources[most].name} would be trained {passes[most]:,.3f} times{earlier}, and --max-passes is "
        f"{words.decimal(limit)}. {remedy}"
    )


def _longest_within(pool: PiecePool, limit: float, request: RunRequest | None) -> str | None:
    """Advice on the longest run or blend that passes over no source more than `limit` times, if there is one."""
    quotas, sizes = pool.quotas, pool.sizes
    # Pieces are taken whole, so a source may get one more than its share.
    largest = np.array([pool.piece_sizes[pool.pieces_of(n)].max(initial=0) for n in range(len(sizes.size))])
    allowed = (limit - pool.passes_before) * sizes.size - np.minimum(largest, 0.05 * sizes.size)
    length = float((allowed[quotas.rates > 0] / quotas.rates[quotas.rates > 0]).min())
    if length < 1:
        return None
    shape = pool.manifest.rows
    if request is None or shape is None:
        return f"Shorten the blend with mix --tokens {int(sizes.tokens_in(quotas.at(length)))}"
    try:
        rows = in_rows(_drawer(pool, quotas, 1.01 * length, request).of_length(length), pool).filled_rows
    except VarprepError:  # not even one example is within the limit
        return None
    steps = (len(rows) - shape.packed) // request.step_rows  # a last packed row may have room for more
    return f"Shorten the run with repeat-epochs --steps {steps}" if steps else None
