"""The ledger of a joined run, in which each record counts once."""

import dataclasses
from collections.abc import Sequence

from varprep.model.contents import Contents, Split
from varprep.model.distinct import each_token_once, splitting_ledgers
from varprep.model.ledger import FILTERED, Count, Ledger
from varprep.model.sources import Renumbering


def joined_ledger(train: Split, runs: Sequence[tuple[Contents, Renumbering]], sources: int) -> Ledger:
    """For each source, the ledger of the run that kept the most of it. Each phase keeps its own in `selection`."""
    offered: list[list[tuple[Ledger, int]]] = [[] for _ in range(sources)]
    for place, (run, numbering) in enumerate(runs):
        numbers = numbering.sources.tolist()
        for number, own in zip(numbers, run.train.ledger.by_source(len(numbers)), strict=True):
            offered[number].append((own, place))
    distinct = each_token_once(train.pieces)
    stored, held_counts = train.stored_counts(), distinct.counts()
    splitting = splitting_ledgers(distinct, sources)
    ledgers, chosen_runs = {}, set()
    for number, candidates in enumerate(offered):
        held = held_counts.get(number, Count())
        whole = [
            (dataclasses.replace(each, copied=Count(), unused=Count()), place)
            for each, place in candidates
            if each.stored or not held
        ]
        ledger, place = max(whole, key=lambda each: (each[0].kept.tokens, each[1]), default=(Ledger(), 0))
        chosen_runs.add(place)
        # Each phase splits examples in its own way, so the pieces that count are those that the run holds.
        # Windows hold some tokens again, so they count as in the chosen run.
        split = ledger if ledger.context else splitting[number]
        ledger = _restore_held(dataclasses.replace(ledger, split=split.split, extra_pieces=split.extra_pieces), held)
        ledgers[number] = ledger.as_run(stored.get(number, Count()), held)
    unowned: list[Ledger] = []
    for place in sorted(chosen_runs):
        if (rest := _of_no_source(runs[place][0])) not in unowned:
            unowned.append(rest)
    return Ledger.of_sources(ledgers) + Ledger.sum(unowned)


def _of_no_source(run: Contents) -> Ledger:
    """Records that gave no example, and in formats 1 and 2 all that was cut, dropped or held out."""
    rest = run.train.ledger.replace_sources([Ledger()] * len(run.manifest.sources))
    gone = Ledger(skipped=rest.skipped, cut=rest.cut, dropped=rest.dropped, held_out=rest.held_out)
    read = Count() - gone.kept
    return dataclasses.replace(gone, read=read, records=read.examples + sum(gone.skipped.values()))


def _restore_held(ledger: Ledger, held: Count) -> Ledger:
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
