"""Runs, or some of their steps, as the phases of one run."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import total
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents, RowSplit, RunContents, Split
from varprep.model.grouping import is_among
from varprep.model.history import with_files
from varprep.model.ledger import IN_TRAINING, Ledger, ledger_of_dropped
from varprep.model.manifest import (
    TRAIN,
    VALIDATION,
    EarlierSteps,
    Manifest,
    Phase,
    PoolFile,
    RowShape,
    RunManifest,
    RunShape,
)
from varprep.model.passes import passes_of
from varprep.model.sources import Renumbering, SourceList
from varprep.options.stages import JoinOptions
from varprep.options.steps import StepRange
from varprep.stages.join.ledgers import joined_ledger
from varprep.stages.join.repeats import unplanned_phases
from varprep.store.memory_store import MemoryStore
from varprep.targets import TARGETS, row_schema
from varprep.transforms import merging, packing
from varprep.transforms.planner import continuing
from varprep.transforms.source_summary import run_source_lines, with_repeat_warnings

_MUST_AGREE = ("target", "loss_weights", "source_ids", "share_prefixes")
_MOST_LINES = 6


@frozen
class _ChosenSteps:
    """Some steps of one phase of a given run."""

    run: RunContents
    number: int
    """That phase's place in its run."""
    phase: Phase
    """The steps, as they stand in that run."""
    numbering: Renumbering

    @property
    def shape(self) -> RowShape:
        return self.run.manifest.rows

    def split(self, whole: RowShape) -> RowSplit:
        part = self.run.train.part(self.phase.rows.start, self.phase.rows.stop)
        pieces = self.numbering.pieces(part.pieces)
        if whole.aligns_differ and not self.shape.aligns_differ:
            pieces = pieces.replace(align=self.shape.align)
        return part.replace(pieces=pieces)


def join_runs(runs: Sequence[RunContents], options: JoinOptions) -> Contents:
    """The steps that each run's `chosen_steps` names, or else all, in this order."""
    given = [run.chosen_steps or StepRange(run.location or "") for run in runs]
    names = [str(steps) or f"run {number}" for number, steps in enumerate(given, 1)]
    common, known, parts = merging.in_common(runs, names), SourceList(), list[_ChosenSteps]()
    numberings = [known.merge(run.manifest) for run in runs]
    for run, chosen, name, numbering in zip(runs, given, names, numberings, strict=True):
        parts += [
            _ChosenSteps(run, n, phase, numbering) for n, phase in _chosen_phases(run.manifest, chosen, name, numbering)
        ]
    phases, first = _in_sequence([part.phase for part in parts]), parts[0].phase
    order = "keep" if all(run.manifest.run.order == "keep" for run in runs) else "shuffle"
    steps, validating = sum(phase.steps for phase in phases), _validation_parts(parts, len(known.sources))
    shape = _row_shape(parts, [int(part.run.splits[VALIDATION].cells[0]) for part, _ in validating])
    whole = RunShape(steps, 1, 0, first.batch_size, first.world_size, first.grad_accum, order, joined=phases)
    manifest = dataclasses.replace(
        common.manifest.with_rows(shape).with_run(whole),
        sources=tuple(known.sources),
        inputs=tuple(known.inputs),
        pools=tuple(pool for number, part in enumerate(parts) for pool in _pools(part, number)),
    )
    _check_target(manifest)
    train = merging.join_rows([part.split(manifest.rows) for part in parts], manifest)
    train = train.replace(ledger=joined_ledger(train, list(zip(runs, numberings, strict=True)), len(known.sources)))
    joined = merging.merged_contents(runs, common.replace(manifest=manifest), {TRAIN: train})
    joined = _with_passes(_with_validation(_with_history(joined, parts).as_run(), validating))
    return _summary(_with_repeats_checked(joined.as_run(), are_allowed=options.allow_repeats))


def _chosen_phases(
    manifest: Manifest, given: StepRange, name: str, numbering: Renumbering
) -> Iterator[tuple[int, Phase]]:
    steps = dataclasses.replace(given, location=given.location or name).within(sum(p.steps for p in manifest.phases))
    for number, phase in enumerate(manifest.phases):
        first, last = max(steps.start, phase.first_step), min(steps.stop, phase.first_step + phase.steps)
        if first >= last:
            continue
        selection = phase.selection and dataclasses.replace(
            phase.selection,
            draws=tuple(dataclasses.replace(d, source=int(numbering.sources[d.source])) for d in phase.selection.draws),
            is_whole=phase.selection.is_whole and last - first == phase.steps,
        )
        yield (
            number,
            dataclasses.replace(
                phase,
                name=phase.name or name,
                first_step=first,
                first_row=phase.row_of(first),
                steps=last - first,
                origin_step=phase.origin_step + first - phase.first_step,
                stages=phase.stages or manifest.stages,
                selection=selection,
                after=_planned_after(manifest, number),
            ),
        )


def _planned_after(run: Manifest, number: int) -> tuple[tuple[str, int, int], ...]:
    """The steps that a phase of a run is known to follow. The phases of a joined run were checked when it was made."""
    if not run.phases[number].name:
        return tuple((steps.origin, steps.start, steps.stop) for steps in run.history)
    return _with_predecessors(run.phases[number], run.phases[:number]).after


def _with_predecessors(phase: Phase, earlier: Sequence[Phase]) -> Phase:
    steps = ((other.origin, other.origin_step, other.origin_step + other.steps) for other in earlier)
    return dataclasses.replace(phase, after=tuple(dict.fromkeys([*phase.after, *steps])))


def _in_sequence(phases: Sequence[Phase]) -> tuple[Phase, ...]:
    """Steps that come a second time get an origin of their own, so that a history counts them twice."""
    placed: list[Phase] = []
    for phase in phases:
        origin, start, stop = phase.origin, phase.origin_step, phase.origin_step + phase.steps
        while any(p.origin == origin and p.origin_step < stop and start < p.origin_step + p.steps for p in placed):
            origin = digests.of_values(origin, "again")
        step, row = (placed[-1].first_step + placed[-1].steps, placed[-1].rows.stop) if placed else (0, 0)
        placed.append(dataclasses.replace(phase, first_step=step, first_row=row, origin=origin))
    return tuple(placed)


def _validation_parts(parts: Sequence[_ChosenSteps], sources: int) -> list[tuple[_ChosenSteps, list[int]]]:
    """Each source has the validation set of the last part that has one for it. Gives the parts with their sources."""
    found, is_done = [], np.zeros(sources, bool)
    for part in reversed(parts):
        if validation := part.run.splits.get(VALIDATION):
            own = part.numbering.sources[list(validation.pieces.counts())]
            if not is_done[own].all():
                found.append((part, own[~is_done[own]].tolist()))
            is_done[own] = True
    return found


def _with_validation(joined: RunContents, validating: Sequence[tuple[_ChosenSteps, list[int]]]) -> RunContents:
    """Less the examples that any phase trains. Rows stay as they were if they all come from one part."""
    manifest, splits, leaked = joined.manifest, list[Split](), 0
    for part, sources in validating:
        split = part.numbering.split(part.run.splits[VALIDATION])
        pieces, ledgers = split.entry_pieces(slice(None)), split.ledger.by_source(len(manifest.sources))
        pieces = pieces.filter(np.isin(pieces.source, sources))
        is_trained = is_among(pieces.hash, joined.train.pieces.hash)
        if len(validating) == 1 and not is_trained.any() and not manifest.rows.aligns_differ:
            split = split.replace(tokens=split.tokens.with_channels(manifest.channels))
            if part.shape.packed == manifest.rows.packed:
                return joined.replace(splits={**joined.splits, VALIDATION: split})
        ledger = Ledger.of_sources({n: ledgers[n] for n in sources}) + ledger_of_dropped(
            IN_TRAINING, pieces.counts(is_trained)
        )
        pieces = pieces.filter(~is_trained)
        splits.append(
            Split(pieces.replace(align=part.shape.align if manifest.rows.aligns_differ else 0), split.tokens, ledger)
        )
        leaked += int(is_trained.sum())
    if leaked:
        joined = joined.with_warning(
            f"left {words.counted(leaked, 'piece')} out of validation, which another phase trains. "
            "To hold out the same examples in every phase, plan the later ones with --after."
        )
    if not any(len(split.pieces) for split in splits):
        return joined
    width = max(int(part.run.splits[VALIDATION].cells[0]) for part, _ in validating)
    strategy = manifest.rows.strategy and ("concat" if TARGETS[manifest.rows.target].trains_on_padding else "best")
    shaped = manifest.with_rows(dataclasses.replace(manifest.rows, width=width, strategy=strategy))
    validation = packing.arrange_in_rows(merging.join(splits, manifest), shaped, 0, VALIDATION)[0]
    return joined.replace(splits={**joined.splits, VALIDATION: validation})


def _row_shape(parts: Sequence[_ChosenSteps], other_widths: Sequence[int]) -> RowShape:
    """Padded rows beside packed ones are stored as packed rows of one piece."""
    shapes, names = [part.shape for part in parts], [part.phase.name for part in parts]
    first = next((shape for shape in shapes if shape.packed), shapes[0])
    for name, shape in zip(names, shapes, strict=True):
        if differing := [key for key in _MUST_AGREE if getattr(shape, key) != getattr(shapes[0], key)]:
            flag = f"--{differing[0].replace('_', '-')}"
            raise UsageError(
                f"{names[0]} and {name} have different columns: they were made with another {flag}. Make both alike."
            )
        if shape.packed != first.packed and len(parts[0].run.manifest.example_kind.sides) > 1:
            raise UsageError(
                f"{name} is padded, with columns for each answer, and another part is packed. Make both alike."
            )
    widths = sorted({*other_widths, *(width for part in parts for width in part.phase.widths)})
    limits = [shape.max_per_row if shape.packed else 1 for shape in shapes]
    return dataclasses.replace(
        first,
        seq_len=widths[-1] - (first.width - first.seq_len),
        width=widths[-1],
        buckets=tuple(widths) if len(widths) > 1 else (),
        max_per_row=max(filter(None, limits)) if all(limits) else None,
        lower_bound=None,
        sequence_parallel=math.gcd(*(shape.sequence_parallel for shape in shapes)),
        align=math.gcd(*(shape.align for shape in shapes)),
        aligns_differ=any(shape.aligns_differ or shape.align != first.align for shape in shapes),
    )


def _check_target(manifest: RunManifest) -> None:
    target, remedy = manifest.rows.target, "Train them one after the other, or make them for --target hf."
    if manifest.changes_step_size and manifest.example_kind.compares_rows:
        noun = manifest.example_kind.noun
        raise UsageError(f"the loss on {noun} compares a batch's rows, so give every phase one step size.")
    if manifest.changes_step_size and not TARGETS[target].takes_any_step_size:
        raise UsageError(f"{target} can't change the size of a step or a batch within a run, as these do. {remedy}")
    try:
        row_schema(manifest)
        takes_widths = not (manifest.rows.packed and manifest.rows.buckets) or TARGETS[target].takes_any_packed_width
    except UsageError:
        takes_widths = False
    if not takes_widths:
        raise UsageError(f"{target} can't change the width of its rows within a run, as these do. {remedy}")


def _pools(part: _ChosenSteps, number: int) -> Iterator[PoolFile]:
    for pool in part.run.manifest.pools:
        if pool.phase == part.number:
            sources = tuple(part.numbering.sources[list(pool.sources)].tolist())
            yield dataclasses.replace(pool, sources=sources, phase=number)


def _with_history(joined: Contents, parts: Sequence[_ChosenSteps]) -> Contents:
    """The steps that were skipped and what the runs remember, but for the steps that the joined run holds."""
    files = {path: data for part in parts for path, data in part.run.attachments.items()}
    held, skipped = collections.defaultdict[str, list[range]](list), list[EarlierSteps]()
    for part in parts:
        held[part.phase.origin].append(range(part.phase.origin_step, part.phase.origin_step + part.phase.steps))
    for run in {id(part.run.splits): part.run for part in parts}.values():
        taken = sorted((p.phase.first_step, p.phase.steps) for p in parts if p.run.splits is run.splits)
        reached, earlier = 0, MemoryStore(run)
        for first, count in taken:
            if first > reached:
                skipped += continuing.steps_of(earlier, StepRange(run.location or "a run", reached, first), files)
            reached = max(reached, first + count)
    skipped = [dataclasses.replace(steps, skipped=True) for steps in skipped]
    before = [continuing.history_before(part.run.manifest, part.phase.first_step + part.phase.steps) for part in parts]
    remembered = continuing.unite_steps(itertools.chain(skipped, *before), files)
    left = [rest for steps in remembered for rest in continuing.subtract_steps(steps, held[steps.origin], files)]
    return with_files(joined.with_manifest(history=tuple(left)), files)


def _with_passes(joined: RunContents) -> RunContents:
    manifest, train = joined.manifest, joined.train
    ledgers = train.ledger.by_source(len(manifest.sources))
    sources = tuple(
        dataclasses.replace(
            source, passes=1, epochs=own.stored.tokens / max(own.kept.tokens, 1), passes_in_all=seen.mean
        )
        for source, own, seen in zip(manifest.sources, ledgers, passes_of(joined), strict=True)
    )
    run = dataclasses.replace(manifest.run, epochs=train.ledger.stored.tokens / train.ledger.kept.tokens)
    return joined.with_manifest(sources=sources, run=run)


def _with_repeats_checked(joined: RunContents, *, are_allowed: bool) -> RunContents:
    """A phase whose repeats are allowed counts from now on as planned after those before it."""
    phases, run = list(joined.manifest.phases), joined.manifest.run
    for phase, source in unplanned_phases(joined):
        if not are_allowed:
            raise VarprepError(
                f"{phase.name} trains tokens of {source.name} that an earlier part has trained, while others still "
                "wait. Plan it with --after the earlier parts, or pass --allow-repeats if you mean it."
            )
        number = phases.index(phase)
        phases[number] = dataclasses.replace(_with_predecessors(phase, phases[:number]), may_repeat=True)
    return joined.with_manifest(run=dataclasses.replace(run, joined=tuple(phases)))


def describe_phase(phase: Phase) -> str:
    widths = words.either(f"{width:,}" for width in phase.widths)
    last = phase.first_step + phase.steps - 1
    return f"steps {phase.first_step:,} to {last:,}, each {words.counted(phase.step_rows, 'row')} of {widths}"


def phase_lines(phases: Sequence[Phase]) -> list[str]:
    lines = [f"  {phase.name}: {describe_phase(phase)}" for phase in phases]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = [f"  {len(lines) - _MOST_LINES + 1:,} more phases"]
    return lines


def _summary(joined: Contents) -> Contents:
    manifest = joined.manifest
    steps, tokens = sum(phase.steps for phase in manifest.phases), total(joined.train.pieces.length)
    joined = joined.with_message(
        f"joined {words.counted(len(manifest.phases), 'phase')} into {words.counted(steps, 'step')} of "
        f"{words.counted(tokens, 'token')}",
        *phase_lines(manifest.phases),
        *run_source_lines(joined),
    )
    if skipped := sum(steps.stop - steps.start for steps in manifest.history if steps.skipped):
        joined = joined.with_message(
            f"left out {words.counted(skipped, 'step')}, whose data --after will count as spent"
        )
    return with_repeat_warnings(joined)
