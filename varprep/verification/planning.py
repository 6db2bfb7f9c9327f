"""What the planner promises: no token comes again while another of its source waits, and each has its share."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Ints, span_indexes
from varprep.errors import VarprepError
from varprep.model import history
from varprep.model.contents import RunContents
from varprep.model.grouping import by_hash
from varprep.model.manifest import VALIDATION, Manifest, Phase, PoolFile, Selection
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Spans, overlay
from varprep.runtime.resources import Resources
from varprep.stages.join.repeats import unplanned_phases
from varprep.store.store import Store
from varprep.verification.problems import Problem

_HALF_A_POINT = 0.005


def check_planning(store: Store, resources: Resources) -> list[Problem]:
    """The provenance has been checked against the shards by now, so the plan stands for them.

    Whole epochs were checked as they were read, and that is all that a run of them promises.
    """
    manifest = store.manifest
    problems = list(_check_names(manifest))
    if problems or not (manifest.history or (manifest.run and not manifest.run.has_equal_epochs)):
        return problems
    try:
        plan = store.load(resources, tokens=False)
        for steps in manifest.history:
            history.read(plan.attachments, history.TRAINED, steps.trained)
        pools = {pool.phase: pool for pool in manifest.pools}
        for number, phase in enumerate(manifest.phases):
            if phase.selection and phase.selection.is_whole:
                problems += _check_phase(plan.as_run(), phase, phase.selection, pools.get(number))
        if any(phase.selection for phase in manifest.phases):
            problems += _check_across_phases(plan.as_run())
    except VarprepError as error:
        return [Problem("history", str(error).rstrip("."))]
    return problems


def unchecked_promises(manifest: Manifest) -> list[str]:
    """What `check_planning` has to pass over in this dataset, and why."""
    older, partial, repeating = [], [], []
    for phase in manifest.phases:
        name = phase.name or "this run"
        if phase.selection is None:
            older.append(name)
        elif not phase.selection.is_whole and (phase.selection.is_drawn or manifest.history):
            partial.append(name)
        if phase.may_repeat:
            repeating.append(name)
    reasons = {
        "the shares and the order of passes in {}, which format 1 or 2 doesn't record": older,
        "the shares and the order of passes within {}, of which `join` or `filter` left a part out": partial,
        "repeats in {}, which --allow-repeats has allowed": repeating,
    }
    return [reason.format(words.some(list(dict.fromkeys(names)))) for reason, names in reasons.items() if names]


def _check_names(manifest: Manifest) -> Iterator[Problem]:
    names = [source.name for source in manifest.sources]
    if any(phase.selection for phase in manifest.phases) and len(set(names)) < len(names):
        yield Problem("sources", f"two sources are named {next(name for name in names if names.count(name) > 1)}")


def _check_across_phases(plan: RunContents) -> Iterator[Problem]:
    manifest, train = plan.manifest, plan.train
    for phase, source in unplanned_phases(plan):
        fault = f"{phase.name} trains tokens of {source.name} again, while others of them wait"
        yield Problem("repeats", fault, phase.first_row)
    if validation := plan.splits.get(VALIDATION):
        spent = history.trained_before(plan).key
        if (count := int(large.isin(spent, validation.pieces.hash).sum())) and not (
            manifest.run and manifest.run.joined
        ):
            yield Problem("validation", f"its history has trained {words.counted(count, 'piece')} of validation")
    held = history.held_out_before(plan)
    held = held[~large.isin(held, history.trained_before(plan).key)]
    if not (manifest.run and manifest.run.joined) and large.isin(train.stored(train.pieces.hash), held).any():
        yield Problem("validation", "it trains examples that an earlier run held out for validation")


def _check_phase(plan: RunContents, phase: Phase, selection: Selection, pool: PoolFile | None) -> Iterator[Problem]:
    manifest, rows = plan.manifest, plan.train.part(phase.rows.start, phase.rows.stop)
    yield from _check_shares(manifest, phase, selection, rows.pieces, int(rows.counts.max()))
    levels, taken = _TimesTrained.of(len(manifest.sources)), rows.pieces
    listed = history.read(plan.attachments, history.POOL, pool.pieces) if pool else history.columns_of(taken[0:0])
    if pool:
        listed["source"] = large.take(np.array(pool.sources, np.int32), listed["source"])
    before = [history.read(plan.attachments, history.TRAINED, path) for path in (pool.after if pool else ())]
    for own, some, *earlier in by_hash(taken.hash, listed["hash"], *(table["hash"] for table in before)):
        trained = Spans.join([history.spans_in(table).take(each) for table, each in zip(before, earlier, strict=True)])
        places = np.arange(len(taken)) if isinstance(own, slice) else own
        levels.add(history.columns_of(taken.take(own)), places, {n: c[some] for n, c in listed.items()}, trained)
    # A trainer that can't take padding loses the last row of each epoch, unless that is full.
    lost = 0
    if manifest.rows.strategy == "concat":
        lost = max(phase.widths) * (int(rows.row_epochs.max()) + 1)
    for draw in selection.draws:
        most, waiting = int(levels.most[draw.source]), levels.waiting(draw.source, draw.size)
        if waiting > (0 if selection.is_drawn else lost):
            piece = int(levels.piece[draw.source])
            fault = (
                f"tokens of this example are trained {most:,} times, while {words.counted(waiting, 'other token')} of "
                f"{manifest.sources[draw.source].name} are trained at most {most - 2:,} times"
            )
            row = phase.first_row + int(np.searchsorted(rows.rows.ends, piece, "right"))
            yield Problem("repeats", fault, row, file=int(taken.file[piece]), line=int(taken.line[piece]))
            return
    lagging = {draw.source for draw in selection.draws if draw.overlaps and levels.untrained(draw.source, draw.size)}
    for pair in sorted(levels.repeating_pairs) if selection.is_drawn else ():
        if lagging.issuperset(pair):
            first, second = (manifest.sources[source].name for source in pair)
            yield Problem("repeats", f"{first} and {second} train the same tokens, while each has others never trained")
            return


def _check_shares(
    manifest: Manifest, phase: Phase, selection: Selection, taken: Pieces, most: int
) -> Iterator[Problem]:
    """To half a point, or to one row. The pieces of a split example don't show how much of it they are."""
    draws, counts = [draw for draw in selection.draws if draw.share is not None], taken.counts()
    if selection.by == "examples" and large.total(lambda some: some.is_one_of_several, taken):
        return
    figure = {"tokens": "tokens", "trained-tokens": "trained", "examples": "examples"}[selection.by]
    held = {source: getattr(count, figure) for source, count in counts.items()}
    whole = sum(held.values())
    row = most if selection.by == "examples" else max(phase.widths) * manifest.row_sides
    for draw in draws:
        if abs(held.get(draw.source, 0) - (draw.share or 0) * whole) > max(_HALF_A_POINT * whole, row):
            name, where = manifest.sources[draw.source].name, f" of {phase.name}" if phase.name else ""
            yield Problem(
                "shares",
                f"{name} has {words.percent(held.get(draw.source, 0), whole)} of the {selection.by.replace('-', ' ')}"
                f"{where}, and its weight gives it {words.percent(draw.share or 0, 1)}",
            )
            return


@dataclass
class _TimesTrained:
    """How often each source's tokens are trained, its history included."""

    tokens: Ints
    """`tokens[source, n]` of its known tokens are trained `n` times, by any source that holds them."""
    known: Ints
    """The tokens that were taken, or that the history has trained. The source's others are untrained."""
    most: Ints
    """The highest count that the source itself gives any token that it takes."""
    piece: Ints
    """A piece that has such a token."""
    repeating_pairs: set[tuple[int, int]] = field(default_factory=set)
    """Two sources that both take a token which is trained more than once."""

    @classmethod
    def of(cls, sources: int) -> "_TimesTrained":
        known, most, piece = np.zeros((3, sources), np.int64)
        return cls(np.zeros((sources, 1), np.int64), known, most, piece)

    def waiting(self, source: int, size: int) -> int:
        """The tokens that are two or more passes behind."""
        behind = max(int(self.most[source]) - 1, 0)
        untouched = size - int(self.known[source])
        return int(self.tokens[source, :behind].sum()) + (untouched if behind and untouched > 1 else 0)

    def untrained(self, source: int, size: int) -> bool:
        return bool(self.tokens[source, 0]) or size - int(self.known[source]) > 1

    def add(self, taken: history.Columns, places: Ints, listed: history.Columns, trained: Spans) -> None:
        """Add a group of examples. Equal examples of one source share their count."""
        both = {
            name: np.concatenate([taken[name], listed[name]]) for name in ("hash", "source", "example", "start", "stop")
        }
        if not len(both["hash"]):
            return
        texts, text_of = _number_combinations([both["hash"], both["source"]])
        examples, example_of = _number_combinations([text_of, both["example"]])
        cells, (depth,) = overlay([(Spans(example_of, both["start"], both["stop"]), None)])
        cells = cells.take(depth > 0)
        own = Spans(text_of[: len(places)], taken["start"], taken["stop"])
        is_empty = listed["length"] == 0
        layers = [
            Spans(text_of[examples][cells.key], cells.start, cells.stop),
            own,
            Spans(text_of[len(places) :], listed["start"], listed["stop"]).take(is_empty),
            *(_of_each(both["hash"][texts], spans) for spans in (trained, history.spans_in(taken))),
        ]
        cells, (holders, added, empty, earlier, by_all) = overlay([(spans, None) for spans in layers])
        np.add.at(self.known, both["source"][texts][cells.key], cells.lengths * holders)
        is_known = (holders > 0) & (empty == 0)  # a stretch that has nothing to train neither waits nor repeats
        cells, source = cells.take(is_known), both["source"][texts][cells.key[is_known]]
        holders, added, earlier, by_all = (column[is_known] for column in (holders, added, earlier, by_all))
        least, most = (earlier + by_all) // holders, np.where(added > 0, -(-(earlier + added) // holders), 0)
        self.tokens = np.pad(self.tokens, ((0, 0), (0, max(int(least.max(initial=0)) + 1 - self.tokens.shape[1], 0))))
        np.add.at(self.tokens, (source, least), cells.lengths * (cells.lengths > 1))  # one token has nothing to train
        repeated = np.flatnonzero((added > 0) & (by_all > added))
        if len(repeated):  # a source that holds a text several times may bring its count up to that, whoever began
            _, text = _number_combinations([both["hash"][texts][cells.key[repeated]], cells.start[repeated]])
            most_holders = np.zeros(len(repeated), np.int64)
            np.maximum.at(most_holders, text, holders[repeated])
            repeated = repeated[(earlier + by_all)[repeated] > most_holders[text]]
        hashes, starts = both["hash"][texts][cells.key[repeated]], cells.start[repeated]
        order = np.lexsort((source[repeated], starts, hashes))
        is_same = (np.diff(hashes[order]) == 0) & (np.diff(starts[order]) == 0)
        takers = source[repeated][order].astype(np.int64)
        pairs = np.unique((takers[:-1] << 32 | takers[1:])[is_same])
        self.repeating_pairs |= {divmod(pair, 2**32) for pair in pairs.tolist()}
        higher = np.flatnonzero(most > self.most[source])
        higher = higher[np.argsort(most[higher], kind="stable")]
        piece_of = np.zeros(len(texts), np.int64)
        piece_of[own.key] = places
        self.most[source[higher]], self.piece[source[higher]] = most[higher], piece_of[cells.key[higher]]


def _number_combinations(keys: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Where each distinct combination first occurs, in their order, and each entry's number among them."""
    order = np.lexsort(keys[::-1])
    is_new = np.append(True, functools.reduce(np.logical_or, (np.diff(key[order]) != 0 for key in keys)))
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(is_new) - 1
    return order[is_new], numbers


def _of_each(hashes: Ints, spans: Spans) -> Spans:
    """The spans, once for each of these sorted hashes that is theirs, and keyed by its place."""
    low, high = np.searchsorted(hashes, spans.key, "left"), np.searchsorted(hashes, spans.key, "right")
    return Spans(span_indexes(low, high - low), np.repeat(spans.start, high - low), np.repeat(spans.stop, high - low))
