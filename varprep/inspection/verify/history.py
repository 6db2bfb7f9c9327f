"""What `--after` promises: no token is taken that would be trained more than once above the least of its source."""

from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Ints, total
from varprep.data import history
from varprep.data.contents import Contents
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
    trained = Trained(history.trained_spans(plan.attachments, pool.after))
    spans, held = history.spans_in(offered), history.held_spans(offered)
    stretches, counts = trained.counts(spans, offered["source"] if is_blend else None).stretches(spans)
    before = Spans(held.key[stretches.key], stretches.start, np.minimum(stretches.stop, held.stop[stretches.key]))
    own = history.spans_of(taken)
    own, behind = Spans(taken.example, own.start, own.stop), 0
    for number, source in enumerate(pool.sources):
        chosen, is_own = offered["source"][stretches.key] == number, taken.source == source
        layers = [(before.take(chosen), None), (before.take(chosen), counts[chosen]), (own.take(is_own), None)]
        cells, (holders, earlier, added) = overlay(layers)
        # The copies of a token share its count.
        least, most = (earlier + added) // np.maximum(holders, 1), -(-(earlier + added) // np.maximum(holders, 1))
        if not (is_taken := (added > 0) & (holders > 0)).any():
            continue
        top = int(np.where(is_taken, most, 0).argmax())
        is_behind = (holders > 0) & (least < most[top] - 1) & (cells.lengths > 1)
        behind += total(cells.lengths[is_behind])
        if behind > lost:
            piece = int((is_own & (taken.example == cells.key[top])).argmax())
            fault = (
                f"with its history, tokens of this example are trained {most[top]:,} times, while "
                f"{total(cells.lengths[is_behind]):,} other tokens of {manifest.sources[source].name} are trained "
                f"at most {most[top] - 2:,} times"
            )
            yield Problem("history", fault, int(rows[piece]), file=int(taken.file[piece]), line=int(taken.line[piece]))
            return


def _taken(plan: Contents, pool: Pool) -> tuple[Pieces, Ints, int]:
    """The stored pieces that the promise is about, the row of each, and how many epochs they span.

    A blend promises nothing of the epochs that repeat it.
    """
    train, phases = plan.train, plan.manifest.phases
    if train.rows is None:
        return train.pieces, np.arange(len(train)), 1
    span = phases[pool.phase].rows if phases else range(len(train))
    rows = np.arange(span.start, span.stop)
    epochs = np.zeros(len(rows), np.int32) if train.epochs is None else train.epochs[rows]
    rows = rows[epochs == 0] if pool.stage == "mix" else rows
    chosen = train.rows.take(rows)
    return train.pieces.take(chosen.order), np.repeat(rows, chosen.counts), int(epochs.max()) + 1
