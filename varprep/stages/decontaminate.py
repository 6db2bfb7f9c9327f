"""Drop the examples that hold a passage of a test set."""

import functools
import os
from collections.abc import Sequence

import numpy as np

from varprep.base import digests, files
from varprep.base.arrays import Ints
from varprep.curate.evaluation_records import read_test_sets
from varprep.curate.evaluation_sets import EvaluationSets
from varprep.curate.example_text import TextReader
from varprep.curate.passage_search import PassageSearch
from varprep.curate.scan import Scanner
from varprep.curate.stems import stems_of
from varprep.curate.whole_examples import WholeExamples
from varprep.model.contents import Contents
from varprep.model.ledger import CONTAMINATED
from varprep.model.local_folders import original_path
from varprep.model.manifest import TRAIN, Manifest
from varprep.options.curating import DecontaminateOptions
from varprep.read import IdRange, find_inputs
from varprep.runtime.resources import Resources
from varprep.transforms import removing

_SUSPICIOUS = 20
"""So many examples, and 1% of all, that hold one passage suggest that it is an instruction or a stock phrase."""


def check(manifest: Manifest, options: DecontaminateOptions) -> None:
    find_inputs(options.against_paths, options.reading)


def apply(contents: Contents, options: DecontaminateOptions, resources: Resources) -> Contents:
    tokenizer = contents.manifest.tokenizer
    inputs = find_inputs(options.against_paths, options.reading)
    inputs = inputs.with_vocabulary(IdRange(tokenizer.vocab_size, tokenizer.eos_id))
    paths = [source.path for source in inputs.train if source.path]
    removing.check_rejects(contents, options, resources, paths)
    reader = TextReader.of(contents)
    tests = EvaluationSets.of(read_test_sets(inputs.train, options, reader.token_bytes), options.words)
    stems = stems_of([record for file in tests.files for record in file.records])
    search = PassageSearch.of(tests.passages, stems, reader)
    scanner = removing.scanner_for(contents, options, resources, tests.digests)

    def removed(examples: WholeExamples, matches: Ints) -> removing.Removed:
        pieces, counts = examples.pieces_of(matches[:, 0])
        passages = np.repeat(matches[:, 1], counts)
        return removing.Removed(CONTAMINATED, pieces, lambda some: map(described, passages[some].tolist()))

    described = functools.lru_cache(4096)(tests.described)
    found: list[Ints] = []
    removals, warnings = {}, []
    for name, split in contents.splits.items():
        examples = WholeExamples.of(split.pieces, split.tokens)
        # A test set may itself be the validation split.
        exempt = [] if name == TRAIN else _files_at(contents.manifest, paths)
        chosen = np.flatnonzero(~np.isin(examples.firsts.file, exempt))
        matches = _matches(name, examples, chosen, search, scanner, found)
        removals[name] = [removed(examples, matches)]
        passages, counts = np.unique(matches[:, 1], return_counts=True)
        if counts.max(initial=0) >= max(_SUSPICIOUS, len(examples) / 100):
            match = described(int(passages[counts.argmax()]))
            warnings.append(
                f"{counts.max():,} examples of {name} hold {match['passage']!r}, from {match['file']} line "
                f"{match['line']}. If that is not a test question, pass --against-column or raise --words."
            )
    remedy = "Check that --against is the test set, and name its questions with --against-column."
    return (
        removing.remove_examples(contents, removals, options, remedy)
        .with_message(*inputs.notes, *tests.summary(np.concatenate([np.zeros(0, np.int64), *found])))
        .with_warning(*warnings)
        .replace(read_from=(*contents.read_from, *(os.path.abspath(p) for p in paths if not files.is_url(p))))
        .with_manifest(fingerprint=digests.of_values(contents.manifest.fingerprint, tests.digests))
    )


def _files_at(manifest: Manifest, paths: Sequence[str]) -> list[int]:
    places = {os.path.realpath(files.redact(path)) for path in paths}
    # On another machine, an input is known only by its path from where `tokenize` ran.
    inputs = (original_path(entry) or entry.path for entry in manifest.inputs)
    return [file for file, path in enumerate(inputs) if path and os.path.realpath(path) in places]


def _matches(
    split: str, examples: WholeExamples, chosen: Ints, search: PassageSearch, scanner: Scanner, found: list[Ints]
) -> Ints:
    """A row of `search` for each chosen example that has one, in order. Adds every row's passage to `found`."""
    matches = [np.zeros((0, 2), np.int64)]
    for scanned in scanner.scan(f"searching {split}", search, examples, chosen):
        rows = scanned.load()
        found.append(np.unique(rows[:, 1]))
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
        rows[:, 0] = chosen[scanned.chosen[rows[:, 0]]]
        matches.append(rows)
    joined = np.concatenate(matches)
    return np.asarray(joined[np.argsort(joined[:, 0])])
