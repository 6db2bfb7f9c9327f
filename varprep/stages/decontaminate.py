"""Drop the examples that hold a passage of a test set."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from varprep.base import digests, files, large, words
from varprep.base.arrays import Bools, Ints
from varprep.curate.against import Records, find_test_sets, read_test_sets
from varprep.curate.examples import Examples
from varprep.curate.passages import Passages, passages_of
from varprep.curate.scan import Scanner
from varprep.curate.spelling import Spelling
from varprep.model.contents import Contents
from varprep.model.ledger import CONTAMINATED
from varprep.model.local_folders import original_path
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.privacy import public_name
from varprep.options.curating import DecontaminateOptions
from varprep.read import Source
from varprep.runtime.resources import Resources
from varprep.transforms import removing

_SUSPICIOUS = 20
"""So many examples, and 1% of all, that hold one passage suggest that it is an instruction or a stock phrase."""


def check(manifest: Manifest, options: DecontaminateOptions) -> None:
    find_test_sets(options.against_paths)


def apply(contents: Contents, options: DecontaminateOptions, resources: Resources) -> Contents:
    sources = find_test_sets(options.against_paths)
    paths = [source.path for source in sources if source.path]
    removing.check_rejects(contents, options, resources, paths)
    records = read_test_sets(sources, options.against_column)
    passages = Passages.of(records.texts, options.words, Spelling.of(contents.attachments, markup=False))
    scanner = removing.scanner_for(contents, options, resources, records.digests)
    spelt = functools.lru_cache(1024)(lambda record: passages_of(records.texts[record], options.words))

    def described(record: int, passage: int) -> dict[str, Any]:
        file = public_name(sources[records.files[record]].name).encode(errors="replace").decode()
        return {"file": file, "line": records.lines[record], "passage": spelt(record)[passage]}

    def removed(examples: Examples, matches: Ints) -> removing.Removed:
        pieces, counts = examples.pieces_of(matches[:, 0])
        matched = np.repeat(matches[:, 1:], counts, axis=0)
        return removing.Removed(CONTAMINATED, pieces, lambda some: (described(*row) for row in matched[some].tolist()))

    is_found, removals, warnings = np.zeros(len(records.texts), bool), {}, []
    for name, split in contents.splits.items():
        examples = Examples.of(split.pieces, split.tokens)
        removing.check_longest(examples, contents.manifest, resources)
        # A test set may itself be the validation split.
        exempt = [] if name == TRAIN else _files_at(contents.manifest, paths)
        chosen = large.where(functools.partial(np.isin, test_elements=exempt, invert=True), examples.firsts.file)
        matches = _matches(name, examples, chosen, passages, scanner, is_found)
        removals[name] = [removed(examples, matches)]
        _, firsts, counts = np.unique(matches[:, 2], return_index=True, return_counts=True)
        if counts.max(initial=0) >= max(_SUSPICIOUS, len(examples) / 100):
            match = described(*matches[firsts[counts.argmax()], 1:].tolist())
            warnings.append(
                f"{counts.max():,} examples of {name} hold {match['passage']!r}, from {match['file']} line "
                f"{match['line']}. If that is not a test question, pass --against-column or raise --words."
            )
    remedy = "Check that --against is the test set, and name its questions with --against-column."
    return (
        removing.without(contents, removals, options, remedy)
        .noting(*_found_in_files(sources, records, is_found))
        .warning(*warnings)
        .replace(read_from=(*contents.read_from, *(os.path.abspath(p) for p in paths if not files.is_url(p))))
        .declaring(fingerprint=digests.of_values(contents.manifest.fingerprint, records.digests))
    )


def _files_at(manifest: Manifest, paths: Sequence[str]) -> list[int]:
    places = {os.path.realpath(files.redact(path)) for path in paths}
    # On another machine, an input is known only by its path from where `tokenize` ran.
    inputs = (original_path(entry) or entry.path for entry in manifest.inputs)
    return [file for file, path in enumerate(inputs) if path and os.path.realpath(path) in places]


def _matches(split: str, examples: Examples, chosen: Ints, passages: Passages, scanner: Scanner, found: Bools) -> Ints:
    """A row of `Passages` for each chosen example that has one, in order. Marks the records that were `found`."""
    matches = [np.zeros((0, 3), np.int64)]
    for scanned in scanner.scan(f"searching {split}", passages, examples, chosen):
        rows = scanned.load()
        found[rows[:, 1]] = True
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
        rows[:, 0] = chosen[scanned.chosen[rows[:, 0]]]
        matches.append(rows)
    joined = np.concatenate(matches)
    return np.asarray(joined[np.argsort(joined[:, 0])])


def _found_in_files(sources: Sequence[Source], records: Records, is_found: Bools) -> list[str]:
    counts = zip(np.bincount(records.files, is_found).tolist(), np.bincount(records.files).tolist(), strict=True)
    return [
        f"{source.name}: found {int(found):,} of {words.counted(count, 'test record')}"
        for source, (found, count) in zip(sources, counts, strict=True)
    ]
