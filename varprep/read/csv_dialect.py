"""What the start of a CSV file says: its separator, and which row holds the column names."""

import contextlib
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from varprep.errors import VarprepError
from varprep.options.reading import ReadOptions

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"
"""For a file of one column, where a comma is text. No decoded file holds this character."""
USUAL_NAME = re.compile(
    "text|content|document|sentence|body|prompt|completion|response|question|answer|instruction|input|output"
    "|messages|conversations|chosen|rejected|label|id|input_ids",
    re.IGNORECASE,
)
_TITLE_ROWS = 12
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    names: tuple[str, ...]
    """As written, without the empty ones at the end."""
    spaced: bool = False
    """A space follows every separator, and is no part of the cell."""

    def __repr__(self) -> str:
        """Part of stored digests: see `blocks.stored_as`."""
        return f"Dialect(separator={self.separator!r}, quoted={self.quoted}, names={self.names}, spaced={self.spaced})"


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    last_line: int
    before_gap: bool

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def could_be_names(self) -> bool:
        return all(_could_be_name(cell) for cell in self.filled)

    @property
    def has_usual_name(self) -> bool:
        return any(map(USUAL_NAME.fullmatch, self.filled))


@dataclass(frozen=True)
class _Reading:
    """The start of the file, if `separator` is the right one."""

    separator: str
    header: _Row
    fit: float
    """The share of the later rows that are as wide as the header."""
    spaced: bool

    @property
    def rank(self) -> tuple[bool, bool, bool, float, int]:
        names = self.header.could_be_names
        wide = len(self.header.cells) > 1
        return names and self.header.has_usual_name, names, wide, self.fit, len(self.header.cells)


def find_dialect(head: bytes, name: str, options: ReadOptions) -> tuple[Dialect, int] | None:
    """The dialect, and the lines that come before the first record. None for a file of blank lines."""
    text, quoted = head.decode(errors="replace"), options.csv_quotes == "parse"
    if text.startswith("```"):
        raise VarprepError(f"{name} line 1: a Markdown fence encloses the table. Remove its two lines.")
    stated = re.match(r'"?sep=(.)"?[,;\t]*\r?\n', text, re.IGNORECASE)
    if stated:
        text = "\n" + text[stated.end() :]
    given = options.csv_separator or (stated and stated[1])
    if options.csv_columns:
        names = tuple(options.csv_columns)
        fitting = max(_SEPARATORS, key=lambda s: sum(len(row.cells) == len(names) for row in _rows(text, s, quoted)))
        return Dialect(given or (fitting if len(names) > 1 else _NO_SEPARATOR), quoted, names), bool(stated)
    best = _best_reading(text, given or _SEPARATORS, quoted)
    if best is None:
        return None
    cells, place = list(best.header.cells), f"{name} line {best.header.last_line}"
    if not best.header.could_be_names and not best.header.has_usual_name:
        raise VarprepError(
            f"{place}: this looks like a record, not like column names. "
            "Name the columns with --csv-columns, or pass --format text."
        )
    separator = given or (best.separator if len(cells) > 1 else _NO_SEPARATOR)
    while not cells[-1].strip():
        cells.pop()
    if twice := [cell for cell, count in Counter(best.header.filled).items() if count > 1]:
        raise VarprepError(f"{place}: two columns are named {twice[0]!r}. Rename one.")
    return Dialect(separator, quoted, tuple(cells), best.spaced), best.header.last_line


def looks_like_table(head: bytes) -> bool:
    """Whether text of no stated format is surely CSV: several names, then rows of as many cells."""
    text = head.decode(errors="replace")
    best = _best_reading(text, _SEPARATORS, True)
    if best is None or len(best.header.filled) < 2 or best.fit < 0.8:
        return False
    bare = all(re.fullmatch(r"[A-Za-z_]\w*|", cell) for cell in best.header.cells)
    return best.header.could_be_names and (best.header.has_usual_name or (bare and best.header.last_line == 1))


def _best_reading(text: str, separators: str, quoted: bool) -> _Reading | None:
    readings = []
    for separator in separators:
        if rows := _rows(text, separator, quoted):
            index = _header_index(rows)
            header, body = rows[index], rows[index + 1 :]
            fit = sum(len(row.cells) == len(header.cells) for row in body) / max(len(body), 1)
            seconds = [row.cells[1] for row in rows[index:] if len(row.cells) > 1]
            bare = [cell for cell in seconds[1:] if f'{separator}"' + cell.replace('"', '""') not in text]
            spaced = len(seconds) > 1 and all(cell.startswith(" ") for cell in [seconds[0], *bare])
            readings.append(_Reading(separator, header, fit, spaced))
    return max(readings, key=lambda reading: reading.rank, default=None)


def _header_index(rows: list[_Row]) -> int:
    """The first row, unless a later one is plainly the header and all above it could be a title."""
    usual_width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        above = rows[:index]
        if row.could_be_names and row.has_usual_name:
            set_apart = bool(above) and above[-1].before_gap
            if all(_is_title(title, row) or (set_apart and index <= 4 and not row.before_gap) for title in above):
                return index
            break
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        if len(row.cells) == usual_width > 1 and (len(row.filled) > 1 or not row.cells[0].strip()):
            return index if row.could_be_names and all(_is_title(title, row) for title in rows[:index]) else 0
    return 0


def _is_title(row: _Row, header: _Row) -> bool:
    if len(header.filled) == 1 and len(row.filled) == 1:
        return " " in row.filled[0]
    return len(row.filled) < len(header.filled) or not row.could_be_names


def _could_be_name(cell: str) -> bool:
    is_sentence = len(cell.split()) > 6 or (" " in cell and cell[-1] in ".!?。")
    return len(cell) <= 64 and not is_sentence and not re.fullmatch(r"[-+]?\d[\d.,:/ -]*", cell)


def _rows(text: str, separator: str, quoted: bool) -> list[_Row]:
    """The first rows that are not blank."""
    lines = io.StringIO(text.replace("\0", " "), newline="\n")
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows: list[_Row] = []
    with contextlib.suppress(csv.Error):
        for cells in islice(reader, _SAMPLE_ROWS):
            if any(map(str.strip, cells)):
                rows.append(_Row(cells, reader.line_num, False))
            elif rows:
                rows[-1] = _Row(rows[-1].cells, rows[-1].last_line, True)
    return rows
