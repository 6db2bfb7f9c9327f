"""`--after`: a dataset remembers what earlier runs have spent, and every later stage allows for it."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError, VarprepError
from varprep.model import history
from varprep.model.contents import HISTORY_FOLDER, Contents, Split
from varprep.model.manifest import TRAIN, VALIDATION, EarlierSteps, Manifest, Phase
from varprep.model.sources import SourceList
from varprep.options.steps import StepRange
from varprep.runtime.resources import Resources
from varprep.store.open_store import open_store
from varprep.store.store import Store
from varprep.transforms.vocabularies import Vocabulary, both_named, ids_agree


def add_history(contents: Contents, after: Sequence[StepRange], resources: Resources) -> Contents:
    """With these steps, and all that their runs remember, added to its history."""
    if not after:
        return contents
    manifest, files, read_from = contents.manifest, dict(contents.attachments), contents.read_from
    earlier, known = list(manifest.history), SourceList.of(manifest.earlier_sources)
    runs = []
    for given in after:
        run = open_store(given.held or given.location, resources)
        _check(given, run.manifest)
        if not ids_agree(Vocabulary.of(contents), Vocabulary(run.manifest.tokenizer, run.tokenizer_files)):
            raise VarprepError(
                f"--after {given} was made with another tokenizer "
                f"({both_named(run.manifest.tokenizer, manifest.tokenizer)}), so its examples can't be matched. "
                "Tokenize both with one."
            )
        files |= run.attachments(HISTORY_FOLDER)
        stop = given.within(sum(phase.steps for phase in run.manifest.phases)).stop
        earlier += [*history_before(run.manifest, stop), *steps_of(run, given, files)]
        known.merge(run.manifest)
        runs.append(run.manifest)
        read_from += run.read_from
    sources = tuple(dataclasses.replace(s, stages=(), groups=(), epochs=0, tokens=0) for s in known.sources)
    remembered = contents.with_manifest(history=unite_steps(earlier, files), earlier_sources=sources)
    remembered = history.with_files(remembered.replace(read_from=read_from), files)
    if all(given.may_be_unrelated for given in after) or _is_related(remembered):
        return remembered
    return remembered.with_warning(*_if_unrelated(manifest, runs, ", ".join(map(str, after))))


def _if_unrelated(manifest: Manifest, runs: Sequence[Manifest], given: str) -> list[str]:
    """Warnings for data of which the earlier steps hold no example. Raises if they had its records with other ids."""
    earlier = [entry for run in runs for entry in run.inputs]
    beginnings, digests_read = {entry.prefixes[:1] for entry in earlier}, {entry.digest for entry in earlier}
    if any(entry.prefixes and entry.prefixes[:1] in beginnings for entry in manifest.inputs):
        return []  # those runs had these examples, and didn't reach them
    unrelated = f"--after {given} shares no example with this data"
    if name := next((entry.name for entry in manifest.inputs if entry.digest in digests_read), None):
        raise VarprepError(
            f"{unrelated}, though both have {name}, which would be trained again. Tokenize it as it was for that run."
        )
    trained = {source.name for run in runs for source in run.sources if source.tokens}
    if name := next((source.name for source in manifest.sources if source.name in trained), None):
        raise VarprepError(
            f"{unrelated}, though both have a source {name}. Tokenize it as it was for that run, or give it another "
            "name if its records are new."
        )
    return [f"{unrelated}, so all of it counts as new. Check that it is the right run."]


def history_before(run: Manifest, stop: int) -> list[EarlierSteps]:
    """What a run remembers at a step: not what a `join` skipped later, nor what only later phases came after."""

    def precedes(steps: EarlierSteps, phase: Phase) -> bool:
        if steps.skipped and phase.origin == steps.origin and phase.origin_step >= steps.stop:
            return True
        ranges = ((low, high) for origin, low, high in phase.after if origin == steps.origin)
        return any(low < steps.stop and steps.start < high for low, high in ranges)

    def first_step_after(steps: EarlierSteps) -> int:
        return next((phase.first_step for phase in run.phases if precedes(steps, phase)), 0)

    return [steps for steps in run.history if first_step_after(steps) < stop]


def _check(given: StepRange, run: Manifest) -> None:
    if run.run is None:
        raise UsageError(f"--after {given} is not a run. Give it the output of `repeat-epochs` or `join`.")
    given.within(run.run.steps)


def _is_related(contents: Contents) -> bool:
    manifest, hashes = contents.manifest, contents.train.pieces.hash
    if {source.key for source in manifest.earlier_sources} & {source.key for source in manifest.sources}:
        return True
    earlier = (history.trained_before(contents).key, history.held_out_before(contents))
    return any(large.isin(hashes, known).any() for known in earlier)


def steps_of(run: Store, given: StepRange, files: dict[str, bytes]) -> Iterator[EarlierSteps]:
    """Some steps of a run as history, one entry for each phase. Their files are added to `files`."""
    phases, held_out = run.manifest.phases, None
    chosen = given.within(sum(phase.steps for phase in phases))
    if validation := run.manifest.splits.get(VALIDATION):
        hashes = _spans_in(run, VALIDATION, range(validation.rows))[0]
        held_out = history.write(files, history.HELD_OUT, {"hash": large.unique(hashes)})
    for phase in phases:
        first, last = max(chosen.start, phase.first_step), min(chosen.stop, phase.first_step + phase.steps)
        if first >= last:
            continue
        hashes, starts, stops, steps = _spans_in(run, TRAIN, range(phase.row_of(first), phase.row_of(last)))
        start = first - phase.first_step + phase.origin_step
        steps -= phase.first_row
        steps //= phase.step_rows
        steps += phase.origin_step
        stop, columns = start + last - first, {"hash": hashes, "start": starts, "stop": stops, "step": steps}
        name = str(StepRange(given.location))
        yield EarlierSteps(name, phase.origin, start, stop, history.write(files, history.TRAINED, columns), held_out)


def _spans_in(run: Store, split: str, rows: range) -> list[Ints]:
    """The hash, start, stop and row of each piece in these rows."""

    def columns(part: Split) -> tuple[Ints, ...]:
        spans = history.spans_of(part.pieces)
        return spans.key, spans.start, spans.stop, part.entry_rows

    return large.concatenate_all(map(columns, run.plan(split, rows, ("hash", "offset", "full_length", "plain"))))


def unite_steps(earlier: Iterable[EarlierSteps], files: dict[str, bytes]) -> tuple[EarlierSteps, ...]:
    """Each step once, however many of the runs remember it."""
    found: list[EarlierSteps] = []
    for steps in earlier:
        found += subtract_steps(steps, [range(o.start, o.stop) for o in found if o.origin == steps.origin], files)
    return tuple(found)


def subtract_steps(steps: EarlierSteps, ranges: Iterable[range], files: dict[str, bytes]) -> list[EarlierSteps]:
    """What is left of some earlier steps once these are taken out."""
    left = [range(steps.start, steps.stop)]
    for gone in ranges:
        sides = ((range(r.start, min(r.stop, gone.start)), range(max(r.start, gone.stop), r.stop)) for r in left)
        left = list(filter(None, itertools.chain.from_iterable(sides)))
    if left == [range(steps.start, steps.stop)]:
        return [steps]
    columns, parts = history.read(files, history.TRAINED, steps.trained), []
    for part in left:
        entries = slice(*np.searchsorted(columns["step"], [part.start, part.stop]))
        path = history.write(files, history.TRAINED, {name: column[entries] for name, column in columns.items()})
        parts.append(dataclasses.replace(steps, start=part.start, stop=part.stop, trained=path))
    return parts


def with_earlier_numbers(contents: Contents) -> Contents:
    """With the names and numbers that earlier runs gave the sources."""
    manifest = contents.manifest
    if not manifest.earlier_sources:
        return contents
    known = SourceList.of(manifest.earlier_sources)
    numbering, mixed = known.merge(manifest), manifest.mixture
    if mixed:
        mixed = dataclasses.replace(mixed, portions=tuple(map(numbering.portion, mixed.portions)))
    splits = {name: numbering.split(split) for name, split in contents.splits.items()}
    changes = {"sources": tuple(known.sources), "inputs": tuple(known.inputs), "mixture": mixed, "earlier_sources": ()}
    contents = contents.replace(splits=splits).with_manifest(**changes)
    absent = [source.name for n, source in enumerate(known.sources) if n not in numbering.sources]
    if absent and any(steps.held_out for steps in manifest.history):
        contents = contents.with_warning(
            f"this run has no validation set for {words.some(absent)}, which the earlier steps had. "
            "To keep a source's set, mix it in with the weight 0."
        )
    return contents


def seed_after(seed: int, manifest: Manifest) -> int:
    """With the seed that the earlier run had, a new pass would come in the order of its first."""
    if not manifest.history:
        return seed
    return int(digests.of_values(seed, [(steps.start, steps.stop) for steps in manifest.history])[:15], 16)


def describe_history(manifest: Manifest) -> str:
    """Such as "after 20 steps of main"."""
    counts = collections.Counter[bool]()
    for steps in manifest.history:
        counts[steps.skipped] += steps.stop - steps.start
    names = list(dict.fromkeys(steps.name for steps in manifest.history if not steps.skipped))
    skipped = f" and {counts[True]:,} that were skipped" if counts[True] else ""
    return f"after {words.counted(counts[False], 'step')} of {words.some(names)}{skipped}"
