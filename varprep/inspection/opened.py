"""A dataset to look at, wherever it is. A folder is read only as far as it is asked for."""

import contextlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from varprep.base.arrays import Ints, ends_of
from varprep.data.contents import Batch, Contents, Split, stretches
from varprep.data.manifest import read_manifest
from varprep.data.tokens import Tokens
from varprep.dataset import DatasetLike, resolve
from varprep.formats.describe import describe
from varprep.formats.indexed.plan import read_rows
from varprep.formats.indexed.store import open_store
from varprep.formats.load import is_pipe, load, read_shard, tokenizer_files
from varprep.options.job import JobOptions
from varprep.publish.output import inspecting
from varprep.runtime.resources import Resources

_NEARBY_TOKENS = 2**16
"""Rows this close to a wanted one are gathered with it."""


class Opened:
    def __init__(self, held: str | Contents, resources: Resources) -> None:
        self._held, self.resources = held, resources
        self.manifest = read_manifest(held) if isinstance(held, str) else describe(held)

    @cached_property
    def plan(self) -> Contents:
        """Every piece and its row, perhaps without tokens."""
        return load(self._held, self.resources, tokens=False) if isinstance(self._held, str) else self._held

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
            yield from _nearby(self._held.splits[split], rows)
            return
        shards = self.manifest.splits[split].shards
        for index in _holders(ends_of(np.array([shard.rows for shard in shards])), rows):
            if self._store is None:
                yield from read_shard(self._held, self.manifest, shards[index])
            else:
                yield from _nearby(read_rows(self._held, self.manifest, shards[index], self._store), rows)

    @cached_property
    def _store(self) -> Tokens | None:
        assert isinstance(self._held, str)
        return open_store(self._held, self.manifest) if self.manifest.token_files else None


def _nearby(split: Split, rows: Ints) -> Iterator[Batch]:
    parts = stretches(split.cells, _NEARBY_TOKENS)
    for index in _holders(np.array([stop for _, stop in parts]), rows[rows >= split.first_row] - split.first_row):
        yield from split.batches(*parts[index])


def _holders(ends: Ints, rows: Ints) -> list[int]:
    return [int(index) for index in np.flatnonzero(np.diff(np.searchsorted(rows, ends), prepend=0))]


@contextlib.contextmanager
def opening(dataset: DatasetLike) -> Iterator[Opened]:
    held = resolve(dataset)
    with inspecting(JobOptions()) as resources:
        yield Opened(load(held, resources) if isinstance(held, str) and is_pipe(held) else held, resources)
