"""`verify`: reads a dataset's files themselves, and takes nothing that its writer says on trust."""

import dataclasses
import os
from typing import Any

import numpy as np

from varprep.base import files, words
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import TOKENIZER_FOLDER
from varprep.model.manifest import MANIFEST, TRAIN, Manifest, read_manifest
from varprep.options.function import public
from varprep.options.job import JobOptions
from varprep.options.verify import VerifyOptions
from varprep.pipeline.dataset import Dataset, DatasetLike, resolve
from varprep.runtime.resources import Resources
from varprep.store.load import is_pipe
from varprep.store.publish.output import inspecting
from varprep.verification import accounts, folder, gates, vocabulary
from varprep.verification.divided import Rereader
from varprep.verification.examples import check_examples, in_both_splits
from varprep.verification.planning import check_planning, unchecked_promises
from varprep.verification.problems import Problem
from varprep.verification.result import result_of
from varprep.verification.shards import tasks_of
from varprep.verification.walk import walk


def _verify(dataset: DatasetLike, options: VerifyOptions) -> dict[str, Any]:
    expected = vocabulary.vocabulary_of(str(options.tokenizer)) if options.tokenizer else None
    shared = JobOptions(
        workers=options.workers, memory=options.memory, temp_dir=options.temp_dir, scheduler=options.scheduler
    )
    with inspecting(shared) as resources:
        location = _folder_of(dataset, resources)
        try:
            manifest = read_manifest(location)
            manifest = dataclasses.replace(manifest, inputs=tuple(manifest.inputs))  # reads any list of them
        except VarprepError as error:
            if files.size(files.join(location, MANIFEST)) is None:
                raise
            return result_of([Problem("manifest", str(error).rstrip("."))], None, {})
        if fault := folder.nonsense(manifest):
            return result_of([Problem("manifest", f"{MANIFEST} is damaged: {fault}")], None, {})
        if manifest.part and options.source:
            raise UsageError("--source compares whole files, and this is one --part of them. Verify their `join`.")
        problems, measured = _check(location, manifest, expected, options, resources)
    return result_of(problems, manifest, measured)


def _folder_of(dataset: DatasetLike, resources: Resources) -> str:
    """A pipe or a plan has no shards yet, so it is saved to scratch space."""
    given = resolve(dataset)
    if isinstance(given, str) and not is_pipe(given):
        return given if files.is_url(given) or not os.path.isdir(given) else os.path.abspath(given)
    unsaved = dataset if isinstance(dataset, Dataset) else Dataset(given)
    return os.fspath(
        unsaved.save(
            files.join(resources.scratch, "dataset"), workers=resources.workers, memory=resources.memory, quiet=True
        )
    )


def _check(
    location: str, manifest: Manifest, expected: list[str] | None, options: VerifyOptions, resources: Resources
) -> tuple[list[Problem], dict[str, Any]]:
    """Each round of checks relies on those before it, and is left out once one of them has failed."""
    others, problems = folder.read_others(location, manifest)
    problems += folder.check_loaders(location, manifest, others)
    tokenizer = vocabulary.tokenizer_files(others)
    if (tokens := vocabulary.stored_vocabulary(manifest.tokenizer, tokenizer)) is None:
        problems.append(Problem("tokenizer", f"{TOKENIZER_FOLDER} doesn't hold the tokenizer that the manifest names"))
    elif not problems:
        problems += vocabulary.check_special_ids(manifest.tokenizer, tokens, tokenizer)
    if tokens is not None and expected is not None:
        problems += vocabulary.check_vocabulary(manifest.tokenizer, tokens, str(options.tokenizer), expected)
    read = walk(location, manifest, resources)
    if read.problems:
        return problems + read.problems, {}

    found, train = read.found.finish(), read.counts[TRAIN]
    shard_ends = np.cumsum([task.shard.rows for task in tasks_of(manifest)])
    rereader = Rereader(shard_ends, read.kept_at, resources.executor)
    census, unsound = check_examples(
        found, train["rows"], rereader, is_joined=bool(manifest.run and manifest.run.joined)
    )
    unsound += accounts.check_figures(manifest, read.counts, read.source_tokens)
    unsound += accounts.check_ledger(manifest, read.counts, census)
    if not unsound:
        unsound += check_planning(location, manifest, resources)
    if unsound:
        return problems + unsound, {}

    shares = gates.shares(manifest, train, census)
    problems += gates.check_shares(shares, manifest, options)
    problems += gates.check_expected(manifest, int(found.pieces.longest_sequence.max()), options)
    splits = {
        name: {"shards": len(manifest.splits[name].shards), **{figure: counts[figure] for figure in accounts.FIGURES}}
        for name, counts in read.counts.items()
    }
    measured: dict[str, Any] = {"splits": splits, "steps": manifest.run and manifest.run.steps}
    measured |= {name: share.fraction for name, share in shares.items()}
    measured["unchecked"] = unchecked_promises(manifest)
    measured["in_both_splits"] = in_both_splits(found, train["rows"])
    if (leaked := measured["in_both_splits"]) and manifest.run:
        remedy = "Plan the run again, which leaves them out of train"
        problems.append(
            Problem("validation", f"the run trains {words.counted(leaked, 'validation example')}. {remedy}")
        )
    if options.source and tokens:
        from varprep.verification.source import check_source

        measured["source"], differences = check_source(location, manifest, found, tokenizer, options, resources)
        problems += differences
    return problems, measured


verify = public("verify", VerifyOptions, _verify)
