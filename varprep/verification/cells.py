"""Checks of single columns against where the provenance says that pieces lie.

Nothing here comes from `varprep.targets`: a column is tested for its properties, never rendered again.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import (
    IGNORE,
    Bools,
    Ints,
    ends_of,
    ramps,
    run_sums,
    span_indexes,
    starts_of,
    take_spans,
    total,
)
from varprep.model.contents import PlacedPieces
from varprep.model.manifest import Manifest
from varprep.verification.problems import UnreadableError, first, require

LIST = pa.list_(pa.int32())


@dataclass(frozen=True)
class Spans:
    """Rows of these `widths`, each with `counts` pieces from its left edge and then padding. Cells are counted flat."""

    lengths: Ints
    counts: Ints
    widths: Ints
    align: Ints | int = 1
    """After each piece there is a gap of padding, up to the next multiple of this."""

    @cached_property
    def gaps(self) -> Ints:
        return np.asarray(-self.lengths % self.align)

    @cached_property
    def used(self) -> Ints:
        return run_sums(self.lengths + self.gaps, self.counts)

    @cached_property
    def padding(self) -> Ints:
        return np.asarray(self.widths - self.used)

    @cached_property
    def rows(self) -> Ints:
        """The row of each piece."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def starts(self) -> Ints:
        """The first cell of each piece."""
        return np.asarray(starts_of(self.lengths + self.gaps) + starts_of(self.padding)[self.rows])

    @cached_property
    def padding_starts(self) -> Ints:
        return np.asarray(ends_of(self.widths) - self.padding)

    @cached_property
    def empty(self) -> tuple[Ints, Ints]:
        """The start and length of every stretch of padding: the gaps, and the end of each row."""
        if not self.gaps.any():
            return self.padding_starts, self.padding
        starts = np.append(self.starts + self.lengths, self.padding_starts)
        order = np.argsort(starts, kind="stable")
        return starts[order], np.append(self.gaps, self.padding)[order]

    @cached_property
    def boundaries(self) -> Ints:
        """The first cell of each piece and of each row's padding, rising."""
        return np.sort(np.concatenate([self.starts, self.padding_starts[self.padding > 0]]), kind="stable")


@dataclass
class Sheet:
    """One batch under inspection. It notes each fault with its row, and each column that a check has asked for."""

    record: pa.RecordBatch
    placed: PlacedPieces
    manifest: Manifest
    faults: list[tuple[int, str, str]] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)

    @cached_property
    def rows(self) -> Ints:
        """The row of each piece."""
        return np.repeat(np.arange(len(self.placed.counts)), self.placed.counts)

    def column(self, name: str, kind: pa.DataType, *, nullable: bool = False) -> pa.Array:
        if self.record.schema.names.count(name) != 1:
            raise UnreadableError("shape", f"it needs one column {name}, and has {', '.join(self.record.schema.names)}")
        self.asked.add(name)
        column = self.record[name]
        if column.type != kind:
            raise UnreadableError("shape", f"{name} is {column.type}, not {kind}")
        if not nullable and _has_null(column):
            rows = (_has_null(pa.array([value], kind)) for value in column.to_pylist())
            raise UnreadableError("shape", f"{name} holds a null", next((i for i, bad in enumerate(rows) if bad), 0))
        return column

    def cells(self, name: str, spans: Spans, kind: pa.DataType) -> Ints:
        values, widths = arrow.lists(self.column(name, kind))
        require(widths != spans.widths, "shape", lambda i: f"{name} has {widths[i]:,} values, not {spans.widths[i]:,}")
        return values

    def note(self, row: int | None, check: str, fault: str) -> None:
        if row is not None:
            self.faults.append((int(row), check, fault))

    def note_cell(self, cell: int | None, spans: Spans, check: str, name: str, values: Ints, fault: str) -> None:
        if cell is not None:
            row = int(np.searchsorted(ends_of(spans.widths), cell, side="right"))
            self.note(row, check, f"{name}[{cell - total(spans.widths[:row])}] is {values[cell]}, {fault}")


def _has_null(column: pa.Array) -> bool:
    return bool(column.null_count or (column.type.num_fields and _has_null(column.values)))


def other_than(value: int, values: Ints, starts: Ints, lengths: Ints) -> int | None:
    """The first cell of these spans that doesn't hold `value`."""
    found = first(take_spans(values, starts, lengths) != value)
    return None if found is None else int(span_indexes(starts, lengths)[found])


def check_ids(sheet: Sheet, name: str, spans: Spans, kind: pa.DataType) -> Ints:
    """Every id is in the vocabulary, and the padding is the pad id."""
    ids, tokenizer = sheet.cells(name, spans, kind), sheet.manifest.tokenizer
    if ids.view(np.uint32).max(initial=0) >= tokenizer.vocab_size:
        outside = first((ids < 0) | (ids >= tokenizer.vocab_size))
        sheet.note_cell(outside, spans, "ids", name, ids, f"outside the vocabulary of {tokenizer.vocab_size:,}")
    stray = other_than(tokenizer.pad_id, ids, *spans.empty)
    sheet.note_cell(stray, spans, "padding", name, ids, f"and padding is {tokenizer.pad_id}")
    return ids


def check_labels(sheet: Sheet, name: str, ids: Ints, spans: Spans, kind: pa.DataType, *, in_rows: bool = True) -> Bools:
    """A label is its id or -100. In rows, it is -100 on padding and where a piece begins. Gives the trained cells."""
    labels = sheet.cells(name, spans, kind)
    trained: Bools = labels != IGNORE
    sheet.note_cell(first(trained & (labels != ids)), spans, "labels", name, labels, "neither its id nor -100")
    stray = other_than(IGNORE, labels, *spans.empty)
    sheet.note_cell(stray, spans, "padding", name, labels, "which trains on padding")
    if in_rows and (piece := first(trained[spans.starts])) is not None:
        fault = "which trains the first token of a piece"
        sheet.note_cell(int(spans.starts[piece]), spans, "boundaries", name, labels, fault)
    trained[spans.starts] = False
    return trained


def check_prompt(sheet: Sheet, name: str, trained: Bools, spans: Spans, prompts: Ints) -> None:
    """No token of a sequence's prompt is trained."""
    cell, labels = other_than(False, trained, spans.starts, prompts), arrow.lists(sheet.record[name])[0]
    sheet.note_cell(cell, spans, "labels", name, labels, "which trains the prompt")


def check_mask(sheet: Sheet, name: str, spans: Spans) -> Bools:
    """Gives the trained tokens of an answer. Formats 1 and 2 have no such column, and train them all."""
    if sheet.manifest.format_version < 3 and name not in sheet.record.schema.names:
        return np.ones(total(spans.widths), bool)
    mask = sheet.cells(name, spans, pa.list_(pa.int8()))
    sheet.note_cell(first((mask != 0) & (mask != 1)), spans, "labels", name, mask, "neither 0 nor 1")
    return np.asarray(mask != 0)


def check_positions(sheet: Sheet, name: str, spans: Spans, kind: pa.DataType) -> None:
    """They are 0 where a piece or the padding begins, and rise by 1 everywhere else."""
    positions = sheet.cells(name, spans, kind)
    _check_steps(sheet, name, positions, spans, 1, 0, "but positions count from 0 in each piece and in the padding")


def check_attention(sheet: Sheet, name: str, spans: Spans, kind: pa.DataType) -> None:
    """1 in a row's first piece, 2 in its second, and 0 in the padding."""
    numbers = np.zeros(len(spans.boundaries), np.int64)
    numbers[np.searchsorted(spans.boundaries, spans.starts)] = ramps(spans.counts) + 1
    fault = "which is not its piece's number from 1, or 0 for padding"
    _check_steps(sheet, name, sheet.cells(name, spans, kind), spans, 0, numbers, fault)


def _check_steps(
    sheet: Sheet, name: str, values: Ints, spans: Spans, step: int, firsts: Ints | int, fault: str
) -> None:
    wrong = np.empty(len(values), bool)
    np.not_equal(values[1:], values[:-1] + np.int32(step) if step else values[:-1], out=wrong[1:])
    wrong[spans.boundaries] = values[spans.boundaries] != firsts
    sheet.note_cell(first(wrong), spans, "boundaries", name, values, fault)


def check_lengths(sheet: Sheet, name: str, spans: Spans, entries: int | None) -> None:
    """Each row lists its pieces' lengths, then its padding's if it has any, then zeros up to `entries` if given."""
    listed = spans.counts + (spans.padding > 0)
    layout = Spans(listed, np.ones_like(listed), listed if entries is None else np.full_like(listed, entries))
    values = sheet.cells(name, layout, LIST if entries is None else pa.list_(pa.int32(), entries))
    lengths = np.zeros(len(values), np.int64)
    lengths[span_indexes(layout.starts, listed)] = np.diff(spans.boundaries, append=total(spans.widths))
    fault = "which is not the length of that piece or of the padding"
    sheet.note_cell(first(values != lengths), layout, "boundaries", name, values, fault)


def check_verdicts(sheet: Sheet, name: str) -> None:
    wrong = arrow.numbers(sheet.column(name, pa.bool_())) != sheet.placed.pieces.label
    sheet.note(first(wrong), "labels", f"{name} is the opposite of its record's")
