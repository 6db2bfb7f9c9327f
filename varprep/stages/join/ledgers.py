"""The accounts of a joined run: each record counts once, and no phase repeats what it should have left."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import large
from varprep.model.contents import Contents, Split
from varprep.model.distinct import each_token_once
from varprep.model.ledger import FILTERED, Count, Ledger
from varprep.model.manifest import Phase, Source
from varprep.model.passes import passes_of
from varprep.model.sources import Numbering


def joined_ledger(train: Split, runs: Sequence[tuple[Contents, Numbering]], sources: int) -> Ledger:
    """For each source, the ledger of the run that kept the most of it. Each phase keeps its own in `selection`."""
    offered: list[list[Ledger]] = [[] for _ in range(sources)]
    unowned: list[Ledger] = []
    for run, numbering in runs:
        ledger, numbers = run.train.ledger, numbering.sources.tolist()
        for number, own in zip(numbers, ledger.by_source(len(numbers)), strict=True):
            offered[number].append(own)
        rest = ledger.replace_sources([Ledger()] * len(numbers))
        rest = Ledger(records=rest.records, skipped=rest.skipped, read=rest.read, cut=rest.cut, dropped=rest.dropped)
        unowned += [rest] if rest not in unowned and not rest.kept else []
    stored, distinct, ledgers = train.stored_counts(), each_token_once(train.pieces).counts(), {}
    for number, candidates in enumerate(offered):
        held = distinct.get(number, Count())
        whole = (
            dataclasses.replace(each, copied=Count(), unused=Count()) for each in candidates if each.stored or not held
        )
        ledger = _holding(max(whole, key=lambda each: each.kept.tokens, default=Ledger()), held)
        ledgers[number] = ledger.as_run(stored.get(number, Count()), held)
    return Ledger.of_sources(ledgers) + Ledger.sum(unowned)


def _holding(ledger: Ledger, held: Count) -> Ledger:
    """What one phase filtered out or lost and another holds is not lost to the run."""
    excess, dropped = (held - ledger.kept).positive(), dict(ledger.dropped)
    if not excess.tokens:
        return ledger
    for reason in sorted(dropped, key=lambda reason: reason != FILTERED):
        regained = dropped[reason].at_most(excess)
        dropped[reason], excess = dropped[reason] - regained, excess - regained
        dropped[reason] = Count(
            min(dropped[reason].examples, dropped[reason].tokens), *dataclasses.astuple(dropped[reason])[1:]
        )
    cut = ledger.cut - Count(0, excess.tokens, excess.trained).at_most(ledger.cut)
    cut = dataclasses.replace(cut, examples=min(cut.examples, cut.tokens))
    return dataclasses.replace(ledger, dropped={reason: count for reason, count in dropped.items() if count}, cut=cut)


def unplanned_phases(joined: Contents) -> Iterator[tuple[Phase, Source]]:
    """Each phase that was not planned after those before it, and repeats a source's tokens while others wait."""
    manifest, train = joined.manifest, joined.train
    doubtful = [phase for number, phase in enumerate(manifest.phases) if not _follows(phase, manifest.phases[:number])]
    if not doubtful:
        return
    uneven = [number for number, passes in enumerate(passes_of(joined, with_skipped=True)) if passes.is_uneven]
    assert train.rows is not None
    for phase in doubtful if uneven else ():
        entries = train.entries(phase.rows.start, phase.rows.stop)
        own, before = train.rows.order[entries], large.take(train.pieces.hash, train.rows.order[: entries.start])
        repeats = large.isin(large.take(train.pieces.hash, own), before)
        sources = np.intersect1d(large.unique(large.take(train.pieces.source, own[repeats])), uneven)
        if len(sources):
            yield phase, manifest.sources[sources[0]]


def _follows(phase: Phase, earlier: Sequence[Phase]) -> bool:
    """Whether every earlier phase is of its own run, or was in its history."""

    def is_counted(other: Phase) -> bool:
        steps = range(other.origin_step, other.origin_step + other.steps)
        covered = (
            range(max(start, steps.start), min(stop, steps.stop)) for o, start, stop in phase.after if o == other.origin
        )
        return other.origin == phase.origin or sum(map(len, covered)) == len(steps)

    return all(map(is_counted, earlier))
