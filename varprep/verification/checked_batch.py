"""A batch of stored rows under inspection, and where its provenance says that their sequences lie."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Bools, Ints, ends_of, run_sums, starts_of, total
from varprep.base.frozen import frozen
from varprep.model.contents import PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.row_schema import Column
from varprep.verification.problems import UnreadableError, first, require


@frozen
class CellLayout:
    """Rows of these `widths`, each with `counts` sequences and then padding. Cells are counted through all rows."""

    lengths: Ints
    counts: Ints
    widths: Ints
    align: Ints | int = 1
    """After each sequence there is a gap of padding, up to the next multiple of this."""
    fixed_width: int | None = None
    """The width that the Arrow type states, if it states one."""
    shared: Ints | int = 0
    """In a tree, the first tokens of each sequence that lie in the cells of earlier ones. `lengths` lacks them."""

    @classmethod
    def unpadded(cls, lengths: Ints) -> "CellLayout":
        return cls(lengths, np.ones(len(lengths), np.int64), lengths)

    @cached_property
    def gaps(self) -> Ints:
        return np.asarray(-self.lengths % self.align)

    @cached_property
    def padding(self) -> Ints:
        if self.widths is self.lengths:
            return np.zeros(len(self.widths), np.int64)
        return np.asarray(self.widths - run_sums(self.lengths + self.gaps, self.counts))

    @cached_property
    def rows(self) -> Ints:
        """The row of each sequence."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def starts(self) -> Ints:
        """The first cell of each sequence."""
        if self.widths is self.lengths:
            return starts_of(self.lengths)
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
        """The first cell of each sequence and of each row's padding, rising."""
        return np.sort(np.concatenate([self.starts, self.padding_starts[self.padding > 0]]), kind="stable")


@dataclass
class CheckedBatch:
    """It gives only columns of the declared type and shape, and notes each fault with its row."""

    record: pa.RecordBatch
    placed: PlacedPieces
    manifest: Manifest
    faults: list[tuple[int, str, str]] = field(default_factory=list)

    @cached_property
    def rows(self) -> Ints:
        """The row of each piece."""
        return np.repeat(np.arange(len(self.placed.counts)), self.placed.counts)

    def array(self, name: str, kind: pa.DataType, *, nullable: bool = False) -> pa.Array:
        if self.record.schema.names.count(name) != 1:
            raise UnreadableError("shape", f"it needs one column {name}, and has {', '.join(self.record.schema.names)}")
        array = self.record[name]
        if array.type != kind:
            raise UnreadableError("shape", f"{name} is {array.type}, not {kind}")
        if not nullable and _has_null(array):
            rows = (_has_null(pa.array([value], kind)) for value in array.to_pylist())
            raise UnreadableError("shape", f"{name} holds a null", next((i for i, bad in enumerate(rows) if bad), 0))
        return array

    def lists(self, column: Column, fixed_width: int | None) -> tuple[Ints, Ints]:
        """The values of a column that has a list for each row, and the length of each list."""
        entry = pa.from_numpy_dtype(np.dtype(column.dtype))
        entry = pa.list_(entry, column.size) if column.size and column.role.is_per_token else entry
        return arrow.lists(self.array(column.name, pa.list_(entry, fixed_width or -1)))

    def cells(self, column: Column, layout: CellLayout) -> Ints:
        (values, widths), due = self.lists(column, layout.fixed_width), layout.widths
        require(widths != due, "shape", lambda i: f"{column.name} has {widths[i]:,} values, not {due[i]:,}")
        return values

    def note(self, row: int | None, check: str, fault: str) -> None:
        if row is not None:
            self.faults.append((int(row), check, fault))

    def note_first(self, is_wrong: Bools, rows: Ints, check: str, fault: str) -> None:
        """For entries that lie in these rising rows."""
        if (index := first(is_wrong)) is not None:
            self.note(rows[index], check, fault)

    def note_cell(self, cell: int | None, layout: CellLayout, column: Column, check: str, fault: str) -> None:
        if cell is not None:
            row = int(np.searchsorted(ends_of(layout.widths), cell, side="right"))
            value = arrow.lists(self.record[column.name])[0][cell]
            self.note(row, check, f"{column.name}[{cell - total(layout.widths[:row])}] is {value}, {fault}")


def _has_null(array: pa.Array) -> bool:
    return bool(array.null_count or (array.type.num_fields and _has_null(array.values)))
