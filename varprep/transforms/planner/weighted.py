"""A run or a blend that is drawn by weight."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import Bools, total
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.mixture import length_for, quotas_of
from varprep.plan.mixing import Amounts, Quotas
from varprep.plan.steps import Repack, Request, Run, run_of_rows, spread, spread_to_steps
from varprep.transforms.planner.continuing import seed_after
from varprep.transforms.planner.drawing import Drawer, Drawn, in_rows
from varprep.transforms.planner.pool import Pool

_MARGIN = 1.05


def draw_epochs(pool: Pool, epochs: float, seed: int, *, shuffle: bool = True) -> tuple[Drawer, Drawn]:
    """So many epochs, and the queues that they came from."""
    mixture, quotas = pool.manifest.mixture, quotas_of(pool.manifest, pool.sizes)
    amounts = min(epochs, 1) * pool.epoch_amounts(first=True)
    if epochs > 1:
        amounts += (epochs - 1) * pool.epoch_amounts(first=False)
    flexible = np.where(quotas.rates > 0, amounts, 0)
    length = float(flexible.sum())
    _check_estimate(pool, amounts)
    drawer = Drawer(
        pool, Quotas(amounts - flexible, flexible / length), 1.01 * length, _seed(pool, seed), shuffle=shuffle
    )
    if mixture and mixture.tokens and pool.sizes.tokens_in(amounts) >= epochs * mixture.tokens * (1 - 1e-9):
        return drawer, drawer.tokens(math.ceil(epochs * mixture.tokens))
    return drawer, drawer.amounts(length)


def plan_weighted(pool: Pool, request: Request, repack: Repack) -> tuple[Run, Drawn, float]:
    """The run, what its rows refer to, and its length in epochs."""
    shape, size = pool.manifest.rows, request.step_rows
    assert shape is not None
    notes, warnings = list[str](), list[str]()
    if request.epochs is not None:
        drawer, drawn = draw_epochs(pool, request.epochs, request.seed, shuffle=request.shuffle)
        drawn = in_rows(drawn, pool)
        epoch_tokens = total(drawn.pieces.length) / request.epochs
        drawn = _in_whole_steps(drawer, drawn, pool, request, notes, warnings)
    else:
        drawn = _of_length(pool, request)
        epoch_tokens = pool.sizes.tokens_in(pool.epoch_amounts(first=False))
    assert drawn.rows is not None
    rows, room = drawn.rows, row_costs.required_width(drawn.pieces, pool.manifest)
    epochs, passes = total(drawn.pieces.length) / epoch_tokens, float(pool.sizes.passes(drawn.amounts).max())
    assert len(rows) % size == 0
    run = run_of_rows(rows, room, shape.width, request, repack, epochs, passes, in_turn=shape.strategy != "concat")
    return dataclasses.replace(run, notes=notes + run.notes, warnings=warnings + run.warnings), drawn, epochs


def _of_length(pool: Pool, request: Request) -> Drawn:
    """The draw of a run of so many steps or tokens."""
    shape, quotas = pool.manifest.rows, quotas_of(pool.manifest, pool.sizes)
    assert shape is not None
    row_tokens: float = shape.width
    if not shape.packed:
        row_tokens = pool.sizes.tokens_in(quotas.rates) / float(pool.sizes.passes(quotas.rates) @ pool.sizes.pieces)
    rows = (request.steps or 0) * request.step_rows
    tokens = (request.tokens or 0) + (rows or request.step_rows) * row_tokens
    if request.tokens:
        length_for(request.tokens, quotas, pool.sizes)
    longest = _MARGIN * length_for(tokens, quotas, pool.sizes)
    if not shape.max_per_row:  # or rows may be far from full
        _check_estimate(pool, quotas.at(longest / _MARGIN))
    drawer = Drawer(pool, quotas, longest, _seed(pool, request.seed), shuffle=request.shuffle)
    if not request.tokens:
        return _in_so_many_rows(drawer, pool, rows)
    least = drawer.tokens(request.tokens)
    if shape.strategy == "concat":
        rows = math.ceil(request.tokens / shape.width)
    else:
        assert least.rows is not None
        rows = len(least.rows)
    rows = math.ceil(rows / request.step_rows) * request.step_rows
    drawn = _in_so_many_rows(drawer, pool, rows)
    return drawn if total(drawn.pieces.length) >= request.tokens else _spread_over(least, rows)


def _in_whole_steps(
    drawer: Drawer, drawn: Drawn, pool: Pool, request: Request, notes: list[str], warnings: list[str]
) -> Drawn:
    """The same pieces spread over a few more rows, or else as much more or less as fills the last step."""
    assert drawn.rows is not None
    whole_steps = math.ceil(len(drawn.rows) / request.step_rows) * request.step_rows
    if request.repack and request.remainder is None and len(drawn.pieces) >= whole_steps:
        rows = spread_to_steps(drawn.rows, drawn.pieces.length, request, notes, warnings, "the run")[0]
        return dataclasses.replace(drawn, rows=rows)
    held, over = len(drawn.rows), len(drawn.rows) % request.step_rows
    if not over:
        return drawn
    if request.remainder == "drop" and held > over:
        notes.append(f"dropped the last {words.counted(over, 'row')}, short of a step of {request.step_rows:,}")
        return _in_so_many_rows(drawer, pool, held - over)
    notes.append(f"drew {words.counted(request.step_rows - over, 'more row')} to complete the last step")
    return _in_so_many_rows(drawer, pool, held - over + request.step_rows)


def _in_so_many_rows(drawer: Drawer, pool: Pool, rows: int) -> Drawn:
    return _spread_over(in_rows(drawer.rows(rows), pool, rows), rows)


def _spread_over(drawn: Drawn, rows: int) -> Drawn:
    assert drawn.rows is not None
    return dataclasses.replace(drawn, rows=spread(drawn.rows, drawn.pieces.length, rows))


def _seed(pool: Pool, seed: int) -> int:
    mixture = pool.manifest.mixture
    return seed_after(int(digests.of_values(seed, mixture.seed if mixture else 0)[:15], 16), pool.manifest)


def _check_estimate(pool: Pool, amounts: Amounts) -> None:
    """Refuse what is plainly over `--max-passes`, before any of it is drawn."""
    passes = pool.passes_before + pool.sizes.passes(amounts)
    limit = pool.manifest.mixture and pool.manifest.mixture.max_passes
    if limit and passes[amounts > 0].max(initial=0) > 2 * limit:
        check_passes(pool, passes.tolist(), amounts, amounts > 0)


def check_passes(pool: Pool, passes: Sequence[float], amounts: Amounts | None, is_taken: Bools) -> None:
    """Refuse more passes over a source, its history included, than `--max-passes` allows."""
    limit = pool.manifest.mixture and pool.manifest.mixture.max_passes
    most = int(np.where(is_taken, passes, 0).argmax())
    if not limit or passes[most] <= limit * (1 + 1e-9):
        return
    remedy = "Lower its weight, shorten the run, or raise that limit."
    if most in pool.overlapping:
        remedy = "Another source holds its examples too: remove them from one with `filter` or `dedup`."
    elif amounts is not None:
        rates, takes = pool.sizes.passes(amounts), amounts > 0
        # Pieces are taken whole, so a source may get one more than its share.
        largest = np.array([pool.piece_sizes[pool.pieces_of(n)].max(initial=0) for n in range(len(amounts))])
        spare = (limit - pool.passes_before) * pool.sizes.size - np.minimum(largest, 0.05 * pool.sizes.size)
        fits = float((pool.sizes.passes(spare)[takes] / rates[takes]).min())
        if (tokens := int(pool.sizes.tokens_in(amounts * fits))) > 0:
            remedy = f"Shorten it to --tokens {tokens}, or lower its weight."
    earlier = ", with what --after trained" if pool.manifest.history else ""
    raise VarprepError(
        f"{pool.manifest.sources[most].name} would be trained {passes[most]:,.3f} times{earlier}, and --max-passes is "
        f"{words.decimal(limit)}. {remedy}"
    )
