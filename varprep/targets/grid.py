"""Pieces laid out in rows: the per-token columns that targets choose from."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import (
    IGNORE,
    Bools,
    Ints,
    aligned,
    copy_spans,
    ends_of,
    ramps,
    run_sums,
    starts_of,
    take_spans,
    total,
)
from varprep.model import row_costs
from varprep.model.contents import Batch, PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.tokens import TokenArrays
from varprep.targets.advice import rows_of


@dataclass(frozen=True)
class Cells:
    """Rows of these `widths`, each holding `counts` sequences and then padding. Its arrays run through all the rows.

    With `--align`, each sequence is followed by a gap. A gap is padding, but positions and lengths count it in.
    """

    lengths: Ints
    counts: Ints
    widths: Ints
    manifest: Manifest
    align: Ints | int | None = field(default=None, kw_only=True)
    """That of each sequence, where it is not the manifest's."""

    @staticmethod
    def holding(placed: Batch | PlacedPieces, manifest: Manifest) -> "Cells":
        """The cells of these rows. A piece is one sequence, and a packed pair is two."""
        lengths, counts = placed.pieces.sequences.lengths, placed.counts * manifest.sides_in_row
        align = row_costs.alignment(placed.pieces, manifest)
        return Cells(lengths, counts, placed.widths, manifest, align=align)

    @cached_property
    def _room(self) -> Ints:
        return aligned(self.lengths, rows_of(self.manifest).align if self.align is None else self.align)

    @cached_property
    def padding(self) -> Ints:
        """What each row has left after its last sequence and that one's gap."""
        return np.asarray(self.widths - run_sums(self._room, self.counts))

    @cached_property
    def places(self) -> Ints:
        """The first cell of each sequence."""
        return np.asarray(starts_of(self._room) + np.repeat(starts_of(self.padding), self.counts))

    @cached_property
    def parts(self) -> Ints:
        """Row after row, the length of each sequence with its gap, and then of the padding, which may be 0."""
        return np.insert(self._room.astype(np.int64), ends_of(self.counts), self.padding)

    @cached_property
    def _spans(self) -> tuple[Ints, Ints]:
        """The place and length of each stretch of tokens. Sequences with no padding between them are one stretch."""
        firsts = np.flatnonzero(self.places != np.append(-1, (self.places + self.lengths)[:-1]))
        return self.places[firsts], np.add.reduceat(self.lengths, firsts, dtype=np.int64)

    @cached_property
    def _runs(self) -> Ints:
        """The lengths of padding and of a sequence in turns, with padding first and last."""
        edges = np.zeros(2 * len(self.lengths) + 2, np.int64)
        edges[1:-1:2], edges[2:-1:2], edges[-1] = self.places, self.places + self.lengths, total(self.widths)
        return edges[1:] - edges[:-1]

    def spread(self, values: Ints, padding: int, dtype: str = "int32") -> Ints:
        """A value for each token in its cell, and `padding` in the others."""
        cells, (places, lengths) = np.full((total(self.widths), *values.shape[1:]), padding, dtype), self._spans
        copy_spans(values, starts_of(lengths), lengths, cells, places)
        return cells

    def collect(self, column: pa.Array) -> Ints:
        """The inverse of `spread`, from a column of these rows."""
        return take_spans(arrow.lists(column)[0], *self._spans)

    def repeat(self, values: Ints, padding: int) -> Ints:
        """A value for each sequence in all the cells of its tokens, and `padding` in the others."""
        alternating = np.full(len(self._runs), padding, values.dtype)
        alternating[1::2] = values
        return np.repeat(alternating, self._runs)

    def positions(self) -> Ints:
        """Position ids, which restart at 0 for every sequence and for the padding."""
        ramp = np.arange(self.parts.max(), dtype=np.int32)
        return take_spans(ramp, np.zeros(len(self.parts), np.int64), self.parts)

    def attention_mask(self) -> Ints:
        return self.repeat(np.ones(len(self.lengths), np.int32), 0)

    def piece_numbers(self) -> Ints:
        """1 in a row's first piece, 2 in its second, and so on; 0 in the padding."""
        numbers = np.insert((ramps(self.counts) + 1).astype(np.int32), ends_of(self.counts), 0)
        return np.repeat(numbers, self.parts)

    def column(self, cells: Ints) -> pa.Array:
        """`datasets` can't load several fixed widths, so with buckets the type is a plain list."""
        rows = rows_of(self.manifest)
        return arrow.ragged(cells, self.widths) if rows.buckets else arrow.fixed(cells, rows.width)


@dataclass(frozen=True)
class Grid(Cells):
    """Cells, and the tokens of their sequences end to end."""

    tokens: Ints
    mask: Bools | None

    @classmethod
    def of(cls, batch: Batch, manifest: Manifest) -> "Grid":
        """Lay out a batch's tokens in its rows. Padded pairs have their own rendering."""
        cells, pieces, ids, mask = Cells.holding(batch, manifest), batch.pieces, batch.ids, batch.mask
        if manifest.is_preference:
            mask = manifest.examples.trained_tokens(pieces, mask)
        if not pieces.sequences.are_single:
            assert mask is not None
            spans = pieces.sequences.spans()
            ids, mask = take_spans(ids, *spans), take_spans(mask, *spans)
        return cls(cells.lengths, cells.counts, cells.widths, manifest, ids, mask, align=cells.align)

    def ids(self) -> Ints:
        return self.spread(self.tokens, self.manifest.tokenizer.pad_id)

    def labels(self) -> Ints:
        """Unshifted. Padding is masked by position, since the pad id is often the EOS id."""
        trained = self.tokens if self.mask is None else np.where(self.mask, self.tokens, np.int32(IGNORE))
        labels = self.spread(trained, IGNORE)
        labels[self.places] = IGNORE  # or the end of one piece would be trained to predict the next
        return labels


def in_turns(*columns: Ints) -> Ints:
    """The first entry of each column, then the second of each, and so on."""
    return np.stack(columns, axis=1).ravel()


def unpadded(column: pa.Array, used: Ints, skip: Ints | int = 0) -> Ints:
    """From each row of a column, the `used` values after the first `skip`."""
    values, widths = arrow.lists(column)
    return take_spans(values, starts_of(widths) + skip, used)


def row_reader(manifest: Manifest, ids: str = "input_ids") -> Callable[[pa.RecordBatch, PlacedPieces], TokenArrays]:
    """The inverse of `Grid.of`, for rows that end in padding or in nothing."""
    return functools.partial(_read_rows, manifest, ids)


def _read_rows(manifest: Manifest, ids: str, record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    pieces, (values, widths) = placed.pieces, arrow.lists(record[ids])
    cells = dataclasses.replace(Cells.holding(placed, manifest), widths=widths)
    if not pieces.sequences.are_single:  # a pair holds its prompt once
        spans = cells.places + pieces.sequences.shared, pieces.sequences.own
        labels = take_spans(arrow.lists(record["labels"])[0], *spans)
        return TokenArrays.of(take_spans(values, *spans), labels != IGNORE)
    needs_mask = "labels" in record.schema.names and not pieces.plain.all()
    return TokenArrays.of(cells.collect(record[ids]), cells.collect(record["labels"]) != IGNORE if needs_mask else None)
