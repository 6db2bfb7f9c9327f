"""The manifest's figures and the ledger, against what the shards hold."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN, Manifest
from varprep.verification.problems import Problem
from varprep.verification.rejoined_examples import Census

FIGURES = ("rows", "pieces", "tokens", "trained_tokens", "padding")


def whole_ledger(manifest: Manifest) -> Ledger:
    return sum((split.ledger for split in manifest.splits.values()), Ledger())


def left_out(ledger: Ledger) -> Count:
    """What was left out for lack of room, through no fault of its own."""
    return ledger.unused + ledger.unscheduled


def check_figures(
    manifest: Manifest, counts: Mapping[str, Counter[str]], source_tokens: Counter[int]
) -> Iterator[Problem]:
    for name, split in manifest.splits.items():
        for figure in FIGURES:
            if (held := counts[name][figure]) != (said := getattr(split, figure)):
                yield Problem(
                    "ledger", f"{name} holds {held:,} {figure.replace('_', ' ')}, and the manifest says {said:,}"
                )
    ledgers = manifest.splits[TRAIN].ledger.by_source(len(manifest.sources))
    for number, source in enumerate(manifest.sources):
        if manifest.splits[TRAIN].ledger.sources and source_tokens[number] != (said := ledgers[number].stored.tokens):
            fault = f"train holds {source_tokens[number]:,} tokens of {source.name}, and its ledger leaves {said:,}"
            yield Problem("ledger", fault)
        if (held := source_tokens[number]) != source.tokens:
            yield Problem(
                "ledger", f"train holds {held:,} tokens of {source.name}, and the manifest says {source.tokens:,}"
            )
    if run := manifest.run:
        last = manifest.phases[-1]
        if (steps := last.place_of(counts[TRAIN]["rows"])[0]) != run.steps:
            yield Problem("steps", f"train holds {steps:,} steps, and the manifest says {run.steps:,}")
        selection, epochs = run.selection, counts[TRAIN]["tokens"] / max(manifest.splits[TRAIN].ledger.kept.tokens, 1)
        is_whole = selection is None or selection.is_whole
        counts_passes = run.has_equal_epochs or (is_whole and not run.joined and not (selection and selection.is_drawn))
        if counts_passes and not math.isclose(epochs, run.epochs):
            yield Problem("epochs", f"train holds {epochs:g} epochs, and the manifest says {run.epochs:g}")
        if selection and is_whole and any(draw.ledger != ledgers[draw.source] for draw in selection.draws):
            yield Problem("ledger", "the run's own ledger of a source differs from train's")


def check_ledger(manifest: Manifest, counts: Mapping[str, Counter[str]], census: Census) -> Iterator[Problem]:
    """The phases of a joined run cut differently, so its ledger can't be set against the distinct examples."""
    is_joined = bool(manifest.run and manifest.run.joined)
    for fault in (*_balances(manifest, counts), *(() if is_joined else _losses(manifest, census))):
        yield Problem("ledger", fault)


def _balances(manifest: Manifest, counts: Mapping[str, Counter[str]]) -> Iterator[str]:
    for name, split in manifest.splits.items():
        ledger, held = split.ledger, counts[name]
        if min(_numbers(dataclasses.asdict(ledger.flat()))) < 0:
            yield f"the ledger of {name} has a negative entry"
        if any(count.examples > count.tokens for count in (ledger.cut, ledger.split, *ledger.dropped.values())):
            yield f"the ledger of {name} has an entry with more examples than tokens"
        if ledger.records != (known := ledger.read.examples - ledger.extra_examples + sum(ledger.skipped.values())):
            yield f"the ledger of {name} has {ledger.records:,} records, and accounts for {known:,}"
        due = [(name, "", ledger.stored)]
        if manifest.run is None or manifest.run.has_equal_epochs:
            due.append((f"the first epoch of {name}", "first_", ledger.kept - ledger.unscheduled))
        for what, prefix, said in due:
            if (found := Count(held[f"{prefix}pieces"], held[f"{prefix}tokens"])) != said:
                yield f"{what} holds {_amount(found)}, and the ledger leaves {_amount(said)}"
                break
    whole = whole_ledger(manifest)
    if whole.held_out != whole.received and not (manifest.run and manifest.run.joined):
        yield f"the ledger holds out {_amount(whole.held_out)}, and validation received {_amount(whole.received)}"
    is_counted = all(entry.records is not None for entry in manifest.inputs)
    if is_counted and not manifest.part and not (manifest.run and manifest.run.joined):
        for noun, read in (("records", whole.records), ("examples", whole.read.examples)):
            if (listed := sum(getattr(entry, noun) or 0 for entry in manifest.inputs)) != read:
                yield f"the inputs are listed with {listed:,} {noun}, and the ledger read {read:,}"


def _losses(manifest: Manifest, census: Census) -> Iterator[str]:
    """A ledger can balance and still hide a loss, by understating what was read or by giving a loss the wrong name."""
    ledger = whole_ledger(manifest)
    ledger = dataclasses.replace(ledger, read=ledger.read + ledger.listed_again)
    gone, missing = ledger.all_dropped + left_out(ledger), ledger.read.examples - census.examples
    is_drawn = manifest.is_weighted or bool(manifest.run and manifest.run.selection and manifest.run.selection.is_drawn)
    if not 0 <= missing <= gone.examples:
        yield (
            f"the shards hold {census.examples:,} different examples, and the ledger says that "
            f"{ledger.read.examples:,} were read and {gone.examples:,} left out"
        )
    elif not missing <= ledger.read.tokens - census.full_tokens <= (ledger.read.tokens if missing else 0):
        yield f"the uncut examples have {census.full_tokens:,} tokens, and the ledger read {ledger.read.tokens:,}"
    elif manifest.history or (is_drawn and manifest.rows and manifest.rows.strategy == "concat"):
        # Different passes may hold different parts of an example.
        return
    elif not is_drawn and census.incomplete + missing > ledger.cut.examples + gone.examples:
        yield f"{census.incomplete:,} examples lack tokens, and the ledger says that {ledger.cut.examples:,} were cut"
    elif (lost := ledger.read.tokens - census.held_tokens) > (named := ledger.cut.tokens + gone.tokens):
        yield f"{lost:,} tokens are lost, and the ledger gives a reason for {named:,}"


def _numbers(value: Any) -> list[int]:
    return [number for item in value.values() for number in _numbers(item)] if isinstance(value, dict) else [value]


def _amount(count: Count) -> str:
    return f"{count.tokens:,} tokens in {count.examples:,} pieces"
