"""A folder's rows, a shard at a time, for what only looks at a dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base.arrays import Ints, ends_of, starts_of
from varprep.model.contents import Batch, Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest, Shard
from varprep.model.tokens import Tokens
from varprep.plan.rows import Rows
from varprep.store import folder, provenance
from varprep.store.indexed.placing import open_store
from varprep.store.indexed.plan import read_rows
from varprep.store.load import read_shard


@dataclass(frozen=True)
class StoredRows:
    location: str
    manifest: Manifest

    @cached_property
    def tokens(self) -> Tokens | None:
        """The token store of an indexed or linked dataset."""
        return open_store(self.location, self.manifest) if self.manifest.token_files else None

    def shards_with(self, split: str, rows: Ints) -> Iterator[Shard]:
        """The shards that hold these ascending rows."""
        shards = self.manifest.splits[split].shards
        ends = ends_of(np.array([shard.rows for shard in shards]))
        return (shards[index] for index in np.unique(np.searchsorted(ends, rows, side="right")))

    def pieces(self, shard: Shard) -> Split:
        """A shard's pieces and rows, from its provenance alone."""
        tables = folder.read_batches(self.location, shard.provenance)
        placed = [provenance.from_arrow(table, self.manifest) for table in tables]
        first_row = placed[0].first_row
        return provenance.joined(placed, Tokens([], ()), Ledger(), self.manifest).replace(first_row=first_row)

    def take(self, split: str, rows: Ints) -> Iterator[Batch]:
        """Just these ascending rows, with their tokens."""
        for shard in self.shards_with(split, rows):
            for part in self._with_tokens(shard):
                low, high = np.searchsorted(rows, [part.first_row, part.first_row + len(part)])
                if high > low:
                    yield part.take(rows[low:high] - part.first_row).whole()

    def _with_tokens(self, shard: Shard) -> Iterator[Split]:
        if self.tokens is not None:
            yield read_rows(self.location, self.manifest, shard, self.tokens)
            return
        for batch in read_shard(self.location, self.manifest, shard):
            pieces, tokens = batch.pieces, Tokens([batch.tokens], self.manifest.channels)
            rows = Rows(np.arange(len(pieces)), ends_of(batch.counts))
            moved = pieces.moved(starts_of(pieces.length))
            yield Split(moved, tokens, Ledger(), rows, batch.widths, batch.epochs, first_row=batch.first_row)
