"""What the summaries of several stages share. None grows with the number of sources."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import total
from varprep.model import row_costs
from varprep.model.contents import Contents, Split
from varprep.model.ledger import ON_REQUEST, Ledger
from varprep.model.manifest import VALIDATION, Manifest, Source, SplitFacts
from varprep.targets import row_schema

MANY_PASSES = 4
_MOST_SOURCES, _MOST_GROUPS = 6, 4


def fullness(split: Split, facts: SplitFacts, manifest: Manifest) -> str:
    """The fill that the trainer sees. Where it pads for itself, a micro-batch is only as wide as it has to be."""
    cells = total(split.cells) * manifest.row_sides
    filled = cells - facts.padding
    if not facts.padding or row_schema(manifest).pads:
        return f"{words.percent(filled, cells)} full"
    if not manifest.run or manifest.example_kind.method != "DPO":
        return f"at least {words.percent(filled, cells)} full"
    longest, size = split.row_sums(split.pieces.longest_sequence), manifest.run.batch_size
    widths = large.total(lambda *rows: np.max(rows, axis=0), *(longest[place::size] for place in range(size)))
    cells = widths * size * manifest.row_sides
    return f"{words.percent(filled, cells)} full, with each micro-batch padded to its longest side"


def sharing_lines(split: Split, manifest: Manifest) -> list[str]:
    """What `--share-prefixes` has saved, if it was given."""
    if not manifest.has_trees:
        return []
    whole = split.stored_total(split.pieces.sequence_tokens)
    saved = whole - split.stored_total(row_costs.filled_cells(split.pieces, manifest))
    return [f"shared prefixes save {saved:,} of {words.counted(whole, 'token')} ({words.percent(saved, whole)})"]


def leaked_examples(contents: Contents) -> int:
    """The validation examples whose ids are also in train."""
    validation = contents.splits.get(VALIDATION)
    if validation is None:
        return 0
    hashes, held = contents.train.pieces.hash, validation.pieces.hash
    return int(large.isin(held, large.compute(lambda some, both: some[both], hashes, large.isin(hashes, held))).sum())


def source_lines(
    sources: Sequence[Source], amounts: Mapping[str, Sequence[float]], passes: Sequence[float] = (), per: str = ""
) -> list[str]:
    """The shares and the passes of each group and source, or of the largest where they are many.

    `amounts` has each source's amount of one or more things, such as "tokens". The first says which are the largest.
    """
    first, groups = next(iter(amounts.values())), collections.defaultdict[str, list[int]](list)
    for number, source in enumerate(sources):
        for group in source.groups:
            groups[group].append(number)

    def line(name: str, members: Sequence[int]) -> str:
        figures = [
            f"{words.percent(sum(each[n] for n in members), sum(each))} of the {unit.replace('-', ' ')}"
            for unit, each in amounts.items()
        ]
        if passes:
            least, most = (words.decimal(float(pick(passes[n] for n in members))) for pick in (min, max))
            span = most if least == most else f"{least} to {most}"
            figures.append(f"{span} pass{'' if span == '1' else 'es'}{per}")
        return f"  {name}: {', '.join(figures)}"

    def largest(entries: dict[str, list[int]], most: int, noun: str) -> list[str]:
        if len(entries) <= most:
            return [line(name, members) for name, members in entries.items()]
        names = sorted(entries, key=lambda name: -sum(first[n] for n in entries[name]))
        shown, others = names[: most - 1], names[most - 1 :]
        rest = sorted({number for name in others for number in entries[name]})
        return [*(line(name, entries[name]) for name in shown), line(f"{len(others):,} other {noun}", rest)]

    named_groups = {f"{name} ({words.counted(len(own), 'source')})": own for name, own in groups.items()}
    lines = largest(named_groups, _MOST_GROUPS, "groups")
    singles = {source.name: [number] for number, source in enumerate(sources)}
    return lines + largest(singles, max(_MOST_SOURCES - len(lines) // 2, 3), "sources")


def run_source_lines(run: Contents) -> list[str]:
    """What a run trains of each source. Nothing for a lone source with no past."""
    manifest = run.manifest
    if len(manifest.sources) == 1 and not manifest.history and not (manifest.run and manifest.run.joined):
        return []
    held = [ledger.stored for ledger in run.train.ledger.by_source(len(manifest.sources))]
    selections = [phase.selection for phase in manifest.phases]
    units = {selection.by if selection else None for selection in selections}
    amounts: dict[str, Sequence[float]] = {}
    if units == {"examples"} and all(selection and selection.is_whole for selection in selections):
        amounts["examples"] = examples = [0.0] * len(held)
        for draw in (draw for selection in filter(None, selections) for draw in selection.draws):
            examples[draw.source] += draw.ledger.stored.examples if draw.examples is None else draw.examples
    if units == {"trained-tokens"}:
        amounts["trained-tokens"] = [count.trained for count in held]
    else:
        amounts["tokens"] = [count.tokens for count in held]
    passes = [source.epochs if source.passes_in_all is None else source.passes_in_all for source in manifest.sources]
    per = " with the earlier steps" if any(not steps.skipped for steps in manifest.history) else ""
    return source_lines(manifest.sources, amounts, passes, per)


def often_repeated(manifest: Manifest) -> dict[str, float]:
    """The passes over each source that is trained more often than the weights let on, the most first."""
    passes = {source.name: source.passes_in_all or 0 for source in manifest.sources if source.epochs}
    many = {name: count for name, count in passes.items() if round(count, 2) > MANY_PASSES}
    if len(manifest.sources) == 1 or (len(many) == len(passes) and not manifest.is_weighted):
        return {}
    return dict(sorted(many.items(), key=lambda entry: -entry[1]))


def many_passes_warning(passes: Mapping[str, float]) -> str:
    """For what `often_repeated` has found."""
    most, *others = passes
    more = f", and {words.counted(len(others), 'other source')} over {MANY_PASSES} times" if others else ""
    return (
        f"{most} is trained {words.decimal(passes[most])} times in all{more}. "
        "Lower the weight, or shorten the run. `mix --max-passes` sets a limit."
    )


def with_repeat_warnings(planned: Contents) -> Contents:
    """Warn of the repeats in a blend or a run that its user may not expect."""
    sources = planned.manifest.sources
    if many := often_repeated(planned.manifest):
        planned = planned.with_warning(many_passes_warning(many))
    if shared := [source.name for source in sources if source.overlaps and source.epochs]:
        planned = planned.with_message(f"{words.some(shared)} have examples in common, whose repeats count for each")
    ledgers = zip(sources, planned.train.ledger.by_source(len(sources)), strict=True)
    short = [s.name for s, ledger in ledgers if ledger.unused.tokens and s.epochs > 1.01 * max(s.passes, 1)]
    if short and planned.manifest.run:
        planned = planned.with_warning(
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


def worst_losses(manifest: Manifest, train: Ledger) -> list[tuple[str, Ledger]]:
    """For each source its name and train ledger. In a joined run, those of the phase in which it loses the most."""
    worst = list(zip((s.name for s in manifest.sources), train.by_source(len(manifest.sources)), strict=True))
    for phase in manifest.run.joined if manifest.run else ():
        for draw in phase.selection.draws if phase.selection else ():
            if draw.ledger.lost and draw.ledger.lost_share >= worst[draw.source][1].lost_share:
                worst[draw.source] = f"{manifest.sources[draw.source].name} in {phase.name}", draw.ledger
    return worst


def loss_lines(contents: Contents) -> list[str]:
    """What was removed on request and what was lost, in all and where it was worst."""
    whole, lines = sum((split.ledger for split in contents.splits.values()), Ledger()), []
    if whole.removed:
        reasons = ", ".join(f"{c.examples:,} ({why})" for why, c in whole.dropped.items() if why in ON_REQUEST)
        lines.append(f"removed on request: {reasons}")
    if whole.bad_records:
        lines.append(f"lost: {words.counted(whole.bad_records, 'bad record')}")
    losing = [(name, own) for name, own in worst_losses(contents.manifest, contents.train.ledger) if own.lost]
    losing.sort(key=lambda entry: -entry[1].lost_share)
    for name, ledger in losing[:2]:
        dropped = ledger.all_dropped - ledger.removed
        counts = {"cut": ledger.cut.examples, "dropped": dropped.examples}
        how = ", ".join(f"{count:,} {verb}" for verb, count in counts.items() if count)
        lines.append(f"lost: {words.percent(ledger.lost_share, 1)} of the trained tokens of {name} ({how})")
    if len(losing) > 2:
        others = words.counted(len(losing) - 2, "other source")
        lines.append(f"lost: up to {words.percent(losing[2][1].lost_share, 1)} of each of {others}")
    return lines if losing or whole.bad_records else [*lines, "lost: nothing"]
