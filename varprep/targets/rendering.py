"""Pieces to the columns that a dataset's `RowSchema` declares, and back. It knows no target and no kind."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import IGNORE, Bools, Ints, copy_spans, ramps, span_indexes, starts_of, take_spans, total
from varprep.base.frozen import frozen
from varprep.model import row_costs
from varprep.model.channels import IDS, MASK, WEIGHTS
from varprep.model.contents import Batch, PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.model.row_schema import ALL_SEQUENCES, Column, ColumnRole, RowSchema, TokenView
from varprep.model.tokens import TokenArrays
from varprep.targets import row_schema
from varprep.targets.grid import Grid
from varprep.targets.row_images import RowImages, row_images

NO_SOURCE = -1


def render(batch: Batch, manifest: Manifest) -> pa.RecordBatch:
    """The batch's rows in new arrays, whose bytes depend only on the batch and the manifest."""
    schema, mask = row_schema(manifest), manifest.example_kind.loss_mask(batch.pieces, batch.mask)
    views = {view: _ViewRenderer(batch, mask, manifest, schema, view) for view in (ALL_SEQUENCES, *schema.views)}
    arrays = [_RENDERERS[column.role](views[column.view], column) for column in schema.columns]
    return pa.RecordBatch.from_arrays(arrays, [column.name for column in schema.columns])


def _grid(view: TokenView, lengths: Ints, placed: Batch | PlacedPieces, manifest: Manifest, schema: RowSchema) -> Grid:
    if not schema.pads:
        return Grid(lengths, placed.counts, lengths)
    if view.side is not None:
        return Grid(lengths, placed.counts, placed.widths)
    counts = placed.counts * len(manifest.example_kind.sides)
    if manifest.has_trees:
        tree = row_costs.tree_sequences(placed.pieces)
        return Grid(tree.own, counts, placed.widths, shared=tree.shared)
    return Grid(lengths, counts, placed.widths, row_costs.alignment(placed.pieces, manifest))


def _lenders(rows: int, group: int) -> Ints:
    """The row whose answer each row borrows. Answers move one row on within a micro-batch, as TRL moves them.

    A batch holds whole groups of `Manifest.row_group` rows, and those left over at a split's end join its last group.
    """
    firsts, lenders = np.arange(0, max(1, rows - group + 1), group), np.arange(rows) - 1
    lenders[firsts] = np.append(firsts[1:], rows) - 1
    return lenders


@frozen
class _ViewRenderer:
    """Makes the columns of one view of a batch. It has a method for each role."""

    batch: Batch
    loss_mask: Bools | None
    manifest: Manifest
    schema: RowSchema
    view: TokenView

    @cached_property
    def _parts(self) -> list[tuple[Ints, Ints]]:
        """For a view of one side: where each row's prompt and answer start in the batch's tokens, and their lengths."""
        pieces, view = self.batch.pieces, self.view
        sequences, chosen = pieces.sequences, view.chosen(len(self.manifest.example_kind.sides))
        lengths = sequences.lengths[chosen] - pieces.prompt
        starts = (sequences.starts + sequences.own)[chosen] - lengths
        if view.is_borrowed:
            lenders = _lenders(len(pieces), self.manifest.row_group)
            starts, lengths = starts[lenders], np.minimum(lengths[lenders], self.batch.widths - pieces.prompt)
        parts = [(starts_of(pieces.length), pieces.prompt)] if view.has_prompt else []
        return [*parts, (starts, lengths)] if view.has_answer else parts

    @cached_property
    def _spans(self) -> tuple[Ints, Ints] | None:
        """The spans of the batch's tokens that it holds, or None if it holds them all as they lie."""
        if self._grid.shared is not None:
            return self.batch.pieces.sequences.spans(skipped=self._grid.shared)
        if self.view.side is None:
            return None if self.batch.pieces.sequences.are_single else self.batch.pieces.sequences.spans()
        starts, lengths = (np.stack(column, axis=1).ravel() for column in zip(*self._parts, strict=True))
        return starts, lengths

    @cached_property
    def _grid(self) -> Grid:
        if self.view.side is None:
            lengths = self.batch.pieces.sequences.lengths
        else:
            lengths = np.sum([lengths for _, lengths in self._parts], axis=0)
        return _grid(self.view, lengths, self.batch, self.manifest, self.schema)

    def _held(self, values: Ints) -> Ints:
        """Of a value for each token of the batch, those of the view's tokens."""
        return values if self._spans is None else take_spans(values, *self._spans)

    def _per_sequence(self, values: Ints) -> Ints:
        """A value for each piece, once for each of its sequences in the view."""
        return np.repeat(values, len(self.manifest.example_kind.sides)) if self.view.side is None else values

    def _as_rows(self, cells: Ints) -> pa.Array:
        rows = self.manifest.rows
        if rows and self.schema.pads and not rows.buckets:  # `datasets` can't load several fixed widths
            return arrow.fixed_list_column(cells, rows.width)
        return arrow.list_column(cells, self._grid.widths)

    @cached_property
    def _ids(self) -> Ints:
        return self._held(self.batch.ids)

    @cached_property
    def _labels(self) -> Ints:
        """Padding is masked by position, since the pad id is often the EOS id."""
        ids = self._ids
        trained = ids if self.loss_mask is None else np.where(self._held(self.loss_mask), ids, np.int32(IGNORE))
        labels = self._grid.spread(trained, IGNORE, "int32")
        if self.manifest.rows:
            labels[self._grid.starts] = IGNORE  # or the end of one sequence would be trained to predict the next
        return labels

    def ids(self, column: Column) -> pa.Array:
        return self._as_rows(self._grid.spread(self._ids, self.manifest.tokenizer.pad_id, column.dtype))

    def labels(self, column: Column) -> pa.Array:
        return self._as_rows(self._labels)

    def mask(self, column: Column) -> pa.Array:
        assert self.loss_mask is not None
        return self._as_rows(self._grid.spread(self._held(self.loss_mask), 0, column.dtype))

    def positions(self, column: Column) -> pa.Array:
        return self._as_rows(self._grid.positions())

    def subtree_ends(self, column: Column) -> pa.Array:
        return self._as_rows(self._grid.subtree_ends())

    def attention(self, column: Column) -> pa.Array:
        return self._as_rows(self._grid.sequence_numbers())

    def loss_weights(self, column: Column) -> pa.Array:
        weights = (self._labels != IGNORE).astype(np.float32)
        if self.manifest.has_weights:
            weights *= self._grid.spread(self._held(self.batch.tokens.values(WEIGHTS)), 0, WEIGHTS.dtype)
        if _weighs_examples(self.manifest):
            weights /= self._grid.repeat(self._per_sequence(self.batch.pieces.example_trained).astype(np.float32), 1)
        return self._as_rows(weights)

    def source_ids(self, column: Column) -> pa.Array:
        return self._as_rows(self._grid.repeat(self._per_sequence(self.batch.pieces.source), NO_SOURCE))

    def channel(self, column: Column) -> pa.Array:
        channel = next(channel for channel in self.manifest.extra_channels if channel.name == column.name)
        return self._as_rows(self._grid.spread(self._held(self.batch.tokens.values(channel)), 0, column.dtype))

    def sequence_lengths(self, column: Column) -> pa.Array:
        grid = self._grid
        lengths, counts = grid.parts[grid.parts > 0].astype(column.dtype), grid.counts + (grid.padding > 0)
        if column.size is None:
            return arrow.list_column(lengths, counts)
        filled = np.zeros((len(counts), column.size), column.dtype)
        filled[np.repeat(np.arange(len(counts)), counts), ramps(counts)] = lengths
        return arrow.flat(filled)

    @cached_property
    def _images(self) -> RowImages:
        return row_images(self.batch.pieces, self._spans, self._grid)

    def image_ids(self, column: Column) -> pa.Array:
        return arrow.list_column(self._images.ids.astype(column.dtype), self._images.counts)

    def image_starts(self, column: Column) -> pa.Array:
        return arrow.list_column(self._images.starts.astype(column.dtype), self._images.counts)

    def image_lengths(self, column: Column) -> pa.Array:
        return arrow.list_column(self._images.lengths.astype(column.dtype), self._images.counts)

    def length(self, column: Column) -> pa.Array:
        return arrow.flat(self._grid.lengths.astype(column.dtype))

    def example_label(self, column: Column) -> pa.Array:
        return arrow.flat(self.batch.pieces.label.astype(column.dtype))

    def kept_column(self, column: Column) -> pa.Array:
        assert self.batch.pieces.extras is not None
        return arrow.fresh(self.batch.pieces.extras[column.name])

    def nulls(self, column: Column) -> pa.Array:
        return pa.nulls(len(self.batch))


_RENDERERS: dict[ColumnRole, Callable[[_ViewRenderer, Column], pa.Array]] = {
    ColumnRole.IDS: _ViewRenderer.ids,
    ColumnRole.LABELS: _ViewRenderer.labels,
    ColumnRole.MASK: _ViewRenderer.mask,
    ColumnRole.POSITIONS: _ViewRenderer.positions,
    ColumnRole.SUBTREE_ENDS: _ViewRenderer.subtree_ends,
    ColumnRole.ATTENTION: _ViewRenderer.attention,
    ColumnRole.LOSS_WEIGHTS: _ViewRenderer.loss_weights,
    ColumnRole.SOURCE_IDS: _ViewRenderer.source_ids,
    ColumnRole.TOKEN_WEIGHTS: _ViewRenderer.channel,
    ColumnRole.TOKEN_COLUMN: _ViewRenderer.channel,
    ColumnRole.SEQUENCE_LENGTHS: _ViewRenderer.sequence_lengths,
    ColumnRole.IMAGE_IDS: _ViewRenderer.image_ids,
    ColumnRole.IMAGE_STARTS: _ViewRenderer.image_starts,
    ColumnRole.IMAGE_LENGTHS: _ViewRenderer.image_lengths,
    ColumnRole.LENGTH: _ViewRenderer.length,
    ColumnRole.EXAMPLE_LABEL: _ViewRenderer.example_label,
    ColumnRole.KEPT_COLUMN: _ViewRenderer.kept_column,
    ColumnRole.NULLS: _ViewRenderer.nulls,
}


def _weighs_examples(manifest: Manifest) -> bool:
    return manifest.rows is not None and manifest.rows.loss_weights == "example"


def invert(record: pa.RecordBatch, placed: PlacedPieces, manifest: Manifest) -> TokenArrays:
    """The pieces' tokens, end to end. They may point into `record`. The mask is left out where all are trained."""
    schema, pieces, sides = row_schema(manifest), placed.pieces, len(manifest.example_kind.sides)
    views = {view: _channels(record, placed, manifest, schema, view) for view in schema.views if not view.is_borrowed}
    grids = {view: _grid(view, view.lengths(pieces, sides), placed, manifest, schema) for view in views}
    if manifest.has_trees:
        channels = _out_of_trees(views[ALL_SEQUENCES], grids[ALL_SEQUENCES], pieces)
    elif list(views) == [ALL_SEQUENCES] and sides == 1:
        channels = {name: grids[ALL_SEQUENCES].collect(cells) for name, cells in views[ALL_SEQUENCES].items()}
    else:
        channels = {}
        for view, grid in grids.items():
            # What a sequence shares with the one before it is stored once.
            shared, before = pieces.sequences.shared[view.chosen(sides)], 0 if view.has_prompt else pieces.prompt
            repeated = np.maximum(shared - before, 0)
            places = pieces.sequences.starts[view.chosen(sides)] + np.maximum(before - shared, 0)
            for name, cells in views[view].items():
                if name not in channels:
                    channels[name] = np.zeros((total(pieces.length), *cells.shape[1:]), cells.dtype)
                copy_spans(cells, grid.starts + repeated, grid.lengths - repeated, channels[name], places)
    if manifest.has_weights and _weighs_examples(manifest):
        # The product may differ from the first weight in its last bit, but dividing it gives the same quotient.
        divisors = np.repeat(pieces.example_trained.astype(np.float32), pieces.length)
        channels[WEIGHTS.name] = channels[WEIGHTS.name] * divisors
    return TokenArrays(channels)


def _out_of_trees(cells: dict[str, Ints], grid: Grid, pieces: Pieces) -> dict[str, Ints]:
    """Each piece with the tokens that it shares. Those are not trained, whatever the piece that holds them does."""
    starts, lengths = row_costs.tree_sequences(pieces).spans(skipped=pieces.sequences.shared)
    channels = {name: take_spans(grid.collect(values), starts, lengths) for name, values in cells.items()}
    shared = span_indexes(starts_of(pieces.length), pieces.shared)
    for name in channels.keys() & {MASK, WEIGHTS.name}:
        channels[name][shared] = 0
    return channels


def _channels(
    record: pa.RecordBatch, placed: PlacedPieces, manifest: Manifest, schema: RowSchema, view: TokenView
) -> dict[str, Ints]:
    """The value of each cell of a view, for each channel that its columns hold."""
    channels: dict[str, Ints] = {}
    needs_mask = manifest.has_mask and not (manifest.rows and placed.pieces.plain.all())
    for column in (column for column in schema.columns if column.view == view):
        match column.role:
            case ColumnRole.IDS:
                channels[IDS] = arrow.lists(record[column.name])[0]
            case ColumnRole.LABELS if needs_mask:
                channels[MASK] = arrow.lists(record[column.name])[0] != IGNORE
            case ColumnRole.MASK if column.name in record.schema.names:
                channels[MASK] = arrow.lists(record[column.name])[0] != 0
            case ColumnRole.MASK:  # formats 1 and 2 lack it, and train all of an answer
                channels[MASK] = np.ones(len(channels[IDS]), bool)
            case ColumnRole.LOSS_WEIGHTS | ColumnRole.TOKEN_WEIGHTS if manifest.has_weights:
                channels[WEIGHTS.name] = arrow.lists(record[column.name])[0]
            case ColumnRole.TOKEN_COLUMN:
                channels[column.name] = arrow.lists(record[column.name])[0]
    return channels
