"""A dataset to look at, wherever it is. A folder is read only as far as it is asked for."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from varprep.base import files, large
from varprep.base.arrays import Ints
from varprep.base.large import stretches
from varprep.errors import VarprepError
from varprep.model.contents import Batch, Contents, Split
from varprep.model.ledger import Count
from varprep.model.manifest import TRAIN, Manifest, Shard, read_manifest
from varprep.model.privacy import public_manifest
from varprep.options.job import JobOptions
from varprep.pipeline.dataset import DatasetLike, loaded, resolve
from varprep.runtime import Result
from varprep.runtime.resources import Resources
from varprep.store.describe import describe
from varprep.store.indexed.plan import read_rows
from varprep.store.load import is_pipe, load, read_shard, tokenizer_files
from varprep.store.publish.output import inspecting
from varprep.store.stored import StoredRows

_NEARBY_TOKENS = 2**16
"""Rows this close to a wanted one are gathered with it."""
MEMORY = 512_000_000
"""Arrays that are large beside this go to scratch files. Looking at a dataset gains little from more."""


class Opened:
    def __init__(self, held: str | Contents, resources: Resources) -> None:
        self._held, self.resources = held, resources
        self.manifest = public_manifest(read_manifest(held) if isinstance(held, str) else describe(held))

    @cached_property
    def plan(self) -> Contents:
        """Every piece and its row, perhaps without tokens."""
        return load(self._held, self.resources, tokens=False) if isinstance(self._held, str) else self._held

    def map(self, split: str, function: Callable[[Split], Result]) -> Iterator[Result]:
        """The results for each part of a split in turn. A part is whole steps, with its pieces in stored order."""
        manifest, executor = self.manifest, self.resources.executor
        if not isinstance(self._held, str):
            whole = self._held.splits[split]
            yield from executor.map(lambda rows: function(whole.part(*rows)), _parts(manifest, split), ahead=2)
            return
        stored, facts, count = self._stored, manifest.splits[split], Count()
        stored.tokens  # noqa: B018 (a linked dataset whose tokens are gone is refused)

        def read(shard: Shard) -> tuple[Count, Result]:
            part = stored.pieces(shard)
            return part.pieces.count(), function(part)

        for held, result in executor.map(read, facts.shards, ahead=2):
            count += held
            yield result
        if count != (said := facts.ledger.stored):
            raise VarprepError(
                f"{files.redact(self._held)}: {split} holds {count.tokens:,} tokens in {count.examples:,} pieces, and "
                f"its ledger says {said.tokens:,} in {said.examples:,}. Build the dataset again."
            )

    def tokenizer_files(self) -> dict[str, bytes]:
        return tokenizer_files(self._held, self.manifest)

    def batches(self, split: str, rows: Ints) -> Iterator[tuple[Batch, Ints]]:
        """The batches that hold these ascending rows, each with their places in it."""
        for batch in self._around(split, rows):
            low, high = np.searchsorted(rows, [batch.first_row, batch.first_row + len(batch)])
            if high > low:
                yield batch, rows[low:high] - batch.first_row
            if high == len(rows):
                return

    def _around(self, split: str, rows: Ints) -> Iterator[Batch]:
        if not isinstance(self._held, str):
            for start, stop in _parts(self.manifest, split):
                if np.searchsorted(rows, start) < np.searchsorted(rows, stop):
                    yield from _nearby(self._held.splits[split].part(start, stop), rows)
            return
        for shard in self._stored.shards_with(split, rows):
            if self._stored.tokens is None:
                yield from read_shard(self._held, self.manifest, shard)
            else:
                yield from _nearby(read_rows(self._held, self.manifest, shard, self._stored.tokens), rows)

    @cached_property
    def _stored(self) -> StoredRows:
        assert isinstance(self._held, str)
        return StoredRows(self._held, self.manifest)


def _parts(manifest: Manifest, split: str) -> Iterator[tuple[int, int]]:
    """A split that has no shards, in stretches of whole steps with about a chunk of pieces."""
    facts, phases = manifest.splits[split], manifest.phases if split == TRAIN else ()
    for rows, step in [(phase.rows, phase.step_rows) for phase in phases] or [(range(facts.rows), 1)]:
        size = max(large.CHUNK * facts.rows // facts.pieces // step, 1) * step
        yield from ((start, min(start + size, rows.stop)) for start in rows[::size])


def _nearby(split: Split, rows: Ints) -> Iterator[Batch]:
    parts = stretches(split.cells, _NEARBY_TOKENS)
    for index in _holders(np.array([stop for _, stop in parts]), rows[rows >= split.first_row] - split.first_row):
        yield from split.batches(*parts[index])


def _holders(ends: Ints, rows: Ints) -> list[int]:
    return [int(index) for index in np.flatnonzero(np.diff(np.searchsorted(rows, ends), prepend=0))]


@contextlib.contextmanager
def opening(dataset: DatasetLike) -> Iterator[Opened]:
    held = resolve(dataset)
    with inspecting(JobOptions()) as resources, large.stored_in(resources.local_scratch, min(resources.memory, MEMORY)):
        yield Opened(loaded(held, resources) if isinstance(held, str) and is_pipe(held) else held, resources)
