"""The store of an indexed or linked dataset. The two differ only in whose folder has the token files."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import files
from varprep.base.arrays import total
from varprep.errors import VarprepError
from varprep.model.contents import PlacedPieces, Split
from varprep.model.ledger import Count
from varprep.model.manifest import TRAIN, Manifest, Shard
from varprep.model.tokens import TokenBuffer, Tokens
from varprep.runtime import Executor
from varprep.runtime.resources import Resources
from varprep.store import provenance
from varprep.store.folder_store import FolderStore, ShardLoader
from varprep.store.indexed import plan
from varprep.store.indexed.token_files import open_tokens
from varprep.store.listed_files import versions_of
from varprep.store.numpy_rows import Columns
from varprep.store.row_sources import PlannedRows, RowSource
from varprep.targets.rendering import render

_MOST_PLANS = 16  # shards; each takes a few megabytes


class IndexedStore(FolderStore):
    opens_in_datasets = False

    @functools.cached_property
    def _tokens(self) -> Tokens:
        return open_tokens(self.location, self.manifest)

    def check_linked_files(self) -> None:
        self._tokens  # noqa: B018 (opening them checks)

    def _shard_with_tokens(self, split: str, shard: int) -> Iterator[Split]:
        yield self._read_plan(split, shard, with_provenance=True)

    def _read_plan(self, split: str, shard: int, *, with_provenance: bool) -> Split:
        stored = self.manifest.splits[split].shards[shard]
        parts = plan.read(self.location, self.manifest, stored, self._tokens, with_provenance=with_provenance)
        return provenance.as_split(parts, self._tokens, self.manifest)

    def rendering(self, split: str) -> RowSource:
        is_remote = self._tokens.is_remote or files.is_url(self.location)
        if not files.is_url(self.location):
            versions_of(self.location, [shard.data for shard in self.manifest.splits[split].shards])
        plan_of = functools.lru_cache(_MOST_PLANS)(functools.partial(self._read_plan, split, with_provenance=False))
        rows = PlannedRows(self.manifest, self.shard_starts(split), plan_of, is_remote=is_remote)
        return _ExplainedRows(rows, self._check_not_replaced)

    def _shard_loader(self, resources: Resources, tokens: bool) -> ShardLoader:
        return functools.partial(_load, self.location, dataclasses.replace(self.manifest, splits={}), self._tokens)

    def _split_of(self, placed: PlacedPieces, buffers: Sequence[TokenBuffer]) -> Split:
        return provenance.as_split([placed], self._tokens, self.manifest)

    def faults_beside_shards(self, executor: Executor) -> list[str]:
        manifest, faults = self.manifest, super().faults_beside_shards(executor)
        parts = (plan.read(self.location, manifest, shard, self._tokens) for shard in manifest.unscheduled)
        counts = [placed.pieces.count() for shard in parts for placed in shard]
        if counts and sum(counts, Count()) != manifest.splits[TRAIN].ledger.unscheduled:
            faults.append("the unscheduled pieces are not those that the ledger counts")
        return faults

    def as_rendered(
        self, shard: Shard, records: Iterator[pa.RecordBatch], origins: Iterator[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        manifest, path = self.manifest, files.join(self.location, shard.data.path)
        for placed, origin in plan.beside_provenance(path, manifest, self._tokens, records, origins):
            rows, entry = self._split_of(placed, []), 0
            for batch in rows.batches(unit=manifest.row_group):
                entries = total(np.maximum(batch.counts, 1))  # a row without pieces has one too
                yield render(batch, manifest), origin.slice(entry, entries)
                entry += entries


class _ExplainedRows:
    """All that `rows` reads has a checksum, so a replaced folder looks like damage. This tells them apart."""

    def __init__(self, rows: RowSource, check_not_replaced: Callable[[], None]) -> None:
        self._rows, self._check_not_replaced, self.is_remote = rows, check_not_replaced, rows.is_remote

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        try:
            return self._rows.read(spans)
        except VarprepError as error:
            if not isinstance(error, files.StoreError):
                self._check_not_replaced()
            raise


def _load(location: str, manifest: Manifest, tokens: Tokens, shard: Shard) -> tuple[PlacedPieces, list[TokenBuffer]]:
    return provenance.concatenate(plan.read(location, manifest, shard, tokens), manifest), []
