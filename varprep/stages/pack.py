"""`pack`: put several examples in each row."""

import dataclasses

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import ends_of, starts_of
from varprep.errors import UsageError, VarprepError
from varprep.model import sequences
from varprep.model.contents import Contents, Split
from varprep.model.ledger import NO_TRAINED_TOKEN, Ledger, dropping
from varprep.model.manifest import TRAIN, Manifest, RowShape
from varprep.model.pieces import Pieces
from varprep.options.stages import PackOptions
from varprep.plan.overflow import concatenate
from varprep.plan.packing import ORDERED_REACH, Packing, by_longest, pack_best, pack_ordered
from varprep.plan.rows import Rows
from varprep.runtime.resources import Resources
from varprep.stages.sort import LENGTH
from varprep.targets import TARGETS
from varprep.transforms import cutting, rows

_COSTLY = 0.1


def _shape(manifest: Manifest, options: PackOptions) -> RowShape:
    if manifest.examples.has_label:
        raise UsageError("unpaired preferences can't be packed, since their loss compares rows. Use `varprep pad`.")
    needs_concat, has_curriculum = (
        TARGETS[options.target].trains_on_padding,
        manifest.sort and manifest.sort.by != LENGTH,
    )
    strategy = options.strategy or ("concat" if needs_concat else "ordered" if has_curriculum else "best")
    shape = rows.shape(manifest, options, strategy, options.max_per_row, options.align)
    if needs_concat and strategy != "concat":
        raise UsageError(
            f"{options.target} would train on the padding of --strategy {strategy}. Use --strategy concat."
        )
    if strategy == "concat" and (manifest.kind == "supervised" or manifest.is_preference):
        raise UsageError("--strategy concat would separate answers from their prompts. Use --strategy best or ordered.")
    if strategy == "concat" and (options.max_per_row or options.align > 1):
        flag = "--max-per-row" if options.max_per_row else "--align"
        raise UsageError(f"--strategy concat fills every row, whatever it takes. Drop {flag}, or use best.")
    if shape.width < (least := manifest.examples.sides * shape.align):
        raise UsageError(f"--seq-len {shape.seq_len} has no room for both sides of a pair. Use at least {least}.")
    return shape


def check(manifest: Manifest, options: PackOptions) -> None:
    _shape(manifest, options)


def apply(contents: Contents, options: PackOptions, resources: Resources) -> Contents:
    shape, sort = _shape(contents.manifest, options), contents.manifest.sort
    fitted, changes = rows.fit(contents, options, shape)
    splits, bounds = {}, {}
    for name, split in fitted.splits.items():
        splits[name], change, bounds[name] = arranged(split, fitted.manifest, options.seed, name)
        changes[name] += change
    if fitted.manifest.is_weighted:
        mixture = fitted.manifest.mixture
        assert mixture is not None
        seed = int(digests.of_values(mixture.seed, options.seed)[:15], 16) if options.seed else mixture.seed
        fitted = fitted.declaring(mixture=dataclasses.replace(mixture, seed=seed))

    excess = len(splits[TRAIN]) - bounds[TRAIN]
    quality = f"; no packing has fewer than {bounds[TRAIN]:,} rows" if excess else "; no packing has fewer rows"
    shape = dataclasses.replace(shape, lower_bound=None if fitted.manifest.is_weighted else bounds[TRAIN])
    done = rows.finish(contents, fitted.replace(splits=splits), shape, changes, quality)
    if shape.strategy == "ordered":
        if excess > max(1, _COSTLY * bounds[TRAIN]):
            done = done.warning(
                f"keeping the order takes up to {words.percent(excess, bounds[TRAIN])} more rows. "
                "If it doesn't matter, pass --strategy best."
            )
        return done.noting(f"kept the order: no example moved more than {words.counted(ORDERED_REACH, 'place')}")
    if shape.strategy == "best" and sort and sort.by == LENGTH:
        return done.noting("kept the sort: rows are in the order of their longest piece")
    if shape.strategy == "best" and sort:
        undone = f"--strategy best undoes the sort by {sort.by}. Pass --strategy ordered to keep it."
        return done.declaring(sort=None).warning(undone)
    return done


def arranged(split: Split, manifest: Manifest, seed: int, name: str) -> tuple[Split, Ledger, int]:
    """Pieces that fit, in the manifest's rows if it has any, what that changed, and a lower bound on the rows.

    The train pieces of a mixture stand alone until they are drawn.
    """
    shape = manifest.rows
    if shape is None:
        return split, Ledger(), 0
    if not shape.packed or (name == TRAIN and manifest.is_weighted):
        return rows.in_rows(split, Rows.singles(len(split.pieces)), shape.width), Ledger(), len(split.pieces)
    groups = _by_source(split.pieces) if name != TRAIN and shape.source_ids else [split.pieces]
    pieces, packings, losses = zip(*(packed(group, manifest, seed, name) for group in groups), strict=True)
    change = Ledger.sum(list(losses))
    split = Split(Pieces.join(pieces), split.tokens, split.ledger + change)
    plan = _end_to_end([packing.rows for packing in packings])
    return rows.in_rows(split, plan, shape.width), change, sum(int(packing.bound) for packing in packings)


def _by_source(pieces: Pieces) -> list[Pieces]:
    order, counts = large.argsort(pieces.source), large.bincount(pieces.source, int(pieces.source.max()) + 1)
    return [pieces.take(chosen) for chosen in np.split(order, ends_of(counts[counts > 0])[:-1])]


def _end_to_end(plans: list[Rows]) -> Rows:
    """The rows of several tables of pieces, as rows of the joined table."""
    if len(plans) == 1:
        return plans[0]
    shifted = list(zip(plans, starts_of(np.array([len(plan.order) for plan in plans])), strict=True))
    order = large.concatenate(some + first for plan, first in shifted for (some,) in large.each(plan.order))
    return Rows(order, large.concatenate(some + first for plan, first in shifted for (some,) in large.each(plan.ends)))


def packed(pieces: Pieces, manifest: Manifest, seed: int, name: str) -> tuple[Pieces, Packing, Ledger]:
    """The pieces in rows. Only `concat` changes the pieces, and the ledger says how."""
    shape, sort = manifest.rows, manifest.sort
    assert shape is not None
    if shape.strategy == "concat":
        return _concatenated(pieces, shape, name)
    lengths = sequences.room(pieces, manifest)
    if shape.strategy == "ordered":
        return pieces, pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row), Ledger()
    packing = pack_best(lengths, shape.width, max_per_row=shape.max_per_row, seed=seed)
    if sort and sort.by == LENGTH:
        packing = Packing(by_longest(packing.rows, pieces.room, descending=sort.descending), packing.bound)
    return pieces, packing, Ledger()


def _concatenated(pieces: Pieces, shape: RowShape, name: str) -> tuple[Pieces, Packing, Ledger]:
    full_only = TARGETS[shape.target].trains_on_padding
    parts, ends = concatenate(pieces.length, shape.width, may_end_early=not full_only)
    pieces, change = cutting.divide(pieces, parts)
    plan = Rows(large.arange(len(pieces)), ends)
    column, least = (pieces.length, shape.width) if full_only else (pieces.trained, 1)
    usable = large.compute(lambda held: held >= least, plan.sums(column))
    if not usable.any():
        raise VarprepError(
            f"{name} has {words.counted(pieces.count().tokens, 'token')}, too few for one row of {shape.width:,} "
            "with no padding. Lower --seq-len, or add data."
        )
    if not usable.all():
        stays = large.repeat(usable, plan.counts)
        kept, gone = pieces.take(large.where(np.asarray, stays)), large.where(np.logical_not, stays)
        change += dropping("last row not full" if full_only else NO_TRAINED_TOKEN, pieces.counts(gone))
        pieces, plan = kept, Rows(large.arange(len(kept)), large.cumsum(large.compute(np.extract, usable, plan.counts)))
    return pieces, Packing(plan, len(plan)), change
