"""What the summaries of several stages share. None grows with the number of sources."""

import collections
from collections.abc import Sequence

from varprep.base import large, words
from varprep.base.arrays import total
from varprep.model.contents import Contents, Split
from varprep.model.ledger import ON_REQUEST, Ledger
from varprep.model.manifest import TRAIN, VALIDATION, Manifest, Source, SplitFacts

MANY_PASSES = 4
_MOST_SOURCES, _MOST_GROUPS = 6, 4


def fullness(split: Split, facts: SplitFacts, manifest: Manifest) -> str:
    cells = total(split.cells) * manifest.row_sides
    return f"{words.percent(cells - facts.padding, cells)} full"


def leaked_examples(contents: Contents) -> int:
    """The validation examples whose ids are also in train."""
    validation = contents.splits.get(VALIDATION)
    if validation is None:
        return 0
    hashes, held = contents.train.pieces.hash, validation.pieces.hash
    return int(large.isin(held, large.compute(lambda some, both: some[both], hashes, large.isin(hashes, held))).sum())


def source_lines(
    sources: Sequence[Source], amounts: Sequence[float], passes: Sequence[float] | None, by: str, per: str = ""
) -> list[str]:
    """The share and the passes of each group and source, or of the largest where they are many."""
    whole, groups = sum(amounts), collections.defaultdict[str, list[int]](list)
    for number, source in enumerate(sources):
        for group in source.groups:
            groups[group].append(number)

    def line(name: str, members: Sequence[int]) -> str:
        share = f"{words.percent(sum(amounts[n] for n in members), whole)} of the {by.replace('-', ' ')}"
        if passes is None:
            return f"  {name}: {share}"
        least, most = (words.decimal(float(pick(passes[n] for n in members))) for pick in (min, max))
        span = most if least == most else f"{least} to {most}"
        return f"  {name}: {share}, {span} pass{'' if span == '1' else 'es'}{per}"

    def capped(entries: dict[str, list[int]], most: int, noun: str) -> list[str]:
        if len(entries) > most:
            names = sorted(entries, key=lambda name: -sum(amounts[n] for n in entries[name]))
            rest = sorted({number for name in names[most - 1 :] for number in entries[name]})
            entries = {name: entries[name] for name in names[: most - 1]} | {
                f"{len(names) - most + 1:,} other {noun}": rest
            }
        return [line(name, members) for name, members in entries.items()]

    lines = capped(
        {f"{name} ({words.counted(len(own), 'source')})": own for name, own in groups.items()}, _MOST_GROUPS, "groups"
    )
    singles = {source.name: [number] for number, source in enumerate(sources)}
    return lines + capped(singles, max(_MOST_SOURCES - len(lines) // 2, 3), "sources")


def run_source_lines(run: Contents) -> list[str]:
    """What a run trains of each source. Nothing for a lone source with no past."""
    manifest, counts = run.manifest, run.train.stored_counts()
    if len(manifest.sources) == 1 and not manifest.history and not (manifest.run and manifest.run.joined):
        return []
    by = "trained-tokens" if manifest.mixture and manifest.mixture.by == "trained-tokens" else "tokens"
    held = [counts.get(number) for number in range(len(manifest.sources))]
    amounts = [0 if count is None else count.tokens if by == "tokens" else count.trained for count in held]
    passes = [source.epochs if source.passes_in_all is None else source.passes_in_all for source in manifest.sources]
    per = " with the earlier steps" if any(not steps.skipped for steps in manifest.history) else ""
    return source_lines(manifest.sources, amounts, passes, by, per)


def repeat_warnings(planned: Contents) -> Contents:
    """Warn of the sources that a blend or a run trains more often than its weights let on."""
    sources = planned.manifest.sources
    passes = {source.name: source.passes_in_all or 0 for source in sources if source.epochs}
    many = sorted((name for name, count in passes.items() if round(count, 2) > MANY_PASSES), key=passes.__getitem__)
    if many and len(sources) > 1 and (len(many) < len(passes) or planned.manifest.is_weighted):
        others = f", and {words.counted(len(many) - 1, 'other source')} over {MANY_PASSES} times" if many[1:] else ""
        planned = planned.warning(
            f"{many[-1]} is trained {words.decimal(passes[many[-1]])} times in all{others}. "
            "Lower the weight, or shorten the run. `mix --max-passes` sets a limit."
        )
    if shared := [source.name for source in sources if source.overlaps and source.epochs]:
        planned = planned.noting(f"{words.some(shared)} have examples in common, whose repeats count for each")
    ledgers = zip(sources, planned.train.ledger.by_source(len(sources)), strict=True)
    if planned.manifest.run and (
        short := [s.name for s, ledger in ledgers if ledger.unused.tokens and s.epochs > 1.01 * max(s.passes, 1)]
    ):
        planned = planned.warning(
            f"the run repeats what a saved blend holds of {words.some(short)}, and that blend left the rest out. "
            "To train the rest first, pipe `mix` into the later stages, or save a longer blend."
        )
    return planned


def phase_ledgers(manifest: Manifest, train: Ledger) -> list[tuple[str, Ledger]]:
    """The train ledger of each source, by its name. A joined run has one for each phase, whose cuts differ."""
    named = [
        (f"{manifest.sources[draw.source].name} in {phase.name}", draw.ledger)
        for phase in (manifest.run.joined if manifest.run else ())
        for draw in (phase.selection.draws if phase.selection else ())
    ]
    names = [source.name for source in manifest.sources]
    return named or list(zip(names, train.by_source(len(names)), strict=True))


def loss_lines(contents: Contents) -> list[str]:
    """What was removed on request and what was lost, in all and where it was worst."""
    whole, lines = sum((split.ledger for split in contents.splits.values()), Ledger()), []
    if whole.removed:
        reasons = ", ".join(f"{c.examples:,} ({why})" for why, c in whole.dropped.items() if why in ON_REQUEST)
        lines.append(f"removed on request: {reasons}")
    if whole.bad_records:
        lines.append(f"lost: {words.counted(whole.bad_records, 'bad record')}")
    losing = [(name, own) for name, own in phase_ledgers(contents.manifest, contents.splits[TRAIN].ledger) if own.lost]
    losing.sort(key=lambda entry: -entry[1].lost_share)
    for name, ledger in losing[:2]:
        dropped = ledger.all_dropped - ledger.removed
        counts = {"cut": ledger.cut.examples, "dropped": dropped.examples}
        how = ", ".join(f"{count:,} {verb}" for verb, count in counts.items() if count)
        lines.append(f"lost: {words.percent(ledger.lost_share, 1)} of the trained tokens of {name} ({how})")
    if len(losing) > 2:
        lines.append(f"lost: up to {words.percent(losing[2][1].lost_share, 1)} of each of {len(losing) - 2:,} others")
    return lines if losing or whole.bad_records else [*lines, "lost: nothing"]
