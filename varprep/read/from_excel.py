"""Excel and OpenDocument workbooks. As in CSV, every cell becomes text."""

import contextlib
import itertools
import math
import zipfile
from collections.abc import Container, Iterator
from typing import Any
from xml.etree import ElementTree

import orjson

from varprep.base.frozen import frozen
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.read import header
from varprep.read.blocks import Block, BytesBlock, ParsedRecords, Record, collect
from varprep.read.excel_formulas import unsaved_formulas
from varprep.read.opening import OpenedFile, too_large

_WIDTH_REMEDY = "Give every column a name, or clear the cells beside the table."
_UNSAVED = "#UNSAVED"

Cells = tuple[list[str], list[int]]
"""A row's cells, and the places of those that hold an error such as #N/A, or a formula with no value."""


@frozen
class SheetBlock(BytesBlock):
    """Its bytes are a line of JSON with the `Cells` of each row."""

    names: tuple[str, ...]
    skipped: int
    """The rows at its start that hold the title and the header."""

    @property
    def parsing(self) -> str:
        return repr(("excel", self.names, self.skipped))

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        rows = list(map(orjson.loads, self.data.splitlines()))
        below_header = itertools.islice(enumerate(rows, 1), self.skipped, None)
        records = ((number, self._record(cells, errors, columns)) for number, (cells, errors) in below_header)
        return collect(((number, record) for number, record in records if record is not None), len(rows))

    def _record(
        self, cells: list[str], errors: list[int], columns: Container[str] | None
    ) -> Record | RecordError | None:
        if not cells:
            return None
        record = header.record_of(cells + [""] * (len(self.names) - len(cells)), self.names, _WIDTH_REMEDY)
        if not isinstance(record, dict):
            return record
        for place in errors:
            name = header.name_of_column(self.names, place)
            if name not in record:
                continue
            if cells[place] == _UNSAVED and _is_needed(name, columns):
                return RecordError(
                    "unreadable value",
                    f"{name!r} holds a formula with no saved value. Open the workbook in a spreadsheet program and "
                    "save it.",
                )
            if columns is not None and name in columns:
                return RecordError("unreadable value", f"{name!r} holds the error {record[name]}. Fix its formula.")
            record[name] = record[name].encode()
        return record


def _is_needed(name: str, columns: Container[str] | None) -> bool:
    """Before the columns are chosen, the usual ones count: a whole column of formulas would hide the records' shape."""
    if columns is None:
        return bool(header.USUAL_NAME.fullmatch(name.strip())) and name.strip().lower() != "id"
    return name in columns


def cut(opened: OpenedFile) -> Iterator[Block]:
    sheet, formulas = _load_sheet(opened)
    if sheet is None:
        return
    if opened.options.csv_columns:
        names, skipped = tuple(opened.options.csv_columns), 0
    else:
        first = itertools.islice(enumerate(_rows(sheet), 1), sheet.start[0], sheet.start[0] + header.SAMPLE_ROWS)
        rows = header.rows_of((number, cells + [""] * (sheet.width - len(cells))) for number, (cells, _) in first)
        if not rows:
            raise VarprepError(f"{opened.name}: no column names at the start. Put them in the first row.")
        top = rows[max(range(min(len(rows), header.TITLE_ROWS)), key=lambda index: header.header_score(rows, index))]
        names, skipped = header.column_names(top, f"{opened.name} row {top.line}"), top.line
    held, counted, last = bytearray(), 0, max([sheet.end[0], *formulas]) + 1
    for number, cells in enumerate(_with_formulas(_rows(sheet, skipped), formulas, sheet.start[1], last), 1):
        line = orjson.dumps(cells, option=orjson.OPT_APPEND_NEWLINE)
        if len(line) > opened.limit:
            raise too_large(opened.name, f"row {number}", opened.limit)
        held += line
        if number == last or (len(held) >= opened.block_size and number > skipped):
            reached = (opened.size or opened.stored.position) * number // last
            yield SheetBlock(reached - counted, bytes(held), names, skipped)
            held, counted, skipped = bytearray(), reached, 0


def _with_formulas(rows: Iterator[Cells], formulas: dict[int, list[int]], margin: int, count: int) -> Iterator[Cells]:
    """`count` rows, with a mark in each cell whose formula has no value. `margin` columns lie left of the table."""
    for index in range(count):
        cells, errors = next(rows, ([], []))
        for place in (column - margin for column in formulas.get(index, ()) if column >= margin):
            cells += [""] * (place + 1 - len(cells))
            cells[place] = _UNSAVED
            errors.append(place)
        yield cells, errors


def _load_sheet(opened: OpenedFile) -> tuple[Any, dict[int, list[int]]]:
    """The sheet that `--sheet` names or the only visible one that holds a table, and its `unsaved_formulas`.

    The sheet is None if all are empty.
    """
    try:
        import python_calamine as calamine
    except ImportError:
        raise VarprepError(
            f"{opened.name}: reading a workbook needs python-calamine, and so Python 3.11. Save it as CSV."
        ) from None
    wanted = opened.options.sheet
    try:
        with opened.seekable() as file, calamine.load_workbook(file) as workbook:
            listed = [sheet for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
            names = [sheet.name for sheet in listed]
            if wanted is None:
                chosen = [sheet.name for sheet in listed if sheet.visible == calamine.SheetVisibleEnum.Visible]
            elif not (chosen := [name for name in names if name.casefold() == wanted.casefold()]):
                raise UsageError(
                    f"{opened.name} has no sheet {wanted!r}. Pass --sheet with one of: {', '.join(names)}."
                )
            sheets = [sheet for name in chosen if (sheet := _with_merged_cells(workbook, name)).start is not None]
            sheets = [sheet for sheet in sheets if not _is_notes(sheet)] or sheets
            if len(sheets) > 1:
                filled = ", ".join(sheet.name for sheet in sheets)
                raise UsageError(f"{opened.name} has several sheets. Pass --sheet with one of: {filled}.")
            return (sheets[0], unsaved_formulas(file, sheets[0].name)) if sheets else (None, {})
    except calamine.PasswordError:
        raise VarprepError(f"{opened.name}: the workbook has a password. Save a copy without one.") from None
    except (calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        cause = " ".join(str(error).split())[:200]
        raise VarprepError(f"{opened.name}: can't be read as a workbook ({cause}). Save it again, or as CSV.") from None


def _is_notes(sheet: Any) -> bool:
    """A few lines in one column, such as a "Read me", with no cell that is a column's usual name."""
    if sheet.width > 1 or sheet.height > header.TITLE_ROWS:
        return False
    return not any(header.USUAL_NAME.fullmatch(cell.strip()) for cells, _ in _rows(sheet) for cell in cells)


def _with_merged_cells(workbook: Any, name: str) -> Any:
    import python_calamine as calamine

    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # in OpenDocument
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _rows(sheet: Any, header_rows: float = math.inf) -> Iterator[Cells]:
    """Every row from the sheet's first, without the empty cells at its end.

    Below `header_rows`, a cell that is merged down over several rows belongs to each of them.
    """
    import python_calamine as calamine

    merged: dict[int, list[tuple[int, int]]] = {}
    with contextlib.suppress(calamine.MergedCellsNotSupported, calamine.MergedCellsNotLoaded):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if top >= header_rows and 0 <= left - sheet.start[1] < sheet.width:
                merged.setdefault(top, []).append((left - sheet.start[1], bottom))
    carried: dict[int, tuple[Any, int]] = {}  # by column, a merged value and its last row
    for index, values in enumerate(sheet.iter_rows(preserve_errors=True)):
        for column, bottom in merged.get(index, ()):
            carried[column] = values[column], bottom
        for column, (value, bottom) in carried.items():
            if index <= bottom:
                values[column] = value
        cells = list(map(_text, values))
        while cells and not cells[-1].strip():
            cells.pop()
        yield cells, [place for place, value in enumerate(values) if isinstance(value, calamine.CellError)]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):  # a spreadsheet shows 15 digits
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    return str(getattr(value, "value", value))  # an error has its text there
