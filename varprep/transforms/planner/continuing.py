"""`--after`: a dataset remembers what earlier runs have spent, and every later stage allows for it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from varprep.base import digests, large, words
from varprep.errors import UsageError, VarprepError
from varprep.model import history
from varprep.model.contents import Contents
from varprep.model.manifest import TRAIN, VALIDATION, EarlierSteps, Manifest
from varprep.model.sources import SourceList
from varprep.options.steps import StepRange
from varprep.runtime.resources import Resources
from varprep.transforms.planner.earlier import EarlierRun
from varprep.transforms.vocabularies import Vocabulary, both_named, ids_agree


def add_history(contents: Contents, after: Sequence[StepRange], resources: Resources) -> Contents:
    """With these steps, and all that their runs remember, added to its history."""
    if not after:
        return contents
    manifest, files, read_from = contents.manifest, dict(contents.attachments), contents.read_from
    earlier, known = list(manifest.history), SourceList.of(manifest.earlier_sources)
    for given in after:
        run = EarlierRun.open(given, resources, functools.partial(_check, given))
        if not ids_agree(Vocabulary.of(contents), Vocabulary(run.manifest.tokenizer, run.tokenizer)):
            raise VarprepError(
                f"--after {given} was made with another tokenizer "
                f"({both_named(run.manifest.tokenizer, manifest.tokenizer)}), so its examples can't be matched. "
                "Tokenize both with one."
            )
        files |= run.files
        earlier += [*run.manifest.history, *steps_of(run, given, files)]
        known.merge(run.manifest)
        read_from += run.read_from
    sources = tuple(dataclasses.replace(s, stages=(), groups=(), epochs=0, tokens=0) for s in known.sources)
    remembered = contents.declaring(history=united(earlier, files), earlier_sources=sources)
    remembered = history.with_files(remembered.replace(read_from=read_from), files)
    if not (all(given.may_be_unrelated for given in after) or _is_related(remembered)):
        raise VarprepError(
            f"--after {', '.join(map(str, after))} shares no example with this data. Check that it is the right run "
            "and that both were tokenized with the same options, or drop --after."
        )
    return remembered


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


def steps_of(run: EarlierRun, given: StepRange, files: dict[str, bytes]) -> Iterator[EarlierSteps]:
    """Some steps of a run as history, one entry for each phase. Their files are added to `files`."""
    phases, held_out = run.manifest.phases, None
    chosen = given.within(sum(phase.steps for phase in phases))
    if validation := run.spans(VALIDATION):
        held_out = history.write(files, history.HELD_OUT, {"hash": large.unique(validation[0])})
    for phase in phases:
        first, last = max(chosen.start, phase.first_step), min(chosen.stop, phase.first_step + phase.steps)
        if first >= last or not (found := run.spans(TRAIN, range(phase.row_of(first), phase.row_of(last)))):
            continue
        start, (hashes, starts, stops, steps) = first - phase.first_step + phase.origin_step, found
        steps -= phase.first_row
        steps //= phase.step_rows
        steps += phase.origin_step
        stop, columns = start + last - first, {"hash": hashes, "start": starts, "stop": stops, "step": steps}
        name = phase.name or str(StepRange(given.location))
        yield EarlierSteps(name, phase.origin, start, stop, history.write(files, history.TRAINED, columns), held_out)


def united(earlier: Iterable[EarlierSteps], files: dict[str, bytes]) -> tuple[EarlierSteps, ...]:
    """Each step once, however many of the runs remember it."""
    found: list[EarlierSteps] = []
    for steps in earlier:
        found += without(steps, [range(o.start, o.stop) for o in found if o.origin == steps.origin], files)
    return tuple(found)


def without(steps: EarlierSteps, ranges: Iterable[range], files: dict[str, bytes]) -> list[EarlierSteps]:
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


def seed_after(seed: int, manifest: Manifest) -> int:
    """With the seed that the earlier run had, a new pass would come in the order of its first."""
    if not manifest.history:
        return seed
    return int(digests.of_values(seed, [(steps.start, steps.stop) for steps in manifest.history])[:15], 16)


def described(manifest: Manifest) -> str:
    names = ", ".join(dict.fromkeys(steps.name for steps in manifest.history))
    return f"after {words.counted(sum(steps.stop - steps.start for steps in manifest.history), 'step')} of {names}"
