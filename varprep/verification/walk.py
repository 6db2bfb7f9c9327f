"""Reads every shard, and gathers what the checks across shards need."""

import contextlib
import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from varprep.base import files, large
from varprep.base.arrays import total
from varprep.model.manifest import TRAIN, Manifest
from varprep.runtime.resources import Resources
from varprep.verification import waiting
from varprep.verification.epochs import Epochs
from varprep.verification.found import GrowingFound
from varprep.verification.planned import check_store
from varprep.verification.problems import Problem
from varprep.verification.shards import Reading, ShardReader, tasks_of

_MOST_BAD_SHARDS = 20
_SHORT_PIECE = 300  # tokens, under which hashing piece by piece in Python is most of the work


@dataclass
class Walk:
    """What reading all shards found. If there are `problems`, the other fields are incomplete."""

    counts: dict[str, Counter[str]]
    problems: list[Problem] = field(default_factory=list)
    source_tokens: Counter[int] = field(default_factory=Counter)
    found: GrowingFound = field(default_factory=GrowingFound)
    kept_at: list[str] = field(default_factory=list)

    def add(self, split: str, reading: Reading) -> None:
        self.counts[split].update(reading.counts)
        for found in reading.found:
            self.counts[split].update(first_pieces=len(found.pieces), first_tokens=total(found.pieces.length))
            self.found.append(found)
        if split == TRAIN:
            self.source_tokens.update(reading.source_tokens)
        self.kept_at.append(reading.kept_at or "")


def walk(folder: str, manifest: Manifest, resources: Resources) -> Walk:
    tasks, train = tasks_of(manifest), manifest.splits[TRAIN]
    tokens, problems = check_store(folder, manifest, resources)
    if problems:
        return Walk({}, problems)
    scratch = resources.scratch if manifest.compression or files.is_url(folder) or tokens else None
    is_small = large.fits(8 * sum(split.pieces for split in manifest.splits.values()))
    head = dataclasses.replace(manifest, splits={})
    reader = ShardReader(folder, head, scratch, tokens, None if is_small else resources.scratch)
    results = resources.executor.map(reader, tasks, holds_gil=train.tokens < _SHORT_PIECE * train.pieces)
    done = Walk({name: Counter() for name in manifest.splits})
    epochs = (
        Epochs(manifest.run, train.ledger.kept.examples) if manifest.run and manifest.run.has_equal_epochs else None
    )
    rows = sum(task.shard.rows for task in tasks)
    with contextlib.closing(results), resources.progress("verifying", rows, "row") as advance:
        for task, reading in zip(tasks, results, strict=True):
            if reading.waits_at:
                reading.found, reading.visits = waiting.take(reading.waits_at)
            problem = reading.problem
            if epochs and not problem and not done.problems:
                problem = next(filter(None, map(epochs.add, reading.visits)), None)
            if problem:
                done.problems.append(problem)
            elif not done.problems:
                done.add(task.split, reading)
            if len(done.problems) == _MOST_BAD_SHARDS:
                break
            advance(task.shard.rows)
    if epochs and not done.problems and (problem := epochs.finish()):
        done.problems.append(problem)
    return done
