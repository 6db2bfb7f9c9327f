"""CSV and TSV. Every cell stays the text that was written."""

import contextlib
import csv
import io
import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from varprep.errors import RecordError, VarprepError
from varprep.read import header
from varprep.read.blocks import Block, ParsedRecords, Record, TextBlock, collect
from varprep.read.header import TableRow
from varprep.read.lines import whole_lines
from varprep.read.opening import HEAD, OpenedFile, not_utf8, too_large

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # for a file of one column, where a comma is text; no decoded file holds this character
_OTHER_SEPARATOR = re.compile(r"""[\w "]+([\^~:#@*$!=¦§¬\x01-\x08\x0e-\x1f])[\w"][\w "]*(?:\1[\w "]+)*""")
_BARE_CR = re.compile(rb"\r(?!\n)")
_QUOTES_REMEDY = "Write a quote within a cell as two, or pass --csv-quotes text if no cell is enclosed in quotes."
_WIDTH_REMEDY = "Enclose in quotes a cell that holds a separator or a line break, or check --csv-separator."


class CsvDialect(NamedTuple):
    separator: str
    is_quoted: bool
    names: tuple[str, ...] = ()
    is_spaced: bool = False
    """A space follows every separator, and is no part of the cell."""

    def reader(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        csv.field_size_limit(2**31 - 1)
        quoting: Any = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.is_spaced, strict=strict
        )


def cut(opened: OpenedFile) -> Iterator[Block]:
    found = _find_dialect(opened)
    if found is None:
        if any(data.strip(b' \t\r\n,;"') for data in opened.stream.chunks()):
            raise VarprepError(f"{opened.name}: no column names at the start. Put them on the first line.")
        return
    dialect, header_lines = found
    held: list[str] = []
    held_size = row_start = row_size = 0
    line = 1

    def lines() -> Iterator[str]:
        nonlocal held_size, row_size
        for text in chain.from_iterable(map(_lines, whole_lines(opened))):
            held.append(text)
            held_size += len(text)
            row_size += len(text)
            if row_size > opened.limit + 1:
                hint = "Look for a quote that is never closed. "
                raise too_large(opened.name, f"line {line + row_start}", opened.limit, hint)
            yield text

    # Only parsing tells a line end within a quoted cell from the end of a row.
    every = lines()
    for _ in islice(every, header_lines):
        row_size = 0
    reader, ended = dialect.reader(every), False
    while not ended:
        row_start, row_size = len(held), 0
        try:
            ended = next(reader, None) is None
        except csv.Error as error:
            if len(held) - row_start > 1 or "end of data" in str(error):
                line += row_start + _lines_before_open_quote("".join(held[row_start:]), dialect.separator)
                fault = "a quote opens here and is never closed"
                raise VarprepError(f"{opened.name} line {line}: {fault}. {_QUOTES_REMEDY}") from None
        if held and (ended or held_size >= opened.block_size):
            data = "".join(held).encode(errors="surrogateescape")
            yield TextBlock(opened.advance(), data, parse_rows, (dialect, header_lines))
            line, held_size, header_lines = line + len(held), 0, 0
            held.clear()


def parse_rows(data: bytes, dialect: CsvDialect, skipped: int) -> ParsedRecords:
    """The rows after the first `skipped` lines."""
    lines, is_utf8 = _lines(data), _is_utf8(data)

    def numbered() -> Iterator[tuple[int, Record | RecordError]]:
        reader = dialect.reader(islice(lines, skipped, None))
        while (line := skipped + reader.line_num + 1) <= len(lines):
            try:
                cells = next(reader)
                if not is_utf8:
                    cells = [cell.encode(errors="surrogateescape").decode() for cell in cells]
            except csv.Error as error:
                yield line, _broken(error, dialect)
            except UnicodeDecodeError as error:
                yield line, not_utf8(error)
            else:
                if (record := header.record_of(cells, dialect.names, _WIDTH_REMEDY)) is not None:
                    yield line, record

    return collect(numbered(), len(lines))


def _broken(error: csv.Error, dialect: CsvDialect) -> RecordError:
    if dialect.separator != _NO_SEPARATOR:
        return RecordError("broken CSV", f"broken CSV ({error}). {_QUOTES_REMEDY}")
    cause = "broken CSV (text follows a closing quote, in a file that seems to have one column)"
    return RecordError("broken CSV", f"{cause}. If it has several, pass --csv-separator. {_QUOTES_REMEDY}")


def _lines(data: bytes) -> list[str]:
    """With their ends, and with a surrogate for each byte that is not UTF-8."""
    has_bare_cr = b"\r" in data and _BARE_CR.search(data)
    lines = data.splitlines(keepends=True) if has_bare_cr else io.BytesIO(data)  # the second is faster
    return list(map(bytes.decode, lines, repeat("utf-8"), repeat("surrogateescape")))


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _find_dialect(opened: OpenedFile) -> tuple[CsvDialect, int] | None:
    """The dialect, and how many lines come before the first record. None for a file of blank lines."""
    lines, options, is_quoted = _first_lines(opened), opened.options, opened.options.csv_quotes == "parse"
    if lines and lines[0].startswith("```"):
        raise VarprepError(f"{opened.name} line 1: a Markdown fence encloses the table. Remove its two lines.")
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE) if lines else None  # as Excel reads it
    if stated:
        lines[0] = "\n"
    given = options.csv_separator or (stated[1] if stated else None)
    if names := tuple(options.csv_columns or ()):

        def fitting_rows(separator: str) -> int:
            return sum(len(row.cells) == len(names) for row in _rows(lines, CsvDialect(separator, is_quoted)))

        separator = given or (max(_SEPARATORS, key=fitting_rows) if len(names) > 1 else _NO_SEPARATOR)
        return CsvDialect(separator, is_quoted, names), 1 if stated else 0
    if (table := _from_header_on(lines, given, is_quoted)) is None:
        return None
    separator, rows = table
    place = f"{opened.name} line {rows[0].line}"
    try:
        "".join(rows[0].cells).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        raise VarprepError(f"{place}: {not_utf8(error).message}") from None
    if separator == _NO_SEPARATOR and (other := _OTHER_SEPARATOR.fullmatch(rows[0].cells[0].strip())):
        shown = shlex.quote(other[1]) if other[1].isprintable() else f"$'\\x{ord(other[1]):02x}'"
        raise VarprepError(
            f"{place}: the header's names seem to be parted by {other[1]!r}. Pass --csv-separator {shown}, "
            "or --csv-separator , if it is one name."
        )
    names = header.column_names(rows[0], place)
    return CsvDialect(separator, is_quoted, names, _is_spaced(rows, separator, "".join(lines))), rows[0].line


def _first_lines(opened: OpenedFile) -> list[str]:
    """Enough of the start to hold a title and a header of any width."""
    size = HEAD
    while len(head := opened.stream.peek(size)) == size < opened.limit and len(head.splitlines()) <= header.TITLE_ROWS:
        size *= 4
    return _lines(head)


def _from_header_on(lines: list[str], given: str | None, is_quoted: bool) -> tuple[str, list[TableRow]] | None:
    """The separator, and the first rows without those of a title."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_SEPARATORS + ' "\r\n')]
    best, best_score = None, -1
    for number, line in filled[: header.TITLE_ROWS]:
        if best and not all(header.could_be_name(part.strip()) for part in re.split(f'["{_SEPARATORS}]', line)):
            continue
        separator = given or _separator_of(line)
        rows = _rows(lines, CsvDialect(separator, is_quoted))
        index = next((index for index, row in enumerate(rows) if row.line >= number), None)
        if index is not None and (score := header.header_score(rows, index)) > best_score:
            best, best_score = (separator, rows[index:]), score
        if best_score == header.CERTAIN_HEADER:
            break
    return best


def _separator_of(line: str) -> str:
    """Of one line. Given rows of prose too, the detector takes their commas for the separator."""
    if not any(separator in line for separator in _SEPARATORS):
        return _NO_SEPARATOR
    import clevercsv

    sample = line[:2000].replace("\0", " ").encode(errors="replace").decode()
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    return (dialect.delimiter if dialect else None) or _NO_SEPARATOR


def _rows(lines: list[str], dialect: CsvDialect) -> list[TableRow]:
    reader, numbered = dialect.reader(lines, strict=False), []
    with contextlib.suppress(csv.Error):
        for cells in islice(reader, header.SAMPLE_ROWS):
            numbered.append((reader.line_num, cells))
    return header.rows_of(numbered)


def _is_spaced(rows: list[TableRow], separator: str, text: str) -> bool:
    """Whether a space follows the first separator in the header, and in every row that has no quote there."""
    seconds = [row.cells[1] for row in rows if len(row.cells) > 1]
    if len(seconds) < 2 or not seconds[0].startswith(" "):
        return False
    return all(cell.startswith(" ") or f'{separator}"' + cell.replace('"', '""') in text for cell in seconds)


def _lines_before_open_quote(row: str, separator: str) -> int:
    between = re.escape(separator)
    whole_cell = re.compile(rf'(?:"[^"]*(?:""[^"]*)*"|(?!")[^{between}\n]*){between}')
    end = 0
    while cell := whole_cell.match(row, end):
        end = cell.end()
    return row.count("\n", 0, end)
