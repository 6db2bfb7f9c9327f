"""What `--after` promises: no token is taken that would be trained more than once above the least of its source."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints
from varprep.data import history
from varprep.data.contents import Contents
from varprep.data.grouping import by_hash
from varprep.data.manifest import Pool
from varprep.data.pieces import Pieces
from varprep.errors import VarprepError
from varprep.formats.load import load
from varprep.inspection.verify.problems import Problem
from varprep.plan.coverage import Spans, Trained, overlay
from varprep.runtime.resources import Resources
from varprep.stages.history import lost_since


def check_history(location: str, resources: Resources) -> list[Problem]:
    """The provenance has been checked against the shards by now, so the plan stands for them."""
    try:
        plan = load(location, resources, tokens=False)
        for steps in plan.manifest.history:
            history.read(plan.attachments, history.TRAINED, steps.trained)
        last_choices = {pool.phase: pool for pool in plan.manifest.pools}
        return [problem for pool in last_choices.values() for problem in _check_choice(plan, pool)]
    except VarprepError as error:
        return [Problem("history", str(error).rstrip("."))]


def _check_choice(plan: Contents, pool: Pool) -> Iterator[Problem]:
    manifest, is_blend = plan.manifest, pool.stage == "mix"
    lost = pool.lost_since if manifest.run and manifest.run.joined else lost_since(pool, plan.train.ledger)
    if lost is None:
        return
    taken, rows, epochs = _taken(plan, pool)
    if not is_blend and manifest.rows and manifest.rows.strategy == "concat":
        lost += manifest.rows.width * (epochs + 1)  # each epoch may lose a last row that isn't full
    offered = history.read(plan.attachments, history.POOL, pool.pieces)
    before = [history.read(plan.attachments, history.TRAINED, path) for path in pool.after]
    tallies = [_Tally() for _ in pool.sources]
    for own, some, *earlier in by_hash(taken.hash, offered["hash"], *(table["hash"] for table in before)):
        trained = Spans.join([history.spans_in(table).take(each) for table, each in zip(before, earlier, strict=True)])
        columns = {name: column[some] for name, column in offered.items()}
        if len(columns["hash"]):
            _count(tallies, pool, columns, Trained(trained), taken.take(own))
    behind = 0
    for source, tally in zip(pool.sources, tallies, strict=True):
        tokens = sum(count for times, count in tally.tokens.items() if times < tally.most - 1)
        behind += tokens
        if behind > lost:
            chosen = functools.partial(_is_example, source, tally.example)
            piece = int(large.where(chosen, taken)[0])
            fault = (
                f"with its history, tokens of this example are trained {tally.most:,} times, while {tokens:,} other "
                f"tokens of {manifest.sources[source].name} are trained at most {tally.most - 2:,} times"
            )
            yield Problem("history", fault, int(rows[piece]), file=int(taken.file[piece]), line=int(taken.line[piece]))
            return


def _is_example(source: int, example: int, pieces: Pieces) -> Bools:
    return np.asarray((pieces.source == source) & (pieces.example == example))


@dataclass
class _Tally:
    """How often one source's tokens are trained, its history included."""

    tokens: Counter[int] = field(default_factory=Counter)
    """The tokens that could have been taken, by how often they are trained."""
    most: int = 0
    """The highest count of any token that the run takes."""
    example: int = 0
    """The first example that has such a token."""


def _count(tallies: list[_Tally], pool: Pool, offered: history.Columns, trained: Trained, taken: Pieces) -> None:
    """Add a group of examples to each source's tally."""
    spans, held = history.spans_in(offered), history.held_spans(offered)
    stretches, counts = trained.counts(spans, offered["source"] if pool.stage == "mix" else None).stretches(spans)
    before = Spans(held.key[stretches.key], stretches.start, np.minimum(stretches.stop, held.stop[stretches.key]))
    own = history.spans_of(taken)
    own = Spans(taken.example, own.start, own.stop)
    for number, (source, tally) in enumerate(zip(pool.sources, tallies, strict=True)):
        chosen, is_own = offered["source"][stretches.key] == number, taken.source == source
        layers = [(before.take(chosen), None), (before.take(chosen), counts[chosen]), (own.take(is_own), None)]
        cells, (holders, earlier, added) = overlay(layers)
        # The copies of a token share its count.
        least, most = (earlier + added) // np.maximum(holders, 1), -(-(earlier + added) // np.maximum(holders, 1))
        could_be_taken = (holders > 0) & (cells.lengths > 1)
        tokens = np.bincount(least[could_be_taken], cells.lengths[could_be_taken]).astype(np.int64)
        tally.tokens.update(dict(enumerate(tokens.tolist())))
        if (is_taken := (added > 0) & (holders > 0)).any():
            top = int(np.where(is_taken, most, 0).argmax())
            if (most[top], -cells.key[top]) > (tally.most, -tally.example):
                tally.most, tally.example = int(most[top]), int(cells.key[top])


def _taken(plan: Contents, pool: Pool) -> tuple[Pieces, Ints, int]:
    """The stored pieces that the promise is about, the row of each, and how many epochs they span.

    A blend promises nothing of the epochs that repeat it.
    """
    train, phases = plan.train, plan.manifest.phases
    if train.rows is None:
        return train.pieces, large.arange(len(train)), 1
    span = phases[pool.phase].rows if phases else range(len(train))
    rows = large.arange(len(span), span.start)
    epochs = np.broadcast_to(0, len(rows)) if train.epochs is None else train.epochs[span.start : span.stop]
    rows = large.compute(lambda some, epoch: some[epoch == 0], rows, epochs) if pool.stage == "mix" else rows
    chosen = train.rows.take(rows)
    return train.pieces.take(chosen.order), large.repeat(rows, chosen.counts), int(epochs.max()) + 1
