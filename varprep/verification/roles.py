"""One check for each role that a column can have. A column is tested for its properties, never rendered again."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import (
    IGNORE,
    Bools,
    Ints,
    copy_spans,
    ends_of,
    ramps,
    span_indexes,
    starts_of,
    take_spans,
    total,
)
from varprep.model.row_schema import Column, ColumnRole
from varprep.verification import image_checks
from varprep.verification.checked_batch import CellLayout, CheckedBatch
from varprep.verification.problems import first
from varprep.verification.row_trees import RowTrees


@dataclass
class ViewCells:
    """One view of a batch: where its sequences must lie, and what the checks have read of its cells so far."""

    layout: CellLayout
    pieces: Ints
    """The piece that each sequence belongs to."""
    ids: Ints = field(init=False)
    trained: Bools | None = None
    """None if it has neither labels nor a mask."""
    values: list[Ints] = field(default_factory=list)
    """What only `--source` can check: the trained tokens' own weights, and then each token column."""
    weights: Ints | None = None
    """The weights among `values`."""


def _other_than(value: int, values: Ints, starts: Ints, lengths: Ints) -> int | None:
    """The first cell of these spans that doesn't hold `value`."""
    found = first(take_spans(values, starts, lengths) != value) if lengths.any() else None
    return None if found is None else int(span_indexes(starts, lengths)[found])


def _by_cell(values: Ints, cells: ViewCells, padding: int) -> Ints:
    """Each piece's value in the cells of its tokens."""
    layout = cells.layout
    by_token = np.repeat(values[cells.pieces], layout.lengths)
    spread = np.full(total(layout.widths), padding, values.dtype)
    copy_spans(by_token, starts_of(layout.lengths), layout.lengths, spread, layout.starts)
    return spread


def _finite_values(batch: CheckedBatch, column: Column, layout: CellLayout) -> Ints:
    values = batch.cells(column, layout)
    batch.note_cell(first(~np.isfinite(values)), layout, column, "values", "which is not finite")
    return values


def _check_ids(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    """Every id is in the vocabulary, and the padding is the pad id."""
    layout, tokenizer = cells.layout, batch.manifest.tokenizer
    ids = cells.ids = batch.cells(column, layout)
    if ids.view(np.uint32).max(initial=0) >= tokenizer.vocab_size:
        outside = first((ids < 0) | (ids >= tokenizer.vocab_size))
        batch.note_cell(outside, layout, column, "ids", f"outside the vocabulary of {tokenizer.vocab_size:,}")
    stray = _other_than(tokenizer.pad_id, ids, *layout.empty)
    batch.note_cell(stray, layout, column, "padding", f"and padding is {tokenizer.pad_id}")


def _check_labels(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    """A label is its id or -100. In rows, it is -100 on padding and where a sequence begins."""
    layout = cells.layout
    labels = batch.cells(column, layout)
    trained = cells.trained = labels != IGNORE
    wrong = labels != cells.ids
    wrong &= trained
    batch.note_cell(first(wrong), layout, column, "labels", "neither its id nor -100")
    batch.note_cell(_other_than(IGNORE, labels, *layout.empty), layout, column, "padding", "which trains on padding")
    if batch.manifest.rows and (sequence := first(trained[layout.starts])) is not None:
        fault = "which trains the first token of a piece"
        batch.note_cell(int(layout.starts[sequence]), layout, column, "boundaries", fault)
    trained[layout.starts] = False
    if not batch.manifest.example_kind.has_token_loss:
        cell = _other_than(False, trained, layout.starts, batch.placed.pieces.prompt[cells.pieces] - layout.shared)
        batch.note_cell(cell, layout, column, "labels", "which trains the prompt")


def _check_mask(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    """It is 0 or 1, and 0 in any padding. Formats 1 and 2 have no such column, and train all of an answer."""
    layout = cells.layout
    if batch.manifest.format_version < 3 and column.name not in batch.record.schema.names:
        trained = np.ones(len(cells.ids), bool)
    else:
        mask = batch.cells(column, layout)
        batch.note_cell(first(mask.view(np.uint8) > 1), layout, column, "labels", "neither 0 nor 1")
        batch.note_cell(_other_than(0, mask, *layout.empty), layout, column, "padding", "which trains on padding")
        trained = mask != 0
    begins_sequence = column.view.has_prompt | (batch.placed.pieces.prompt[cells.pieces] == 0)
    trained[layout.starts[begins_sequence & (layout.lengths > 0)]] = False  # nothing predicts a first token
    cells.trained = trained


def _check_positions(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    """They are 0 where a sequence or the padding begins, or in a tree what it shares, and rise by 1 elsewhere."""
    layout, firsts = cells.layout, np.zeros(len(cells.layout.boundaries), np.int64)
    firsts[np.searchsorted(layout.boundaries, layout.starts)] = layout.shared
    _check_steps(batch, column, layout, 1, firsts, "but positions count from 0 in each piece and in the padding")


def _check_subtree_ends(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    """A token's subtree is itself and the subtrees of its children."""
    layout = cells.layout
    sizes = batch.cells(column, layout) - ramps(layout.widths)
    expected = 1 + np.bincount(RowTrees(layout).parents() + 1, sizes, len(sizes) + 1)[1:]
    if len(wrong := np.flatnonzero(sizes != expected)):
        # A wrong size also puts its parent's in the wrong, so the last in the row is the true fault.
        row_end = ends_of(layout.widths)[np.searchsorted(ends_of(layout.widths), wrong[0], "right")]
        fault = "which is not where the tokens that follow from it end"
        batch.note_cell(int(wrong[wrong < row_end][-1]), layout, column, "boundaries", fault)


def _check_attention(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    layout = cells.layout
    numbers = np.zeros(len(layout.boundaries), np.int64)
    numbers[np.searchsorted(layout.boundaries, layout.starts)] = ramps(layout.counts) + 1
    _check_steps(batch, column, layout, 0, numbers, "which is not its piece's number from 1, or 0 for padding")


def _check_steps(
    batch: CheckedBatch, column: Column, layout: CellLayout, step: int, firsts: Ints | int, fault: str
) -> None:
    """The column holds `firsts` at the boundaries, and elsewhere `step` more than in the cell before."""
    values = batch.cells(column, layout)
    wrong = np.empty(len(values), bool)
    np.not_equal(values[1:], values[:-1] + np.int32(step) if step else values[:-1], out=wrong[1:])
    wrong[layout.boundaries] = values[layout.boundaries] != firsts
    batch.note_cell(first(wrong), layout, column, "boundaries", fault)


def _check_source_ids(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    wrong = batch.cells(column, cells.layout) != _by_cell(batch.placed.pieces.source, cells, -1)
    batch.note_cell(first(wrong), cells.layout, column, "sources", "which is not its piece's source, or -1 for padding")


def _check_loss_weights(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    pieces, shape, layout, trained = batch.placed.pieces, batch.manifest.rows, cells.layout, cells.trained
    assert shape is not None and trained is not None
    weights, divisors = _finite_values(batch, column, layout), np.ones(len(pieces), np.float32)
    fault = "but it is above 0 where there is a label, and 0 elsewhere"
    batch.note_cell(first(np.where(trained, weights <= 0, weights != 0)), layout, column, "weights", fault)
    if shape.loss_weights == "example":
        divisors, own = np.maximum(pieces.example_trained, 1).astype(np.float32), np.maximum(pieces.trained, 1)
        wrong = np.where(pieces.is_one_of_several, pieces.example_trained < own, pieces.example_trained != own)
        batch.note_first(wrong, batch.rows, "provenance", "a piece miscounts its example's trained tokens")
    if batch.manifest.has_weights:
        cells.values.append(weights)
        cells.weights = weights
    else:
        fault = f"which --loss-weights {shape.loss_weights} doesn't give an example of weight 1"
        wrong = trained & (weights != _by_cell(1 / divisors, cells, 0))
        batch.note_cell(first(wrong), layout, column, "weights", fault)


def _check_token_weights(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    weights = _finite_values(batch, column, cells.layout)
    batch.note_cell(first(weights <= 0), cells.layout, column, "weights", "and a weight is above 0")
    of_trained = weights.copy() if cells.trained is None else weights * cells.trained
    of_trained[cells.layout.starts] = 0
    cells.values.append(of_trained)


def _check_token_column(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    values = _finite_values(batch, column, cells.layout)
    batch.note_cell(_other_than(0, values, *cells.layout.empty), cells.layout, column, "padding", "and padding is 0")
    cells.values.append(values)


def _check_sequence_lengths(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    counts = cells.layout.counts + (cells.layout.padding > 0)
    sizes = counts if column.size is None else np.full_like(counts, column.size)
    lists = CellLayout(counts, np.ones_like(counts), sizes, fixed_width=column.size)
    values = batch.cells(column, lists)
    expected = np.zeros(len(values), np.int64)
    expected[span_indexes(lists.starts, counts)] = np.diff(cells.layout.boundaries, append=total(cells.layout.widths))
    fault = "which is not the length of that piece or of the padding"
    batch.note_cell(first(values != expected), lists, column, "boundaries", fault)


def _check_images(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    image_checks.check_column(batch, column, cells.layout, cells.ids, cells.trained)


def _check_length(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    lengths = arrow.numbers(batch.array(column.name, pa.type_for_alias(column.dtype)))
    batch.note(first(lengths != cells.layout.lengths), "shape", f"{column.name} is not the number of its ids")


def _check_example_label(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    labels = arrow.numbers(batch.array(column.name, pa.type_for_alias(column.dtype)))
    batch.note(first(labels != batch.placed.pieces.label), "labels", f"{column.name} is not its record's label")


def _check_type(batch: CheckedBatch, column: Column, cells: ViewCells) -> None:
    batch.array(column.name, pa.type_for_alias(column.dtype), nullable=True)


CHECKS: dict[ColumnRole, Callable[[CheckedBatch, Column, ViewCells], None]] = {
    ColumnRole.IDS: _check_ids,
    ColumnRole.LABELS: _check_labels,
    ColumnRole.MASK: _check_mask,
    ColumnRole.POSITIONS: _check_positions,
    ColumnRole.SUBTREE_ENDS: _check_subtree_ends,
    ColumnRole.ATTENTION: _check_attention,
    ColumnRole.SOURCE_IDS: _check_source_ids,
    ColumnRole.LOSS_WEIGHTS: _check_loss_weights,
    ColumnRole.TOKEN_WEIGHTS: _check_token_weights,
    ColumnRole.TOKEN_COLUMN: _check_token_column,
    ColumnRole.SEQUENCE_LENGTHS: _check_sequence_lengths,
    ColumnRole.IMAGE_IDS: _check_images,
    ColumnRole.IMAGE_STARTS: _check_images,
    ColumnRole.IMAGE_LENGTHS: _check_images,
    ColumnRole.LENGTH: _check_length,
    ColumnRole.EXAMPLE_LABEL: _check_example_label,
    ColumnRole.KEPT_COLUMN: _check_type,
    ColumnRole.NULLS: _check_type,
}
"""They run in this order, so a check may use what an earlier one has read."""
