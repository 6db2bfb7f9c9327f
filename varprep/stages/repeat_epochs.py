"""`repeat-epochs`: lay out every row of the whole run, in training order."""

import dataclasses
import functools

import numpy as np

from varprep.base import large, words
from varprep.data import sequences
from varprep.data.contents import Contents, Split
from varprep.data.history import counts_of, spans_of, trained_before, trained_tokens, with_files
from varprep.data.ledger import Count, Ledger
from varprep.data.manifest import TRAIN, Manifest, RowShape, RunShape
from varprep.errors import UsageError, VarprepError
from varprep.formats.describe import source_tokens, split_facts
from varprep.formats.targets import rendering_of
from varprep.options.stages import RepeatEpochsOptions
from varprep.plan.rows import Rows
from varprep.plan.steps import Request, plan_run
from varprep.runtime.resources import Resources
from varprep.stages import continuing, history, repacking, rows
from varprep.stages.summary import fullness, with_passes


def _shape(manifest: Manifest, options: RepeatEpochsOptions) -> RowShape:
    shape, widths = manifest.rows, [int(width) for width in options.buckets]
    if shape is None:
        raise UsageError(
            "`repeat-epochs` takes rows, and these are examples. Put `varprep pack` or `varprep pad` before it."
        )
    if manifest.run and not manifest.run.has_equal_epochs:
        how = "was joined from others" if manifest.run.joined else "continues another"
        raise UsageError(
            f"this run {how}, so it lacks the rows that it was planned from. "
            "Give `repeat-epochs` the output of `pack` or `pad`, and this run as --after."
        )
    if widths and shape.packed:
        raise UsageError("--buckets narrows padded rows, and these are packed. Drop it, or use `varprep pad`.")
    for width in widths:
        if width > shape.width:
            raise UsageError(f"--buckets has {width}, and the rows are {shape.width} wide. Raise --seq-len in `pad`.")
        if width % shape.sequence_parallel:
            raise UsageError(f"--buckets has {width}. Use multiples of --sequence-parallel {shape.sequence_parallel}.")
    shape = dataclasses.replace(shape, buckets=tuple(sorted({*widths, shape.width})) if widths else ())
    rendering_of(dataclasses.replace(manifest, rows=shape))
    return shape


def check(manifest: Manifest, options: RepeatEpochsOptions) -> None:
    _shape(manifest, options)


def apply(contents: Contents, options: RepeatEpochsOptions, resources: Resources) -> Contents:
    shape = _shape(contents.manifest, options)
    contents = _before_its_run(contents, shape.width) if contents.manifest.run else contents
    contents = _after(_without_own_history(contents), options, resources)
    manifest, splits = contents.manifest, {name: _remembering(split) for name, split in contents.splits.items()}
    train = splits[TRAIN]
    assert train.rows is not None
    keeping = "the examples were sorted" if manifest.sort else "`pack` kept the order" * (shape.strategy == "ordered")
    order = options.order or ("keep" if keeping else "shuffle")
    request = Request(
        epochs=options.epochs,
        steps=int(options.steps) if options.steps else None,
        tokens=int(options.tokens) if options.tokens else None,
        batch_size=options.batch_size,
        world_size=options.world_size,
        grad_accum=options.grad_accum,
        shuffle=order == "shuffle",
        repack=order == "shuffle" and shape.strategy == "best",
        remainder=options.remainder,
        max_per_row=shape.max_per_row,
        buckets=shape.buckets,
        balance_steps=options.balance_steps,
        seed=history.seed_after(options.seed, manifest) if options.after else options.seed,
    )
    counted = [steps for steps in manifest.history if options.after and not steps.in_blend]
    continued, repack = None, functools.partial(repacking.as_tasks, resources)
    if counted:
        trained = trained_before(contents, counted)
        counts = counts_of(spans_of(train.pieces), trained, None, resources.local.map)
        is_related = len(counted) < len(manifest.history) or counts.most.any()
        history.require_related(bool(is_related or large.isin(train.pieces.hash, trained.key).any()), options.after)
        continued = continuing.plan_after(contents.replace(splits=splits), counts, request, repack)
        held = np.maximum(source_tokens(train, len(manifest.sources)), 1)
        before = trained_tokens(train.pieces, counts, len(held)) / held * [s.passes for s in manifest.sources]
        contents = history.with_pool(contents, options.NAME, train.pieces, counted, before)
    if continued:
        run, pieces = continued.run, continued.pieces
    else:
        pieces = train.pieces
        run = plan_run(train.rows, sequences.room(pieces, manifest), pieces.length, shape.width, request, (), repack)

    once = train.pieces.count()
    stored = Count(len(run.rows.order), large.total(pieces.length.__getitem__, run.rows.order))
    left_out = continued.unscheduled if continued else pieces.count(run.rows.left_out(len(pieces)))
    rest = continued.first_tokens if continued else None
    splits[TRAIN] = train.replace(
        pieces=pieces,
        rows=run.rows,
        epochs=run.epochs,
        widths=np.broadcast_to(np.int32(shape.width), len(run.rows)) if run.widths is None else run.widths,
        ledger=train.ledger + Ledger(repeated=stored - once + left_out, unscheduled=left_out),
    )
    count = len(manifest.sources)
    repeats = (source_tokens(splits[TRAIN], count) / np.maximum(source_tokens(train, count), 1)).tolist()
    layout = options.batch_size, options.world_size, options.grad_accum
    planned = contents.replace(splits=splits).declaring(
        rows=shape,
        run=RunShape(
            int(run.steps), stored.tokens / once.tokens, int(run.full_epochs), *layout, order, rest is not None
        ),
        sources=tuple(
            dataclasses.replace(s, epochs=s.passes * n) for s, n in zip(manifest.sources, repeats, strict=True)
        ),
    )
    how = (
        "rows keep their order in every epoch"
        if order == "keep"
        else "examples are shuffled and repacked in each epoch"
        if request.repack
        else "rows are shuffled in each epoch"
    )
    planned = _summary(planned)
    if options.after:
        left = "all the rows" if rest is None else f"the {words.percent(rest, once.tokens)} of the tokens trained least"
        planned = planned.noting(f"{history.described(manifest)}: the first epoch takes {left}")
    planned = planned.noting(f"{how}{f', since {keeping}' if keeping and not options.order else ''}")
    if keeping and order == "shuffle":
        planned = planned.warning(f"--order shuffle undoes the order, although {keeping}. Drop it to keep the order.")
    return planned.noting(*run.notes).warning(*run.warnings)


def _without_own_history(contents: Contents) -> Contents:
    """A run that is planned again forgets what its own `--after` gave it."""
    manifest = contents.manifest
    own = {path for pool in manifest.pools if pool.stage == RepeatEpochsOptions.NAME for path in pool.after}
    pools = tuple(pool for pool in manifest.pools if pool.stage != RepeatEpochsOptions.NAME)
    earlier = tuple(steps for steps in manifest.history if steps.trained not in own)
    return with_files(contents.declaring(history=earlier, pools=pools), {})


def _after(contents: Contents, options: RepeatEpochsOptions, resources: Resources) -> Contents:
    """With its history, and its pieces in the order of its rows, so that their numbering decides nothing."""
    if not options.after:
        return contents
    train = contents.train
    assert train.rows is not None
    if not large.is_sorted(train.rows.order):
        in_order = Rows(large.arange(len(train.pieces)), train.rows.ends)
        train = train.replace(pieces=train.pieces.take(train.rows.order), rows=in_order)
    return history.remembering(contents.replace(splits={**contents.splits, TRAIN: train}), options.after, resources)


def _remembering(split: Split) -> Split:
    """Each piece notes its place in these rows, so that the run can be planned again from its first epoch."""
    assert split.rows is not None
    place = large.zeros(len(split.pieces))
    large.put(place, split.rows.order, large.arange(len(place)))
    row = large.take(large.repeat(large.arange(len(split)), split.rows.counts), place)
    return split.replace(pieces=split.pieces.replace(packed_row=row, packed_piece=place))


def _before_its_run(contents: Contents, width: int) -> Contents:
    """The rows that a run was planned from."""
    train = contents.train
    assert train.rows is not None and train.epochs is not None
    pieces = train.pieces.take(large.first_of_each(train.pieces.packed_piece))
    if len(pieces) != train.ledger.kept.examples:
        raise VarprepError(
            f"this run holds {len(pieces):,} of its {train.ledger.kept.examples:,} pieces, so it can't be planned "
            "again. Give `repeat-epochs` the output of `pack` or `pad`. With --layout indexed, a run keeps them all."
        )
    ledger = dataclasses.replace(train.ledger, repeated=Count(), unscheduled=Count())
    plan = Rows(large.arange(len(pieces)), large.run_ends(pieces.packed_row))
    restored = rows.in_rows(Split(pieces, train.tokens, ledger), plan, width)
    return (
        contents.replace(splits={**contents.splits, TRAIN: restored})
        .declaring(run=None, stages=tuple(s for s in contents.manifest.stages if s.name != RepeatEpochsOptions.NAME))
        .noting("the input is a run: planning again from its examples")
    )


def _summary(contents: Contents) -> Contents:
    manifest, run = contents.manifest, contents.manifest.run
    assert run is not None
    facts = split_facts(contents.train, manifest)
    contents = contents.noting(
        f"planned {words.counted(run.epochs, 'epoch')} as {words.counted(run.steps, 'step')} of "
        f"{words.counted(run.step_rows, 'row')} (batch size {run.batch_size} x world size {run.world_size} x "
        f"accumulation {run.grad_accum})",
        f"in all {words.counted(facts.rows, 'row')} and {words.counted(facts.tokens, 'token')}, "
        f"of which {facts.trained_tokens:,} are trained "
        f"({fullness(contents.train, facts, manifest)})",
    )
    return with_passes(contents) if len(manifest.sources) > 1 or manifest.history else contents
