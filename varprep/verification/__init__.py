"""`verify`: reads a dataset's files themselves, and takes nothing that its writer says on trust."""

from typing import Any

import numpy as np

from varprep.base import files, words
from varprep.errors import UsageError
from varprep.model.contents import TOKENIZER_FOLDER
from varprep.model.manifest import MANIFEST, TRAIN
from varprep.options.function import public
from varprep.options.job import JobOptions
from varprep.options.verify import VerifyOptions
from varprep.pipeline.dataset import Dataset, DatasetLike, store_of
from varprep.runtime.resources import Resources
from varprep.store.folder_store import FolderStore
from varprep.store.manifest_file import ManifestError
from varprep.store.open_store import open_folder
from varprep.store.publish.output import read_only_resources
from varprep.store.store import Store
from varprep.verification import accounts, gates, other_files, vocabulary
from varprep.verification.all_shards import check_shards
from varprep.verification.image_checks import check_images
from varprep.verification.one_shard import tasks_of
from varprep.verification.planning import check_planning, unchecked_promises
from varprep.verification.problems import Problem
from varprep.verification.rejoined_examples import check_examples, in_both_splits
from varprep.verification.result import result_of
from varprep.verification.shared_prompts import prompts_in_both_splits
from varprep.verification.split_examples import Rereader


def _verify(dataset: DatasetLike, options: VerifyOptions) -> dict[str, Any]:
    expected = vocabulary.vocabulary_of(str(options.tokenizer)) if options.tokenizer else None
    shared = JobOptions(
        workers=options.workers, memory=options.memory, temp_dir=options.temp_dir, scheduler=options.scheduler
    )
    with read_only_resources(shared) as resources:
        try:
            store = _in_a_folder(store_of(dataset, resources, may_miscount=True), resources)
            list(store.manifest.inputs)  # reads any file that lists them
        except ManifestError as error:
            return result_of([Problem("manifest", str(error).rstrip("."))], None, {})
        manifest = store.manifest
        if fault := other_files.manifest_fault(manifest):
            return result_of([Problem("manifest", f"{MANIFEST} is damaged: {fault}")], None, {})
        if manifest.part and options.source:
            raise UsageError("--source compares whole files, and this is one --part of them. Verify their `join`.")
        problems, measured = _check(store, expected, options, resources)
    return result_of(problems, manifest, measured)


def _in_a_folder(store: Store, resources: Resources) -> FolderStore:
    """A pipe or a stage's result has no files to check yet, so it is saved to scratch space."""
    if isinstance(store, FolderStore):
        return store
    path = files.join(resources.scratch, "dataset")
    Dataset(store.load(resources)).save(path, workers=resources.workers, memory=resources.memory, quiet=True)
    return open_folder(path)


def _check(
    store: FolderStore, expected: list[str] | None, options: VerifyOptions, resources: Resources
) -> tuple[list[Problem], dict[str, Any]]:
    """Each round of checks relies on those before it, and is left out once one of them has failed."""
    location, manifest = store.location, store.manifest
    others, problems = other_files.read_other_files(location, manifest)
    problems += other_files.check_loaders(store, others)
    tokenizer = vocabulary.tokenizer_files(others)
    if (tokens := vocabulary.stored_vocabulary(manifest.tokenizer, tokenizer)) is None:
        problems.append(Problem("tokenizer", f"{TOKENIZER_FOLDER} doesn't hold the tokenizer that the manifest names"))
    elif not problems:
        problems += vocabulary.check_special_ids(manifest.tokenizer, tokens, tokenizer)
    if tokens is not None and expected is not None:
        problems += vocabulary.check_vocabulary(manifest.tokenizer, tokens, str(options.tokenizer), expected)
    read = check_shards(store, resources)
    if read.problems:
        return problems + read.problems, {}

    found, train = read.found.finish(), read.counts[TRAIN]
    shard_ends = np.cumsum([task.shard.rows for task in tasks_of(manifest)])
    rereader = Rereader(shard_ends, read.ids_files, resources.executor)
    census, unsound = check_examples(
        found, train["rows"], rereader, is_joined=bool(manifest.run and manifest.run.joined)
    )
    unsound += accounts.check_figures(manifest, read.counts, read.source_tokens)
    unsound += accounts.check_ledger(manifest, read.counts, census)
    if not unsound:
        unsound += check_planning(store, resources)
    if unsound:
        return problems + unsound, {}

    undecodable, images = check_images(store.images, found.pieces, resources) if manifest.images else ([], 0)
    problems += undecodable
    shares = gates.shares(manifest, train, census)
    problems += gates.check_shares(shares, manifest, options)
    problems += gates.check_expected(manifest, int(found.pieces.longest_sequence.max()), options)
    splits = {
        name: {"shards": len(manifest.splits[name].shards), **{figure: counts[figure] for figure in accounts.FIGURES}}
        for name, counts in read.counts.items()
    }
    measured: dict[str, Any] = {"splits": splits, "steps": manifest.run and manifest.run.steps}
    measured |= gates.reported(shares, manifest)
    measured["images"] = images
    measured["unchecked"] = unchecked_promises(manifest)
    measured["in_both_splits"] = in_both_splits(found, found.pieces.hash, train["rows"])
    measured["prompts_in_both_splits"] = prompts_in_both_splits(store, resources)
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
