"""`repeat-epochs`: lay out every row of the whole run, in training order."""

import dataclasses

from varprep.base import words
from varprep.errors import UsageError
from varprep.model.contents import Contents, RunContents
from varprep.model.manifest import Manifest, RowShape
from varprep.options.stages import RepeatEpochsOptions
from varprep.plan.steps import RunRequest
from varprep.runtime.resources import Resources
from varprep.store.describe import split_facts
from varprep.targets import row_schema
from varprep.transforms.planner import continuing
from varprep.transforms.planner.results import planned_run
from varprep.transforms.planner.undoing import before_its_run
from varprep.transforms.source_summary import fullness, run_source_lines, sharing_lines


def _shape(manifest: Manifest, options: RepeatEpochsOptions) -> RowShape:
    shape, widths = manifest.rows, [int(width) for width in options.buckets]
    if shape is None:
        raise UsageError(
            "`repeat-epochs` takes rows, and these are examples. Put `varprep pack` or `varprep pad` before it."
        )
    if manifest.run and (manifest.run.joined or manifest.run.continued):
        how = "was joined from others" if manifest.run.joined else "continues another"
        raise UsageError(
            f"this run {how}, so it lacks the rows that it was planned from. "
            "Give `repeat-epochs` the output of `pack` or `pad`, and this run as --after."
        )
    if manifest.run and not (manifest.run.has_equal_epochs or manifest.is_weighted):
        raise UsageError(
            "this run was drawn from sources that overlap, so it lacks the rows that it was planned from. "
            "Give `repeat-epochs` the output of `pack` or `pad`."
        )
    if widths and shape.packed:
        raise UsageError("--buckets narrows padded rows, and these are packed. Drop it, or use `varprep pad`.")
    for width in widths:
        if width > shape.width:
            raise UsageError(f"--buckets has {width}, and the rows are {shape.width} wide. Raise --seq-len in `pad`.")
        if width % shape.sequence_parallel:
            raise UsageError(f"--buckets has {width}. Use multiples of --sequence-parallel {shape.sequence_parallel}.")
    shape = dataclasses.replace(shape, buckets=tuple(sorted({*widths, shape.width})) if widths else ())
    row_schema(manifest.with_rows(shape))
    return shape


def check(manifest: Manifest, options: RepeatEpochsOptions) -> None:
    _shape(manifest, options)


def request_of(manifest: Manifest, options: RepeatEpochsOptions) -> RunRequest:
    shape = _shape(manifest, options)
    shuffle = options.order == "shuffle" or not (options.order or _why_kept(manifest))
    return RunRequest(
        epochs=options.epochs,
        steps=int(options.steps) if options.steps else None,
        tokens=int(options.tokens) if options.tokens else None,
        batch_size=options.batch_size,
        world_size=options.world_size,
        grad_accum=options.grad_accum,
        shuffle=shuffle,
        repack=shuffle and shape.strategy == "best",
        remainder=options.remainder,
        max_per_row=shape.max_per_row,
        buckets=shape.buckets,
        balance_steps=options.balance_steps,
        seed=options.seed,
    )


def _why_kept(manifest: Manifest) -> str | None:
    """Why the order is kept unless `--order` says otherwise."""
    if manifest.sort:
        return "the examples were sorted"
    return "`pack` kept the order" if manifest.rows and manifest.rows.strategy == "ordered" else None


def apply(contents: Contents, options: RepeatEpochsOptions, resources: Resources) -> Contents:
    shape, request = _shape(contents.manifest, options), request_of(contents.manifest, options)
    contents = before_its_run(contents, shape.width) if contents.manifest.run else contents
    contents = continuing.add_history(contents, options.after, resources)
    said, kept = len(contents.messages), _why_kept(contents.manifest)
    run = planned_run(contents.with_rows(shape), request, resources)
    row_schema(run.manifest)  # refuses steps that the target can't take
    if not request.shuffle:
        order = "rows keep their order in every epoch" + (f", since {kept}" if kept and not options.order else "")
    else:
        order = f"{'examples are shuffled and repacked' if request.repack else 'rows are shuffled'} in each epoch"
    if kept and request.shuffle:
        run = run.with_warning(f"--order shuffle undoes the order, although {kept}. Drop it to keep the order.")
    if request.epochs is None and _are_all_in_passes(run.manifest):
        run = run.with_warning(
            f"the amounts are all in passes, and this run has {words.decimal(run.manifest.run.epochs)} times each. "
            "To train exactly those passes, pass --epochs 1, or give one source a weight."
        )
    return run.with_message(*_summary(run), order, at=said)


def _are_all_in_passes(manifest: Manifest) -> bool:
    """Whether the user gave weights, and none of those leaves a source free to make up the run's length."""
    portions = manifest.mixture.portions if manifest.mixture else ()
    mixes = [stage for stage in manifest.stages if stage.name == "mix"]
    return bool(portions and mixes and mixes[-1].options.get("weights")) and not any(p.weight for p in portions)


def _summary(planned: RunContents) -> list[str]:
    manifest, run = planned.manifest, planned.manifest.run
    facts = split_facts(planned.train, manifest)
    lines = [
        f"planned {words.counted(run.epochs, 'epoch')} as {words.counted(run.steps, 'step')} of "
        f"{words.counted(run.step_rows, 'row')} (batch size {run.batch_size} x world size {run.world_size} x "
        f"accumulation {run.grad_accum})",
        f"in all {words.counted(facts.rows, 'row')} and {words.counted(facts.tokens, 'token')}, "
        f"of which {facts.trained_tokens:,} are trained ({fullness(planned.train, facts, manifest)})",
        *sharing_lines(planned.train, manifest),
        *run_source_lines(planned),
    ]
    if manifest.history:
        lines.append(f"{continuing.describe_history(manifest)}: the least-trained tokens come first")
    return lines
