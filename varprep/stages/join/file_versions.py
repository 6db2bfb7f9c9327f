"""A file that several datasets hold, as it was or after it grew. Each dataset adds only the records that are new."""

import collections
import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from varprep.base.arrays import Bools, Ints, span_indexes
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.contents import SKIPPED_FILE, Contents
from varprep.model.grown_files import examples_digests, with_example_digests
from varprep.model.ledger import HARMLESS, Ledger
from varprep.model.manifest import InputFile, Manifest
from varprep.model.pieces import Pieces

_REMEDY = "Tokenize only the new files, or use the later dataset alone."


@frozen
class FileVersion:
    dataset: int
    file: int
    entry: InputFile = dataclasses.field(compare=False)


def is_raw(manifest: Manifest) -> bool:
    """Whether its examples are all that were read, in that order."""
    return all(stage.name in ("tokenize", "join") for stage in manifest.stages)


def name_of(dataset: Contents) -> str:
    return dataset.location or dataset.manifest.sources[0].name


def earlier_versions(datasets: Sequence[Contents]) -> dict[FileVersion, FileVersion]:
    """For each file that begins with the examples of another dataset's file, that file."""
    versions = [
        FileVersion(number, file, entry)
        for number, dataset in enumerate(datasets)
        for file, entry in enumerate(_with_digests(dataset))
    ]
    _check_undigested(datasets, versions)
    latest = collections.defaultdict[str, list[FileVersion]](list)
    found = {}
    for version in sorted(versions, key=lambda version: version.entry.examples or 0):
        prefixes = version.entry.prefixes
        shorter = [v for prefix in prefixes for v in latest.get(prefix, ()) if v.dataset != version.dataset]
        if shorter:
            found[version] = max(shorter, key=lambda v: (v.entry.name == version.entry.name, v.entry.examples))
            latest[found[version].entry.prefixes[-1]].remove(found[version])
        if prefixes:
            latest[prefixes[-1]].append(version)
    return found


def _with_digests(dataset: Contents) -> Sequence[InputFile]:
    """Formats 1 and 2 don't record them, nor how many records each file has."""
    inputs, splits = dataset.manifest.inputs, dataset.splits
    if any(entry.prefixes for entry in inputs) or not is_raw(dataset.manifest):
        return inputs
    file_counts, counted = collections.Counter(entry.split for entry in inputs), []
    for entry in with_example_digests(inputs, [split.pieces for split in splits.values()]):
        ledger = splits[entry.split].ledger
        if file_counts[entry.split] == 1:
            entry = dataclasses.replace(entry, records=ledger.records)
        elif not ledger.skipped:
            entry = dataclasses.replace(entry, records=entry.examples)
        counted.append(entry)
    return counted


def _check_undigested(datasets: Sequence[Contents], versions: Sequence[FileVersion]) -> None:
    """A curated store of format 1 or 2 can't show which records it has read, so its files' names must tell."""
    undigested = {version.entry.name: version for version in versions if version.entry.examples is None}
    for version in versions:
        old = undigested.get(version.entry.name, version)
        if old.dataset != version.dataset and np.isin(_hashes(datasets, old), _hashes(datasets, version)).any():
            raise VarprepError(f"{_both(datasets, old, version)}, which would be trained twice. {_REMEDY}")


def _hashes(datasets: Sequence[Contents], version: FileVersion) -> Ints:
    tables = [split.pieces for split in datasets[version.dataset].splits.values()]
    return Pieces.join(table.only("hash").filter(table.file == version.file) for table in tables).hash


def _both(datasets: Sequence[Contents], old: FileVersion, new: FileVersion) -> str:
    return (
        f"{new.entry.name} in {name_of(datasets[new.dataset])} has records of {old.entry.name} in "
        f"{name_of(datasets[old.dataset])}"
    )


def only_new_records(datasets: Sequence[Contents], number: int, earlier: dict[FileVersion, FileVersion]) -> Contents:
    """One of the datasets, without the records that the earlier versions of its files have."""
    dataset, own = datasets[number], {new: old for new, old in earlier.items() if new.dataset == number}
    if not own:
        return dataset
    known = np.zeros(len(dataset.manifest.inputs), np.int64)
    for new, old in own.items():
        if not is_raw(dataset.manifest):
            raise VarprepError(
                f"{_both(datasets, old, new)}. Give `join` what `tokenize` made of it, and curate the result."
            )
        if old.entry.split != new.entry.split or old.entry.records is None:
            raise VarprepError(f"{_both(datasets, old, new)}, which would be used twice. {_REMEDY}")
        known[new.file] = old.entry.examples or 0
    bad = [json.loads(line) for line in dataset.attachments.get(SKIPPED_FILE, b"").splitlines()]
    last_lines = {new.entry.name: old.entry.lines or 0 for new, old in own.items()}
    was_listed = [entry["line"] <= last_lines.get(entry["file"], 0) for entry in bad]
    split_of = {entry.name: entry.split for entry in dataset.manifest.inputs}
    splits, examples = {}, 0
    for name, split in dataset.splits.items():
        is_known = _among_first(split.pieces, known)
        repeated = split.pieces.filter(is_known)
        versions = {new: old for new, old in own.items() if new.entry.split == name}
        _check_unchanged(datasets, repeated, versions)
        reasons = [e["reason"] for e, old in zip(bad, was_listed, strict=True) if old and split_of[e["file"]] == name]
        records = sum(old.entry.records or 0 for old in versions.values())
        pieces = split.pieces.filter(~is_known)
        splits[name] = split.replace(
            pieces=pieces.replace(example=pieces.indexes() + examples),
            ledger=split.ledger - _ledger_of(repeated, records, reasons, split.ledger),
        )
        examples += len(pieces)
    if not examples:
        holder = datasets[next(iter(own.values())).dataset]
        raise VarprepError(f"{name_of(dataset)} adds nothing, since {name_of(holder)} has its records. Leave it out.")
    new_bad = "".join(json.dumps(entry) + "\n" for entry, old in zip(bad, was_listed, strict=True) if not old)
    return dataset.replace(splits=splits, attachments={**dataset.attachments, SKIPPED_FILE: new_bad.encode()})


def _among_first(examples: Pieces, counts: Ints) -> Bools:
    """Whether each example is among the first `counts` of its file."""
    seen = np.zeros(len(counts), np.int64)

    def is_early(some: Pieces) -> Bools:
        sizes, places = np.bincount(some.file, minlength=len(counts)), np.empty(len(some), np.int64)
        places[np.argsort(some.file, kind="stable")] = span_indexes(seen, sizes)
        seen[:] += sizes
        return np.asarray(places < counts[some.file])

    return examples.compute(is_early)


def _check_unchanged(datasets: Sequence[Contents], repeated: Pieces, versions: dict[FileVersion, FileVersion]) -> None:
    found = examples_digests(repeated, max((new.file for new in versions), default=0) + 1)
    for new, old in versions.items():
        if found[new.file] != old.entry.examples_digest:
            raise VarprepError(
                f"{_both(datasets, old, new)}, but has not only grown: among its first {old.entry.examples:,} "
                f"examples, some differ. {_REMEDY}"
            )


def _ledger_of(examples: Pieces, records: int, bad_reasons: Sequence[str], whole: Ledger) -> Ledger:
    """The part of a `whole` ledger that so many records make up, which gave these examples."""
    later = examples.counts(examples.sibling > 0)
    own = {}
    for source, count in examples.counts().items():
        extra = later[source].examples if source in later else 0
        own[source] = Ledger(records=count.examples - extra, read=count, extra_examples=extra)
    ledger = Ledger.of_sources(own)
    left = records - ledger.records
    skipped = collections.Counter(bad_reasons[:left])
    for reason in (*HARMLESS, *whole.skipped):  # only bad records are listed, so the others' reasons are not known
        skipped[reason] += min(whole.skipped.get(reason, 0) - skipped[reason], left - skipped.total())
    return ledger + Ledger(records=skipped.total(), skipped=dict(skipped))
