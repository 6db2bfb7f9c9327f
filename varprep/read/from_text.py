"""Plain text: a document for each line, paragraph or file. Line ends become LF, and nothing else changes."""

import re
from collections.abc import Iterable, Iterator

from varprep.errors import RecordError
from varprep.read.blocks import Block, ParsedRecords, Record, TextBlock, collect, one_a_line
from varprep.read.lines import cut_lines, whole_lines, with_lf
from varprep.read.opening import OpenedFile, not_utf8, too_large

_UP_TO_LAST_BLANK_LINE = re.compile(rb"(?s:.*\n)?[ \t\r\f\v]*\n")
_HINT = "Check --text-unit. "


def cut(opened: OpenedFile) -> Iterable[Block]:
    if opened.options.text_unit == "line":
        return cut_lines(opened, parse_lines)
    return _paragraph_blocks(opened) if opened.options.text_unit == "paragraph" else _whole_file(opened)


def parse_lines(data: bytes) -> ParsedRecords:
    lines = _lines(data)
    try:
        if all(map(bytes.strip, lines)):
            return one_a_line([{"text": text} for text in map(bytes.decode, lines)])
    except UnicodeDecodeError:
        pass
    return collect(((number, _record(line)) for number, line in enumerate(lines, 1) if line.strip()), len(lines))


def parse_paragraphs(data: bytes) -> ParsedRecords:
    lines = _lines(data)
    return collect(((number, _record(text)) for number, text in _paragraphs(lines)), len(lines))


def parse_file(data: bytes) -> ParsedRecords:
    return collect([(1, _record(with_lf(data)))], data.count(b"\n") + (not data.endswith(b"\n")))


def _whole_file(opened: OpenedFile) -> Iterator[Block]:
    data = opened.stream.read(opened.limit + 1)
    if len(data) > opened.limit:
        raise too_large(opened.name, "line 1", opened.limit, _HINT)
    yield TextBlock(opened.advance(), data, parse_file)


def _paragraph_blocks(opened: OpenedFile) -> Iterator[Block]:
    held, line = bytearray(), 1
    for data in map(with_lf, whole_lines(opened)):
        held += data
        if not opened.stream.peek(1):
            end = len(held)
        elif match := _UP_TO_LAST_BLANK_LINE.match(data):
            end = len(held) - len(data) + match.end()
        else:
            end = 0
        if len(held) - end > opened.limit or end > opened.limit:
            _check_sizes(opened, bytes(held), line)
        if end:
            yield TextBlock(opened.advance(), bytes(held[:end]), parse_paragraphs)
            line += held.count(b"\n", 0, end)
            del held[:end]


def _check_sizes(opened: OpenedFile, data: bytes, line: int) -> None:
    start = 0
    for end, after in [*(gap.span() for gap in re.finditer(rb"(?:\A|\n)\s*(?:\n|\Z)", data)), (len(data), 0)]:
        if end - start > opened.limit:
            line += data.count(b"\n", 0, start)
            raise too_large(opened.name, f"line {line}", opened.limit, _HINT)
        start = after


def _paragraphs(lines: list[bytes]) -> Iterator[tuple[int, bytes]]:
    start = 0
    for index, line in enumerate([*lines, b""]):
        if not line.strip():
            if index > start:
                yield start + 1, b"\n".join(lines[start:index])
            start = index + 1


def _lines(data: bytes) -> list[bytes]:
    return with_lf(data).removesuffix(b"\n").split(b"\n") if data else []


def _record(data: bytes) -> Record | RecordError:
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError as error:
        return not_utf8(error)
