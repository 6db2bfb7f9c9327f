"""What the start of a CSV file says: its separator, and which row holds the column names.

DuckDB's sniffer can't do this. One row with a cell too many makes it skip all the rows above as a title. Told to
ignore errors, it finds no title, and in neither mode does it find one that a spreadsheet padded with separators.
"""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from varprep.errors import VarprepError
from varprep.read.opening import Opened
from varprep.read.stream import HEAD

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # for a file of one column, where a comma is text; no decoded file holds this character
_TITLE_ROWS, _SAMPLE_ROWS = 12, 200
USUAL_NAME = re.compile(
    "text|content|document|sentence|body|prompt|completion|response|question|answer|instruction|input|output"
    "|messages|conversations|chosen|rejected|label|id|input_ids",
    re.IGNORECASE,
)


class Dialect(NamedTuple):
    separator: str
    quoted: bool
    names: tuple[str, ...] = ()
    """The column names as written, without the empty ones at the end."""
    spaced: bool = False
    """A space follows every separator, and is no part of the cell."""

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        csv.field_size_limit(2**31 - 1)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.spaced, strict=strict)


class _Row:
    def __init__(self, cells: list[str], last_line: int, separator: str) -> None:
        self.cells, self.last_line, self.separator, self.before_gap = cells, last_line, separator, False
        self.filled = [cell.strip() for cell in cells if cell.strip()]
        self.could_be_names = all(map(_could_be_name, self.filled))
        self.has_usual_name = any(map(USUAL_NAME.fullmatch, self.filled))


def find_dialect(opened: Opened) -> tuple[Dialect, int] | None:
    """The dialect, and how many lines come before the first record. None for a file of blank lines."""
    text, options, quoted = _start(opened), opened.options, opened.options.csv_quotes == "parse"
    if text.startswith("```"):
        raise VarprepError(f"{opened.name} line 1: a Markdown fence encloses the table. Remove its two lines.")
    if stated := re.match(r'"?sep=(.)"?[,;\t]*\r?\n', text, re.IGNORECASE):
        text = "\n" + text[stated.end() :]
    given = options.csv_separator or (stated and stated[1])
    if names := tuple(options.csv_columns or ()):
        fitting = max(_SEPARATORS, key=lambda s: sum(len(row.cells) == len(names) for row in _rows(text, s, quoted)))
        return Dialect(given or (fitting if len(names) > 1 else _NO_SEPARATOR), quoted, names), bool(stated)
    if not (rows := _likeliest_table(text, given or _SEPARATORS, quoted)):
        return None
    header, place = rows[0], f"{opened.name} line {rows[0].last_line}"
    if not header.could_be_names and not header.has_usual_name:
        raise VarprepError(
            f"{place}: this looks like a record, not like column names. "
            "Name the columns with --csv-columns, or pass --format text."
        )
    if twice := [cell for cell, count in Counter(header.filled).items() if count > 1]:
        raise VarprepError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    separator = given or (header.separator if len(header.cells) > 1 else _NO_SEPARATOR)
    width = max(place for place, cell in enumerate(header.cells, 1) if cell.strip())
    seconds = [row.cells[1] for row in rows if len(row.cells) > 1]
    unquoted = [cell for cell in seconds[1:] if f'{header.separator}"' + cell.replace('"', '""') not in text]
    spaced = len(seconds) > 1 and all(cell.startswith(" ") for cell in [seconds[0], *unquoted])
    return Dialect(separator, quoted, tuple(header.cells[:width]), spaced), header.last_line


def looks_like_table(opened: Opened) -> bool:
    """Whether text of no stated format is surely CSV: several names, then rows of as many cells."""
    rows = _likeliest_table(_start(opened), _SEPARATORS, True)
    if not rows or len((header := rows[0]).filled) < 2 or _fit(rows) < 0.8:
        return False
    are_identifiers = all(re.fullmatch(r"[A-Za-z_]\w*|", cell) for cell in header.cells)
    return header.could_be_names and (header.has_usual_name or (are_identifiers and header.last_line == 1))


def _start(opened: Opened, size: int = HEAD) -> str:
    """The first `size` bytes, or more if they end in what could be a very wide header."""
    text = (head := opened.stream.peek(size)).decode(errors="replace")
    if len(head) == size < opened.limit and text.count("\n") <= _TITLE_ROWS:
        tables = [_rows(text, separator, True) for separator in opened.options.csv_separator or _SEPARATORS]
        if any(row.could_be_names and len(row.cells) > HEAD // 256 for rows in tables for row in rows):
            return _start(opened, 4 * size)
    # A row that is cut short would count against its own separator.
    return text if size == HEAD or len(head) < size else text[: text.rfind("\n") + 1 or None]


def _likeliest_table(text: str, separators: str, quoted: bool) -> list[_Row]:
    """The rows from the header on, under the separator that explains them best."""

    def rank(rows: list[_Row]) -> tuple[float, ...]:
        named, width = rows[0].could_be_names, len(rows[0].cells)
        return named and rows[0].has_usual_name, named, width > 1, _fit(rows), width

    tables = filter(None, (_rows(text, separator, quoted) for separator in separators))
    return max((rows[_header_index(rows) :] for rows in tables), key=rank, default=[])


def _fit(rows: list[_Row]) -> float:
    """The share of the later rows that are as wide as the first."""
    return sum(len(row.cells) == len(rows[0].cells) for row in rows[1:]) / max(len(rows) - 1, 1)


def _header_index(rows: list[_Row]) -> int:
    """The first row, unless a later one is plainly the header and all above it could be a title."""
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if row.could_be_names and row.has_usual_name:
            set_apart = 0 < index <= 4 and rows[index - 1].before_gap and not row.before_gap
            if set_apart or all(_is_title(title, row) for title in rows[:index]):
                return index
            break
    usual_width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if len(row.cells) == usual_width > 1 and (len(row.filled) > 1 or not row.cells[0].strip()):
            return index if row.could_be_names and all(_is_title(title, row) for title in rows[:index]) else 0
    return 0


def _is_title(row: _Row, header: _Row) -> bool:
    if len(header.filled) == len(row.filled) == 1:
        return " " in row.filled[0]
    return len(row.filled) < len(header.filled) or not row.could_be_names


def _could_be_name(cell: str) -> bool:
    is_sentence = " " in cell and cell[-1] in ".!?。"
    return len(cell) <= 64 and len(cell.split()) <= 6 and not (is_sentence or re.fullmatch(r"[-+]?\d[\d.,:/ -]*", cell))


def _rows(text: str, separator: str, quoted: bool) -> list[_Row]:
    """The first rows that are not blank."""
    reader = Dialect(separator, quoted).reader(io.StringIO(text.replace("\0", " "), newline="\n"), strict=False)
    rows: list[_Row] = []
    with contextlib.suppress(csv.Error):
        for cells in islice(reader, _SAMPLE_ROWS):
            if any(map(str.strip, cells)):
                rows.append(_Row(cells, reader.line_num, separator))
            elif rows:
                rows[-1].before_gap = True
    return rows
