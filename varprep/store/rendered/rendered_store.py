"""The store of rendered rows. Their tokens are taken back out of the target's columns."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from varprep.base import digests, files
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.channels import TRAINED
from varprep.model.contents import PlacedPieces, Split
from varprep.model.manifest import Manifest, Shard
from varprep.model.tokens import (
    ScratchTokens,
    TokenArrays,
    TokenBuffer,
    Tokens,
    bytes_per_token,
    hold_in_memory,
    write_buffer,
)
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources
from varprep.store import provenance
from varprep.store.folder_store import FolderStore, ShardLoader
from varprep.store.listed_files import damage_error, read_listed, versions_of
from varprep.store.rendered.mapped_rows import MappedRows
from varprep.store.row_sources import RowSource
from varprep.targets.rendering import invert
from varprep.version import __version__


class RenderedStore(FolderStore):
    opens_in_datasets = True

    def _shard_with_tokens(self, split: str, shard: int) -> Iterator[Split]:
        for placed, tokens in _read_as_pieces(self.location, self.manifest, self.manifest.splits[split].shards[shard]):
            yield self._split_of(placed, [tokens])

    def rendering(self, split: str) -> RowSource:
        shards = self.manifest.splits[split].shards
        if split not in self._versions:
            self._versions[split] = versions_of(self.location, [shard.data for shard in shards])
            self._check_not_replaced()
        if not files.is_url(self.location):
            return MappedRows(self.location, self.manifest, shards, self._versions[split])
        from varprep.store.rendered.remote_rows import RemoteRows  # which is slow to import

        return RemoteRows(self.location, self.manifest, shards, self._versions[split])

    @cached_property
    def _versions(self) -> dict[str, list[Any]]:
        """Which files each split's shards were when it was first opened. A pickled store keeps this."""
        return {}

    def _shard_loader(self, resources: Resources, tokens: bool) -> ShardLoader:
        manifest = self.manifest
        count = sum(split.tokens for split in manifest.splits.values()) if tokens else 0
        fits = resources.token_memory.reserve(count * bytes_per_token(manifest.channels))
        return _RenderedShardLoader(
            self.location, dataclasses.replace(manifest, splits={}), None if fits else resources.scratch, tokens
        )

    def _split_of(self, placed: PlacedPieces, buffers: Sequence[TokenBuffer]) -> Split:
        return provenance.as_split_in_order(placed, Tokens(buffers, self.manifest.channels), self.manifest)

    def as_rendered(
        self, shard: Shard, records: Iterator[pa.RecordBatch], origins: Iterator[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        for record, origin in itertools.zip_longest(records, origins):
            if record is None or origin is None:
                raise VarprepError("the shard and its provenance end at different rows")
            yield record, origin


def _read_as_pieces(location: str, manifest: Manifest, shard: Shard) -> Iterator[tuple[PlacedPieces, TokenArrays]]:
    """A shard as the pieces that it was rendered from."""
    records, tables = (read_listed(location, file).batches() for file in (shard.data, shard.provenance))
    try:
        for record, table in zip(records, tables, strict=True):
            placed = provenance.from_arrow(table, manifest, None if manifest.rows else record)
            held = invert(record, placed, manifest)
            if len(held) != placed.pieces.count().tokens or len(record) != len(placed.counts):
                raise ValueError("the counts differ")
            yield placed, held if manifest.has_mask else held.without(TRAINED)
    except (ValueError, KeyError, IndexError) as error:
        raise damage_error(files.join(location, shard.data.path), "does not match its provenance") from error


@frozen
class _RenderedShardLoader:
    location: str
    manifest: Manifest
    scratch: str | None
    """Where the tokens are put. None keeps them in memory."""
    tokens: bool

    def __call__(self, shard: Shard) -> tuple[PlacedPieces, list[TokenBuffer]]:
        manifest, channels = self.manifest, self.manifest.channels
        origin = read_listed(self.location, shard.provenance)
        batches = provenance.read(origin, manifest)
        if manifest.kept_columns and self.tokens:
            pairs = zip(origin.batches(), read_listed(self.location, shard.data).batches(), strict=True)
            batches = (provenance.from_arrow(table, manifest, record) for table, record in pairs)
        placed = provenance.concatenate(batches, manifest)
        if not self.tokens:
            return placed, []
        parts = (tokens for _, tokens in _read_as_pieces(self.location, manifest, shard))
        count = placed.pieces.count().tokens
        if self.scratch is None:
            return placed, [hold_in_memory(parts, count, channels)[0]]
        scratch, name = self.scratch, digests.of_values(__version__, shard, channels)
        once(
            files.join(scratch, f"{name}.json"),
            scratch,
            lambda: (None, write_buffer(scratch, name, parts, channels)[1]),
        )
        return placed, [ScratchTokens(files.join(scratch, name), count, channels)]
