"""CSV and TSV. Every cell stays the text that was written."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

from varprep.errors import RecordError, VarprepError
from varprep.read.blocks import Block, TextBlock
from varprep.read.csv_dialect import Dialect, find_dialect
from varprep.read.encodings import undecodable
from varprep.read.lines import whole_lines
from varprep.read.opening import Opened, too_large
from varprep.read.records import Record, Records, collect

_QUOTES_REMEDY = "Write a quote within a cell as two, or pass --csv-quotes text if no cell is enclosed in quotes."
_NUL = "\udc00"
"""Stands in for NUL, which the csv module of Python 3.10 refuses."""


def parse_rows(data: bytes, dialect: Dialect, skipped: int) -> Records:
    """The rows after the first `skipped` lines."""
    plain = _plain_lines(data)
    lines = plain or _odd_lines(data)

    def numbered() -> Iterator[tuple[int, Record | RecordError]]:
        reader = dialect.reader(islice(lines, skipped, None))
        while (line := skipped + reader.line_num + 1) <= len(lines):
            try:
                cells = next(reader)
                if plain is None:
                    cells = [cell.replace(_NUL, "\0").encode(errors="surrogateescape").decode() for cell in cells]
            except csv.Error as error:
                yield line, _broken(error)
            except UnicodeDecodeError as error:
                yield line, undecodable(error)
            else:
                if (record := _record(cells, dialect.names)) is not None:
                    yield line, record

    return collect(numbered(), len(lines))


def cut(opened: Opened) -> Iterator[Block]:
    found = find_dialect(opened)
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
        for text in chain.from_iterable(_plain_lines(data) or _odd_lines(data) for data in whole_lines(opened)):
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
            data = "".join(held).replace(_NUL, "\0").encode(errors="surrogateescape")
            yield TextBlock(opened.advance(), data, parse_rows, (dialect, header_lines))
            line, held_size, header_lines = line + len(held), 0, 0
            held.clear()


def _plain_lines(data: bytes) -> list[str] | None:
    try:
        return None if b"\0" in data else list(map(bytes.decode, io.BytesIO(data)))
    except UnicodeDecodeError:
        return None


def _odd_lines(data: bytes) -> list[str]:
    """With a surrogate for each NUL and each byte that is not UTF-8."""
    return [line.decode(errors="surrogateescape").replace("\0", _NUL) for line in io.BytesIO(data)]


def _record(cells: list[str], names: tuple[str, ...]) -> Record | RecordError | None:
    """None for a blank row, and for the header again where files were joined."""
    if not any(map(str.strip, cells)) and not (cells == [""] and len(names) == 1):
        return None
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        return RecordError(
            "wrong number of cells",
            f"the header has {len(names)} cells and this row {len(cells)}. "
            "Enclose in quotes a cell that holds a separator or a line break, or check --csv-separator.",
        )
    if len(names) > 1 and cells[0].lstrip("\ufeff") == names[0] and tuple(cells[1 : len(names)]) == names[1:]:
        return None
    record = dict(zip(names, cells, strict=False))
    record.pop("", None)
    return record


def _broken(error: csv.Error) -> RecordError:
    if "new-line" in str(error):
        return RecordError("broken CSV", "a cell holds a carriage return. Enclose it in quotes.")
    return RecordError("broken CSV", f"text follows a cell's closing quote. {_QUOTES_REMEDY}")


def _lines_before_open_quote(row: str, separator: str) -> int:
    between = re.escape(separator)
    whole_cell = re.compile(rf'(?:"[^"]*(?:""[^"]*)*"|(?!")[^{between}\n]*){between}')
    end = 0
    while cell := whole_cell.match(row, end):
        end = cell.end()
    return row.count("\n", 0, end)
