"""Runs, or some of their steps, as the phases of one run."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import Ints, total
from varprep.data.contents import Contents, Split
from varprep.data.grouping import by_hash
from varprep.data.history import spans_of, with_files
from varprep.data.ledger import Count, Ledger
from varprep.data.manifest import TRAIN, VALIDATION, InputFile, Manifest, Phase, Pool, RowShape, RunShape, Source
from varprep.data.pieces import Pieces
from varprep.errors import UsageError
from varprep.formats.describe import source_tokens
from varprep.formats.targets import rendering_of
from varprep.options.steps import StepRange
from varprep.plan.coverage import Spans, Trained, ranks_among_equals, sorting_order
from varprep.plan.rows import Rows
from varprep.stages import history, joining
from varprep.stages.summary import leaked_examples, with_passes

_ANY_STEP_SIZE, _ANY_PACKED_WIDTH = ("hf",), ("hf", "trl")
_MAY_DIFFER = (
    "seq_len",
    "width",
    "buckets",
    "strategy",
    "max_per_row",
    "most_pieces",
    "lower_bound",
    "sequence_parallel",
)
_SHAPING = ("tokenize", "truncate", "sort", "split", "mix", "pack", "pad", "repeat-epochs", "join")
"""Stages after which a source is still the same source."""


@dataclass(frozen=True)
class _Part:
    """Some steps of one phase of a given run."""

    run: Contents
    number: int
    """That phase's place in its run."""
    phase: Phase
    """The steps, as they stand in that run."""
    sources: Ints
    files: Ints
    """The joined run's number for each of that run's sources and files."""

    def renumbered(self, pieces: Pieces) -> Pieces:
        return pieces.replace(source=large.take(self.sources, pieces.source), file=large.take(self.files, pieces.file))

    def split(self) -> Split:
        part = self.run.train.part(self.phase.rows.start, self.phase.rows.stop)
        return part.replace(pieces=self.renumbered(part.pieces))


def join_runs(runs: Sequence[Contents]) -> Contents:
    """The steps that each run's `chosen_steps` names, or else all, in this order."""
    given = [run.chosen_steps or StepRange(run.location or "") for run in runs]
    names = [str(steps) or f"run {number}" for number, steps in enumerate(given, 1)]
    manifest, sources = joining.in_common([run.manifest for run in runs], names), _Sources()
    parts = []
    for run, chosen, name in zip(runs, given, names, strict=True):
        numbers = sources.add(run)
        parts += [_Part(run, number, phase, *numbers) for number, phase in _chosen(run.manifest, chosen, name)]
    phases, splits = _in_sequence([part.phase for part in parts]), [part.split() for part in parts]
    validating = [part for part in parts if VALIDATION in part.run.splits][-1:]
    held = [part.run.splits[VALIDATION] for part in validating]
    tokens, pieces = joining.sharing_tokens([*splits, *held], manifest)
    train = Split(
        Pieces.join(pieces[: len(splits)]),
        tokens,
        _ledger(parts, splits),
        Rows(
            large.arange(sum(len(split.pieces) for split in splits)),
            large.cumsum(large.concatenate([s.rows.counts for s in splits if s.rows])),
        ),
        large.concatenate([split.cells for split in splits]),
        large.concatenate([large.zeros(len(s), np.int32) if s.epochs is None else s.epochs for s in splits]),
    )
    validation = (
        {VALIDATION: held[0].replace(pieces=validating[0].renumbered(pieces[-1]), tokens=tokens)} if held else {}
    )

    taken, first = source_tokens(train, len(sources.sources)).tolist(), phases[0]
    order = "keep" if all(run.manifest.run and run.manifest.run.order == "keep" for run in runs) else "shuffle"
    steps, epochs = sum(phase.steps for phase in phases), sum(taken) / sum(sources.sizes)
    manifest = dataclasses.replace(
        manifest,
        rows=_row_shape(parts, [int(split.cells[0]) for split in held]),
        run=RunShape(steps, epochs, 0, first.batch_size, first.world_size, first.grad_accum, order, joined=phases),
        sources=tuple(
            dataclasses.replace(source, passes=1, epochs=count / size if size else 0)
            for source, count, size in zip(sources.sources, taken, sources.sizes, strict=True)
        ),
        inputs=tuple(sources.inputs),
        pools=tuple(pool for number, part in enumerate(parts) for pool in _pools(part, number)),
    )
    _check_target(manifest)
    joined = _with_history(joining.gathered(runs, manifest, {TRAIN: train, **validation}), runs)
    return _summary(joined, validating[0].phase.name if len({phase.origin for phase in phases}) > 1 and held else None)


def _chosen(manifest: Manifest, given: StepRange, name: str) -> Iterator[tuple[int, Phase]]:
    steps = dataclasses.replace(given, location=given.location or name).within(sum(p.steps for p in manifest.phases))
    for number, phase in enumerate(manifest.phases):
        first, last = max(steps.start, phase.first_step), min(steps.stop, phase.first_step + phase.steps)
        if first < last:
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
                ),
            )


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


class _Sources:
    """The sources of several runs. Those that were made of the same files in the same way are one."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.inputs: list[InputFile] = []
        self.sizes: list[float] = []
        """The number of tokens in each source, as far as the runs record it."""
        self._keys: list[str] = []

    def add(self, run: Contents) -> tuple[Ints, Ints]:
        """The numbers that a run's sources and files have among all."""
        manifest, tokens = run.manifest, source_tokens(run.train, len(run.manifest.sources)).tolist()
        numbers, files = list[int](), np.zeros(len(manifest.inputs), np.int32)
        for old, source in enumerate(manifest.sources):
            own = [index for index, entry in enumerate(manifest.inputs) if entry.source == old]
            stages = source.stages + tuple(stage for stage in manifest.stages if stage.name not in _SHAPING)
            key = digests.of_values(
                [(manifest.inputs[index].digest, manifest.inputs[index].split) for index in own],
                [source.shape, source.encoder, source.options],
                [dataclasses.asdict(stage) for stage in stages if stage.name not in _SHAPING],
            )
            alike = [number for number, other in enumerate(self._keys) if other == key and number not in numbers]
            number = min(alike, key=lambda n: self.sources[n].name != source.name, default=len(self.sources))
            if not alike:
                self.sources.append(dataclasses.replace(source, stages=stages))
                self.inputs += [dataclasses.replace(manifest.inputs[index], source=number) for index in own]
                self.sizes.append(0)
                self._keys.append(key)
            elif len(manifest.sources) > 1:  # `mix` has named it as the user does, and not by its first file
                self.sources[number] = dataclasses.replace(self.sources[number], name=source.name)
            numbers.append(number)
            self.sizes[number] = max(self.sizes[number], tokens[old] / source.epochs if source.epochs else 0)
            files[own] = [index for index, entry in enumerate(self.inputs) if entry.source == number]
        return np.array(numbers, np.int32), files


def _ledger(parts: Sequence[_Part], splits: Sequence[Split]) -> Ledger:
    """The ledgers of the different rows that the phases were planned from, added up."""
    found: list[tuple[tuple[Ledger, list[int]], Count]] = []
    for part, split in zip(parts, splits, strict=True):
        rows = dataclasses.replace(part.run.train.ledger, repeated=Count(), unscheduled=Count()), part.sources.tolist()
        before = sum((count for other, count in found if other == rows), Count())
        found = [*(entry for entry in found if entry[0] != rows), (rows, before + split.pieces.count())]
    whole = Ledger()
    for (ledger, _), stored in found:
        lacking = ledger.kept - stored
        unscheduled = Count(max(lacking.examples, 0), max(lacking.tokens, 0))
        whole += ledger + Ledger(repeated=unscheduled - lacking, unscheduled=unscheduled)
    return whole


def _row_shape(parts: Sequence[_Part], other_widths: Sequence[int]) -> RowShape:
    shapes = [part.run.manifest.rows for part in parts if part.run.manifest.rows]
    first, names = shapes[0], [part.phase.name for part in parts]
    for name, shape in zip(names, shapes, strict=True):
        differing = [key for key, value in vars(shape).items() if key not in _MAY_DIFFER and value != vars(first)[key]]
        if differing or shape.packed != first.packed:
            what = f"with another --{differing[0].replace('_', '-')}" if differing else "by `pack` and by `pad`"
            raise UsageError(f"{names[0]} and {name} have different columns: they were made {what}. Make both alike.")
    widths = sorted({*other_widths, *(width for part in parts for width in part.phase.widths)})
    limits = [shape.max_per_row for shape in shapes]
    return dataclasses.replace(
        first,
        seq_len=widths[-1] - (first.width - first.seq_len),
        width=widths[-1],
        buckets=tuple(widths) if len(widths) > 1 else (),
        max_per_row=max(filter(None, limits)) if all(limits) else None,
        lower_bound=None,
        sequence_parallel=math.gcd(*(shape.sequence_parallel for shape in shapes)),
    )


def _check_target(manifest: Manifest) -> None:
    assert manifest.rows is not None
    target, remedy = manifest.rows.target, "Train them one after the other, or make them for --target hf."
    if manifest.changes_step_size and manifest.examples.has_label:
        raise UsageError("the loss on unpaired preferences compares a batch's rows, so give every phase one step size.")
    if manifest.changes_step_size and target not in _ANY_STEP_SIZE:
        raise UsageError(f"{target} can't change the size of a step or a batch within a run, as these do. {remedy}")
    try:
        rendering_of(manifest)
        takes_widths = not (manifest.rows.packed and manifest.rows.buckets) or target in _ANY_PACKED_WIDTH
    except UsageError:
        takes_widths = False
    if not takes_widths:
        raise UsageError(f"{target} can't change the width of its rows within a run, as these do. {remedy}")


def _pools(part: _Part, number: int) -> Iterator[Pool]:
    """Only a phase that is here whole can still show that it took the least-trained tokens."""
    manifest, ledger = part.run.manifest, part.run.train.ledger
    for pool in manifest.pools:
        if pool.phase == part.number:
            lost = pool.lost_since if manifest.run and manifest.run.joined else history.lost_since(pool, ledger)
            is_whole = part.phase.steps == manifest.phases[part.number].steps
            sources = tuple(part.sources[list(pool.sources)].tolist())
            yield dataclasses.replace(pool, sources=sources, phase=number, lost_since=lost if is_whole else None)


def _with_history(joined: Contents, runs: Sequence[Contents]) -> Contents:
    """What the runs remember, but for the steps that the joined run itself holds or skips."""
    files = {path: data for run in runs for path, data in run.attachments.items()}
    remembered = history.united((steps for run in runs for steps in run.manifest.history), files)
    earlier = [
        left
        for steps in remembered
        for left in history.without(
            steps, [range(p.origin_step, steps.stop) for p in joined.manifest.phases if p.origin == steps.origin], files
        )
    ]
    return with_files(joined.declaring(history=tuple(earlier)), files)


def repeated_tokens(train: Split, phases: Sequence[Phase]) -> list[int]:
    """For each phase, its tokens that an earlier phase holds too. `train` has its pieces in stored order."""
    firsts = [train.entries(phase.rows.start, phase.rows.stop).start for phase in phases]
    repeated = np.zeros(len(phases), np.int64)
    for (chosen,) in by_hash(train.pieces.hash):
        entries = np.arange(len(train.pieces)) if isinstance(chosen, slice) else chosen
        pieces, edges = train.pieces.take(chosen), [*np.searchsorted(entries, firsts).tolist(), len(entries)]
        spans = spans_of(pieces)
        spans = Spans(spans.key + _duplicate_numbers(pieces), spans.start, spans.stop)
        for number, (first, stop) in enumerate(itertools.pairwise(edges[1:]), 1):
            own = spans.take(slice(first, stop))
            stretches, counts = (
                Trained(spans.take(slice(first))).counts(own, ranks_among_equals(own.key)).stretches(own)
            )
            repeated[number] += total(np.minimum(stretches.lengths, pieces.length[first + stretches.key])[counts > 0])
    return list(map(int, repeated))


def _duplicate_numbers(pieces: Pieces) -> Ints:
    """0 for the pieces of the first of a source's equal examples, 1 for the second's, and so on."""
    examples = pieces.source.astype(np.int64) << 40 | pieces.example
    order, numbers = sorting_order(examples), np.empty(len(pieces), np.uint64)
    is_first = np.diff(examples[order], prepend=-1) != 0
    firsts = order[is_first]
    ranks = ranks_among_equals(pieces.hash[firsts] + pieces.source[firsts].astype(np.uint64))
    numbers[order] = ranks[np.cumsum(is_first) - 1]
    return numbers


def described(phase: Phase) -> str:
    widths = words.either(f"{width:,}" for width in phase.widths)
    last = phase.first_step + phase.steps - 1
    return f"steps {phase.first_step:,} to {last:,}, each {words.counted(phase.step_rows, 'row')} of {widths}"


def _summary(joined: Contents, validated_by: str | None) -> Contents:
    phases, train = joined.manifest.phases, joined.train
    repeated = repeated_tokens(train, phases)
    joined = joined.noting(
        f"joined {words.counted(len(phases), 'phase')} into {words.counted(sum(p.steps for p in phases), 'step')} of "
        f"{words.counted(total(train.pieces.length), 'token')}; "
        + (f"{sum(repeated):,} of them repeat an earlier phase" if any(repeated) else "no phase repeats an earlier one")
    )
    for phase, count in zip(phases, repeated, strict=True):
        again = f"; repeats {words.counted(count, 'token')}" * (count > 0)
        joined = joined.noting(f"  {phase.name}: {described(phase)}{again}")
    if validated_by:
        joined = joined.noting(f"the validation split comes from {validated_by}")
    if leaked := leaked_examples(joined):
        joined = joined.warning(
            f"the run trains on {words.counted(leaked, 'validation piece')} of {validated_by or phases[0].name}. "
            "Hold out the same examples in every phase, with `split --after`."
        )
    return with_passes(joined)
