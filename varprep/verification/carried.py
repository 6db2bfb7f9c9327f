"""Checks of the columns beside a target's own: weights, source ids and token columns."""

import numpy as np
import pyarrow as pa

from varprep.base.arrays import Bools, Ints, copy_spans, starts_of, total
from varprep.model.channels import WEIGHTS, Channel
from varprep.verification.cells import Sheet, Spans, other_than
from varprep.verification.problems import first


def check_carried(sheet: Sheet, spans: Spans, trained: Bools | None) -> list[Ints]:
    """`trained` marks the cells that have a label, and is None for examples of text.

    Gives the values that only the inputs can confirm: the trained tokens' own weights, and each token column.
    """
    manifest, shape, found = sheet.manifest, sheet.manifest.rows, []
    if shape and shape.source_ids:
        _check_sources(sheet, spans)
    if shape and shape.loss_weights and trained is not None:
        found = [_check_loss_weights(sheet, spans, trained)] * manifest.has_weights
    elif manifest.has_weights:
        weights = _values(sheet, WEIGHTS, spans)
        fault = "and a weight is above 0"
        sheet.note_cell(first(weights <= 0), spans, "weights", WEIGHTS.name, weights, fault)
        found = [weights.copy() if trained is None else weights * trained]
        found[0][spans.starts] = 0
    for channel in manifest.token_columns:
        found.append(values := _values(sheet, channel, spans))
        sheet.note_cell(other_than(0, values, *spans.empty), spans, "padding", channel.name, values, "and padding is 0")
    return found


def _values(sheet: Sheet, channel: Channel, spans: Spans) -> Ints:
    """A column of finite numbers, with the channel's type and an entry for each cell."""
    shape, entry = sheet.manifest.rows, pa.from_numpy_dtype(np.dtype(channel.dtype))
    entry = pa.list_(entry, channel.size) if channel.size else entry
    values = sheet.cells(channel.name, spans, pa.list_(entry, shape.width if shape and not shape.buckets else -1))
    sheet.note_cell(first(~np.isfinite(values)), spans, "values", channel.name, values, "which is not finite")
    return values


def _by_cell(values: Ints, spans: Spans, padding: int) -> Ints:
    """Each sequence's value in the cells of its tokens."""
    cells = np.full(total(spans.widths), padding, values.dtype)
    copy_spans(np.repeat(values, spans.lengths), starts_of(spans.lengths), spans.lengths, cells, spans.starts)
    return cells


def _check_sources(sheet: Sheet, spans: Spans) -> None:
    found = _values(sheet, Channel("source_ids", "int32"), spans)
    due = _by_cell(np.repeat(sheet.placed.pieces.source, len(sheet.manifest.examples.sides)), spans, -1)
    fault = "which is not its piece's source, or -1 for padding"
    sheet.note_cell(first(found != due), spans, "sources", "source_ids", found, fault)


def _check_loss_weights(sheet: Sheet, spans: Spans, trained: Bools) -> Ints:
    name, pieces, shape = "loss_weights", sheet.placed.pieces, sheet.manifest.rows
    assert shape is not None
    weights, divisors = _values(sheet, Channel(name, "float32"), spans), np.ones(len(pieces), np.float32)
    fault = "but it is above 0 where there is a label, and 0 elsewhere"
    sheet.note_cell(first(np.where(trained, weights <= 0, weights != 0)), spans, "weights", name, weights, fault)
    if shape.loss_weights == "example":
        divisors, own = np.maximum(pieces.example_trained, 1).astype(np.float32), np.maximum(pieces.trained, 1)
        is_part = (pieces.plain != 0) & (pieces.length < pieces.full_length)
        wrong = np.where(is_part, pieces.example_trained < own, pieces.example_trained != own)
        sheet.note(min(sheet.rows[wrong], default=None), "provenance", "a piece miscounts its example's trained tokens")
    if not sheet.manifest.has_weights:
        wrong = trained & (weights != _by_cell(1 / divisors, spans, 0))
        fault = f"which --loss-weights {shape.loss_weights} doesn't give an example of weight 1"
        sheet.note_cell(first(wrong), spans, "weights", name, weights, fault)
    return weights
