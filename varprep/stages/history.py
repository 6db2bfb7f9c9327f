"""`--after`: what earlier runs trained, and the passes that take the least-trained tokens first."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import Ints
from varprep.data import history
from varprep.data.contents import Contents
from varprep.data.ledger import Ledger
from varprep.data.manifest import TRAIN, VALIDATION, EarlierSteps, Manifest, Pool
from varprep.data.pieces import Pieces
from varprep.errors import UsageError, VarprepError
from varprep.options.steps import StepRange
from varprep.plan.coverage import Counts, Spans
from varprep.runtime.resources import Resources
from varprep.stages.earlier import EarlierRun


def remembering(contents: Contents, after: Sequence[StepRange], resources: Resources) -> Contents:
    """With these steps, and all that their runs remember, added to its history."""
    files, earlier, read_from = dict(contents.attachments), list(contents.manifest.history), contents.read_from
    for given in after:
        run = EarlierRun.open(given, resources, functools.partial(_check, given, contents.manifest))
        files |= run.files
        earlier += [dataclasses.replace(steps, in_blend=False) for steps in run.manifest.history]
        earlier += steps_of(run, given, files)
        read_from += run.read_from
    remembered = contents.declaring(history=united(earlier, files)).replace(read_from=read_from)
    return history.with_files(remembered, files)


def _check(given: StepRange, manifest: Manifest, run: Manifest) -> None:
    if run.run is None:
        raise UsageError(f"--after {given} is not a run. Give it the output of `repeat-epochs` or `join`.")
    given.within(run.run.steps)
    if run.tokenizer.digest != manifest.tokenizer.digest:
        raise VarprepError(
            f"--after {given} was made with another tokenizer ({run.tokenizer.name}, not {manifest.tokenizer.name}), "
            "so its examples can't be matched. Tokenize both with one."
        )


def require_related(is_related: bool, after: Sequence[StepRange]) -> None:
    if not is_related and not any(given.may_be_unrelated for given in after):
        raise VarprepError(
            f"--after {', '.join(map(str, after))} shares no example with this data. Check that it is the right run "
            "and that both were tokenized with the same options, or drop --after."
        )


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


def with_pool(
    contents: Contents, stage: str, pieces: Pieces, counted: Sequence[EarlierSteps], passes: Ints
) -> Contents:
    """Noting that `stage` has just chosen among `pieces`, over whose sources `counted` had made these passes."""
    files: dict[str, bytes] = {}
    manifest, path = contents.manifest, history.write(files, history.POOL, history.columns_of(pieces))
    sources, lost = tuple(range(len(manifest.sources))), history.lost_tokens(contents.train.ledger)
    pool = Pool(stage, path, sources, tuple(passes.tolist()), tuple(steps.trained for steps in counted), lost)
    return history.with_files(contents.declaring(pools=(*manifest.pools, pool)), files)


def lost_since(pool: Pool, ledger: Ledger) -> int:
    """The tokens that a stage chose, and that one epoch of the dataset with this ledger lacks."""
    return history.lost_tokens(ledger) - pool.lost_before + ledger.unscheduled.tokens * (pool.stage == "mix")


def seed_after(seed: int, manifest: Manifest) -> int:
    """With the seed that the earlier run had, a new pass would come in the order of its first."""
    return int(digests.of_values(seed, [(steps.start, steps.stop) for steps in manifest.history])[:15], 16)


def described(manifest: Manifest) -> str:
    names = ", ".join(dict.fromkeys(steps.name for steps in manifest.history))
    return f"after {words.counted(sum(steps.stop - steps.start for steps in manifest.history), 'step')} of {names}"


@dataclasses.dataclass(frozen=True)
class Pass:
    """The pieces that are due in one pass, in the order of their table: whole ones, and parts of others."""

    parent: Ints
    """The index of each one in that table."""
    parts: Spans
    """The parts among them, keyed by their place in `parent`."""

    def pieces(self, table: Pieces) -> Pieces:
        return with_parts(table.take(self.parent), self.parts)


def partial_passes(counts: Counts) -> Iterator[tuple[Pass, int]]:
    """The passes until every token is due, and how often each is made. Each takes the least-trained tokens."""
    count = counts.next_above(-1)
    while count is not None and (following := counts.next_above(count)) is not None:
        parent, *parts = large.concatenate_all(_due(counts, count))
        if len(parent):
            yield Pass(parent, Spans(*parts)), following - count
        count = following


def _due(counts: Counts, count: int) -> Iterator[tuple[Ints, ...]]:
    """The columns of a `Pass`, a chunk at a time."""
    before = 0
    for chunk, some in counts.chunks():
        whole, parts = some.at_most(count)
        parent = np.concatenate([np.flatnonzero(whole), parts.key])
        order = np.argsort(parent, kind="stable")
        places = np.flatnonzero(order >= len(parent) - len(parts))
        yield parent[order] + chunk.start, places + before, parts.start, parts.stop
        before += len(parent)


def with_parts(pieces: Pieces, parts: Spans) -> Pieces:
    """With each piece that is a key of `parts` cut down to that stretch of its text."""
    if not len(parts):
        return pieces
    changed = {name: large.copy(getattr(pieces, name)) for name in ("length", "trained", "offset", "start")}
    changed |= {name: large.copy(getattr(pieces, name)) for name in ("head", "skip") if getattr(pieces, name).any()}
    for chunk in large.chunks(len(parts)):
        cut = parts_of(pieces, parts.take(chunk))
        for name, column in changed.items():
            column[parts.key[chunk]] = getattr(cut, name)
    return pieces.replace(**changed)


def parts_of(pieces: Pieces, parts: Spans) -> Pieces:
    """These stretches of text, each keyed by its piece."""
    whole = pieces.take(parts.key)
    shift = parts.start - whole.offset
    is_later = shift > 0
    head = np.where(is_later, 0, whole.head)
    return whole.replace(
        length=parts.lengths + head,
        trained=parts.lengths + head - 1,
        head=head,
        offset=parts.start,
        start=np.where(is_later, whole.start + whole.head + whole.skip + shift, whole.start),
        skip=np.where(is_later, 0, whole.skip),
    )
