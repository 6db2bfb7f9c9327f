"""Several pieces a row."""

import dataclasses

import numpy as np

from varprep.base import words
from varprep.data.contents import Contents, Split
from varprep.data.ledger import NO_TRAINED_TOKEN, Ledger
from varprep.data.manifest import TRAIN, Manifest, RowShape
from varprep.errors import UsageError, VarprepError
from varprep.formats.targets import TARGETS
from varprep.options.stages import PackOptions
from varprep.plan.overflow import concatenate
from varprep.plan.packing import ORDERED_REACH, by_longest, pack_best, pack_ordered
from varprep.plan.rows import Rows
from varprep.runtime.resources import Resources
from varprep.stages import cutting, rows
from varprep.stages.sort import LENGTH

_COSTLY = 0.1


def _shape(manifest: Manifest, options: PackOptions) -> RowShape:
    if manifest.is_preference:
        raise UsageError(
            "preference data can't be packed, since each answer needs a row of its own. Use `varprep pad`."
        )
    needs_concat, has_curriculum = (
        TARGETS[options.target].trains_on_padding,
        manifest.sort and manifest.sort.by != LENGTH,
    )
    strategy = options.strategy or ("concat" if needs_concat else "ordered" if has_curriculum else "best")
    shape = rows.shape(manifest, options, strategy, options.max_per_row)
    if needs_concat and strategy != "concat":
        raise UsageError(
            f"{options.target} would train on the padding of --strategy {strategy}. Use --strategy concat."
        )
    if strategy == "concat" and manifest.kind == "supervised":
        raise UsageError("--strategy concat would part answers from their prompts. Use --strategy best or ordered.")
    if strategy == "concat" and options.max_per_row:
        raise UsageError("--strategy concat fills every row, whatever it takes. Drop --max-per-row, or use best.")
    return shape


def check(manifest: Manifest, options: PackOptions) -> None:
    _shape(manifest, options)


def apply(contents: Contents, options: PackOptions, resources: Resources) -> Contents:
    shape, sort = _shape(contents.manifest, options), contents.manifest.sort
    fitted, changes = rows.fit(contents, options, shape)
    splits, bounds = {}, {}
    for name, split in fitted.splits.items():
        if shape.strategy == "concat":
            split, plan, change = _concatenated(split, shape, name)
            changes[name] += change
            bounds[name] = len(plan)
        else:
            lengths = split.pieces.length
            if shape.strategy == "ordered":
                packing = pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row)
            else:
                packing = pack_best(lengths, shape.width, max_per_row=shape.max_per_row, seed=options.seed)
            plan, bounds[name] = packing.rows, int(packing.bound)
            if shape.strategy == "best" and sort and sort.by == LENGTH:
                plan = by_longest(plan, lengths, descending=sort.descending)
        splits[name] = rows.in_rows(split, plan, shape.width)

    excess = len(splits[TRAIN]) - bounds[TRAIN]
    quality = f"; {excess:,} above a lower bound of {bounds[TRAIN]:,}" if excess else "; no packing has fewer"
    shape = dataclasses.replace(shape, lower_bound=bounds[TRAIN])
    packed = rows.finish(contents, fitted.replace(splits=splits), shape, changes, quality)
    if shape.strategy == "ordered":
        if excess > max(1, _COSTLY * bounds[TRAIN]):
            packed = packed.warning(
                f"keeping the order takes up to {words.percent(excess, bounds[TRAIN])} more rows. "
                "If it doesn't matter, pass --strategy best."
            )
        return packed.noting(f"kept the order: no example moved more than {words.counted(ORDERED_REACH, 'place')}")
    if shape.strategy == "best" and sort and sort.by == LENGTH:
        return packed.noting("kept the sort: rows are in the order of their longest piece")
    if shape.strategy == "best" and sort:
        undone = f"--strategy best undoes the sort by {sort.by}. Pass --strategy ordered to keep it."
        return packed.declaring(sort=None).warning(undone)
    return packed


def _concatenated(split: Split, shape: RowShape, name: str) -> tuple[Split, Rows, Ledger]:
    full_only = TARGETS[shape.target].trains_on_padding
    parts, ends = concatenate(split.pieces.length, shape.width, may_end_early=not full_only)
    pieces, change = cutting.divide(split.pieces, parts)
    plan = Rows(np.arange(len(pieces)), ends)
    usable = plan.sums(pieces.length) == shape.width if full_only else plan.sums(pieces.trained) > 0
    if not usable.any():
        raise VarprepError(
            f"{name} has {words.counted(pieces.count().tokens, 'token')}, too few for one row of {shape.width:,} "
            "with no padding. Lower --seq-len, or add data."
        )
    if not usable.all():
        kept = np.repeat(usable, plan.counts)
        change += cutting.dropping("last row not full" if full_only else NO_TRAINED_TOKEN, pieces.count(~kept))
        pieces = pieces.take(np.flatnonzero(kept))
        plan = Rows(np.arange(len(pieces)), np.cumsum(plan.counts[usable]))
    return split.replace(pieces=pieces, ledger=split.ledger + change), plan, change
