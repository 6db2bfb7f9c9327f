"""Pieces laid out in rows: the per-token columns that targets choose from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import IGNORE, Bools, Ints, copy_spans, ends_of, ramps, run_sums, starts_of, take_spans, total
from varprep.data.contents import Batch
from varprep.data.manifest import Manifest
from varprep.data.tokens import TokenArrays
from varprep.formats.provenance import PlacedPieces


@dataclass(frozen=True)
class Grid:
    """Rows of these `widths`, each holding `counts` pieces and then padding. Every array it gives is flat int32."""

    tokens: Ints
    mask: Bools | None
    lengths: Ints
    counts: Ints
    widths: Ints
    manifest: Manifest

    @classmethod
    def of(cls, batch: Batch, manifest: Manifest) -> "Grid":
        """The rows of text, supervised or unpaired examples."""
        mask = after_prompt(batch.pieces.length, batch.pieces.prompt) if manifest.is_preference else batch.mask
        return cls(batch.ids, mask, batch.pieces.length, batch.counts, batch.widths, manifest)

    @cached_property
    def used(self) -> Ints:
        """The tokens in each row."""
        return run_sums(self.lengths, self.counts)

    @cached_property
    def _places(self) -> Ints:
        padding_before = starts_of(self.widths - self.used)
        places: Ints = starts_of(self.lengths) + np.repeat(padding_before, self.counts)
        return places

    @cached_property
    def segments(self) -> Ints:
        """Row after row, the length of each piece and then of the padding, which may be 0."""
        return np.insert(self.lengths.astype(np.int64), ends_of(self.counts), self.widths - self.used)

    def spread(self, values: Ints, padding: int) -> Ints:
        """A value for each token in its cell, and `padding` in the others."""
        cells = np.full(total(self.widths), padding, np.int32)
        # Rows that follow one another with no padding between are one span.
        last = np.flatnonzero(np.append(self.used[:-1] < self.widths[:-1], True))
        spans = np.diff(ends_of(self.used)[last], prepend=0)
        copy_spans(values, starts_of(spans), spans, cells, np.append(0, ends_of(self.widths)[last[:-1]]))
        return cells

    def ids(self) -> Ints:
        return self.spread(self.tokens, self.manifest.tokenizer.pad_id)

    def labels(self) -> Ints:
        """Unshifted. Padding is masked by position, since the pad id is often the EOS id."""
        trained = self.tokens if self.mask is None else np.where(self.mask, self.tokens, np.int32(IGNORE))
        labels = self.spread(trained, IGNORE)
        labels[self._places] = IGNORE  # or the end of one piece would be trained to predict the next
        return labels

    def positions(self) -> Ints:
        """From 0 in every piece, and once more in the padding."""
        ramp = np.arange(self.segments.max(), dtype=np.int32)
        return take_spans(ramp, np.zeros(len(self.segments), np.int64), self.segments)

    def attention_mask(self) -> Ints:
        runs = np.stack([self.used, self.widths - self.used], axis=1).ravel()
        return np.repeat(np.tile(np.array([1, 0], np.int32), len(self.used)), runs)

    def piece_numbers(self) -> Ints:
        """1 in a row's first piece, 2 in its second, and so on; 0 in the padding."""
        numbers = np.insert((ramps(self.counts) + 1).astype(np.int32), ends_of(self.counts), 0)
        return np.repeat(numbers, self.segments)

    def column(self, cells: Ints) -> pa.Array:
        """`datasets` can't load several fixed widths, so with buckets the type is a plain list."""
        assert self.manifest.rows is not None
        if self.manifest.rows.buckets:
            return arrow.ragged(cells, self.widths)
        return arrow.fixed(cells, self.manifest.rows.width)


def after_prompt(lengths: Ints, prompts: Ints) -> Bools:
    """The mask of sequences that are trained from the end of their prompt."""
    return np.repeat(np.tile([False, True], len(lengths)), np.stack([prompts, lengths - prompts], axis=1).ravel())


def unpadded(column: pa.Array, used: Ints, skip: Ints | int = 0) -> Ints:
    """From each row of a column, the `used` values after the first `skip`."""
    values, widths = arrow.lists(column)
    return take_spans(values, starts_of(widths) + skip, used)


def read_rows(record: pa.RecordBatch, placed: PlacedPieces, ids: str = "input_ids") -> TokenArrays:
    """The inverse of any layout whose rows hold their pieces side by side, then padding or nothing."""
    used = run_sums(placed.pieces.length, placed.counts)
    needs_mask = "labels" in record.schema.names and not placed.pieces.plain.all()
    return TokenArrays.of(
        unpadded(record[ids], used), unpadded(record["labels"], used) != IGNORE if needs_mask else None
    )
