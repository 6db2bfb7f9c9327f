"""The header of a table that a person made, as CSV or in a spreadsheet: which row it is, and the records below it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from varprep.errors import RecordError, VarprepError
from varprep.read.blocks import Record

TITLE_ROWS = 12
"""The header is among so many rows, not counting blank ones."""
SAMPLE_ROWS = 200
USUAL_NAME = re.compile(
    "text|content|document|sentence|body|prompt|completion|response|question|answer|instruction|input|output"
    "|messages|conversations|chosen|rejected|label|id|input_ids",
    re.IGNORECASE,
)
NOT_A_HEADER, POSSIBLE_HEADER, CERTAIN_HEADER = range(3)


@dataclass
class TableRow:
    """A row that is not blank."""

    cells: list[str]
    line: int
    """The line that it ends on, from 1."""
    is_before_blank: bool = False

    def __post_init__(self) -> None:
        self.filled = [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def could_be_names(self) -> bool:
        return all(map(could_be_name, self.filled))

    @property
    def has_usual_name(self) -> bool:
        return any(map(USUAL_NAME.fullmatch, self.filled))


def rows_of(numbered: Iterable[tuple[int, list[str]]]) -> list[TableRow]:
    rows: list[TableRow] = []
    for line, cells in numbered:
        if any(map(str.strip, cells)):
            rows.append(TableRow(cells, line))
        elif rows:
            rows[-1].is_before_blank = True
    return rows


def could_be_name(cell: str) -> bool:
    """Whether a cell is short, and neither a sentence nor a number."""
    is_sentence = " " in cell and cell[-1] in ".!?。"
    return len(cell) <= 64 and len(cell.split()) <= 6 and not (is_sentence or re.fullmatch(r"[-+]?\d[\d.,:/ -]*", cell))


def header_score(rows: Sequence[TableRow], index: int) -> int:
    """How surely this row is the header, with nothing but a title above it."""
    row = rows[index]
    if not row.could_be_names:
        return NOT_A_HEADER
    is_below_title = all(_is_title(above, row) for above in rows[:index])
    if row.has_usual_name:
        is_set_apart = 0 < index <= 4 and rows[index - 1].is_before_blank and not row.is_before_blank
        is_first_of_its_kind = not any(above.could_be_names and above.has_usual_name for above in rows[:index])
        return CERTAIN_HEADER if is_first_of_its_kind and (is_below_title or is_set_apart) else NOT_A_HEADER
    usual_width = Counter(len(other.cells) for other in rows[index:]).most_common(1)[0][0]
    has_columns = len(row.cells) == usual_width > 1 and (len(row.filled) > 1 or not row.cells[0].strip())
    return POSSIBLE_HEADER if has_columns and is_below_title else NOT_A_HEADER


def _is_title(row: TableRow, header: TableRow) -> bool:
    if len(header.filled) == len(row.filled) == 1:
        return " " in row.filled[0]
    return len(row.filled) < len(header.filled) or not row.could_be_names or _is_a_remark(row, header)


def _is_a_remark(row: TableRow, header: TableRow) -> bool:
    """A comment, or words with a comma and a space in them, above a header that has no such space."""
    if row.has_usual_name:
        return False
    is_spaced, is_header_spaced = (any(cell.startswith(" ") for cell in one.cells[1:]) for one in (row, header))
    return row.cells[0].startswith(("# ", "//")) or (is_spaced and not is_header_spaced)


def column_names(header: TableRow, place: str) -> tuple[str, ...]:
    """The names as written, without the empty ones at the end. `place` is for errors."""
    if not header.could_be_names and not header.has_usual_name:
        raise VarprepError(
            f"{place}: this looks like a record, not like column names. Name the columns with --csv-columns."
        )
    if twice := [cell for cell, count in Counter(header.filled).items() if count > 1]:
        raise VarprepError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    return tuple(header.cells[:width])


def record_of(cells: list[str], names: tuple[str, ...], remedy: str) -> Record | RecordError | None:
    """None for a blank row, and for the header again where files were joined. `remedy` is for a ragged row."""
    if not any(map(str.strip, cells)) and not (cells == [""] and len(names) == 1):
        return None
    if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
        return RecordError(
            "wrong number of cells", f"the header has {len(names)} cells and this row {len(cells)}. {remedy}"
        )
    if len(names) > 1 and cells[1] == names[1] and (cells[0].lstrip("\ufeff"), *cells[1 : len(names)]) == names:
        return None
    record = dict(zip(names, cells, strict=False))
    if record.pop("", None) is not None:
        for place, name in enumerate(names):
            # A first column with no name holds the rows' labels, as pandas and R write them.
            if not name and (" " in cells[place].strip() if place == 0 else cells[place].strip()):
                record.setdefault(name_of_column(names, place), cells[place])
    return record


def name_of_column(names: tuple[str, ...], place: int) -> str:
    """A column with no header is named by its number."""
    return names[place] if place < len(names) and names[place] else f"column_{place + 1}"
