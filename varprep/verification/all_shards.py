"""Reads every shard, and gathers what the checks across shards need."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from varprep.base import files, large
from varprep.base.arrays import total
from varprep.errors import VarprepError
from varprep.model.manifest import TRAIN
from varprep.runtime.resources import Resources
from varprep.store.folder_store import FolderStore
from varprep.verification.epochs import Epochs
from varprep.verification.found import GrowingFound
from varprep.verification.one_shard import ShardChecker, ShardResult, tasks_of
from varprep.verification.problems import Problem

_MOST_BAD_SHARDS = 20
_SHORT_PIECE = 300  # tokens, under which hashing piece by piece in Python is most of the work


@dataclass
class AllShards:
    """What reading all shards found. If there are `problems`, the other fields are incomplete."""

    counts: dict[str, Counter[str]]
    problems: list[Problem] = field(default_factory=list)
    source_tokens: Counter[int] = field(default_factory=Counter)
    found: GrowingFound = field(default_factory=GrowingFound)
    ids_files: list[str] = field(default_factory=list)

    def add(self, split: str, result: ShardResult) -> None:
        self.counts[split].update(result.counts)
        for found in result.found:
            self.counts[split].update(first_pieces=len(found.pieces), first_tokens=total(found.pieces.length))
            self.found.append(found)
        if split == TRAIN:
            self.source_tokens.update(result.source_tokens)
        self.ids_files.append(result.ids_file or "")


def check_shards(store: FolderStore, resources: Resources) -> AllShards:
    if problems := _check_beside_shards(store, resources):
        return AllShards({}, problems)
    manifest = store.manifest
    tasks, train = tasks_of(manifest), manifest.splits[TRAIN]
    is_small = large.fits(8 * sum(split.pieces for split in manifest.splits.values()))
    has_ids_in_place = store.is_mapped and not manifest.has_trees
    checker = ShardChecker(
        store, None if has_ids_in_place else resources.scratch, None if is_small else resources.scratch
    )
    results = resources.executor.map(checker, tasks, holds_gil=train.tokens < _SHORT_PIECE * train.pieces)
    done = AllShards({name: Counter() for name in manifest.splits})
    epochs = (
        Epochs(manifest.run, train.ledger.kept.examples) if manifest.run and manifest.run.has_equal_epochs else None
    )
    rows = sum(task.shard.rows for task in tasks)
    with contextlib.closing(results), resources.progress("verifying", rows, "row") as advance:
        for task, result in zip(tasks, results, strict=True):
            result.take_findings()
            problem = result.problem
            if epochs and not problem and not done.problems:
                problem = next(filter(None, map(epochs.add, result.visits)), None)
            if problem:
                done.problems.append(problem)
            elif not done.problems:
                done.add(task.split, result)
            if len(done.problems) == _MOST_BAD_SHARDS:
                break
            advance(task.shard.rows)
    if epochs and not done.problems and (problem := epochs.finish()):
        done.problems.append(problem)
    return done


def _check_beside_shards(store: FolderStore, resources: Resources) -> list[Problem]:
    try:
        return [Problem("checksum", fault) for fault in store.faults_beside_shards(resources.executor)]
    except files.StoreError:
        raise
    except VarprepError as error:
        return [Problem("files", str(error).rstrip("."))]
