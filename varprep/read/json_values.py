"""JSON whose records are not lines: the items of an array, or objects in a row however they are laid out.

A streaming parser would stop at the first broken item and give no lines. So this only finds where items end, and
`json_records` parses them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from varprep.base.arrays import Ints
from varprep.errors import VarprepError
from varprep.read.blocks import Block, TextBlock
from varprep.read.json_records import all_records, one_record
from varprep.read.opening import Opened, too_large
from varprep.read.records import Records, collect

_SPACE = b" \t\r\n"
_BETWEEN = _SPACE + b","
_QUOTE, _NEWLINE, _COMMA, _OPEN, _CLOSE = range(1, 6)
_MARKS = {b'"': _QUOTE, b"\n": _NEWLINE, b",": _COMMA, b"[": _OPEN, b"{": _OPEN, b"]": _CLOSE, b"}": _CLOSE}
_KINDS = bytes(_MARKS.get(bytes([byte]), 0) for byte in range(256))


@dataclass
class Scanner:
    """Finds where values end, a chunk at a time and without parsing them."""

    depth: int = 0
    in_string: bool = False
    escaping: bool = False

    def scan(self, chunk: bytes) -> tuple[Ints, int | None]:
        """Each place in `chunk` where a value has ended, and that of a bracket which closes more than was opened."""
        plain = b"_" + chunk[1:] if self.escaping else chunk
        plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self.escaping = plain.endswith(b"\\")
        every = np.frombuffer(plain.translate(_KINDS), np.uint8)
        places = np.flatnonzero(every != 0)
        if not len(places):
            return places, None
        kinds = every[places]
        quotes = np.cumsum(kinds == _QUOTE, dtype=np.int32) + self.in_string
        # No string spans lines, so a stray quote confuses one line and not the rest of the file.
        inside = (quotes - np.maximum.accumulate(quotes * (kinds == _NEWLINE))) & 1 == 1
        self.in_string = bool(inside[-1])
        structure = ~inside & (kinds >= _COMMA)
        places, kinds = places[structure], kinds[structure]
        depths = self.depth + np.cumsum((kinds == _OPEN).astype(np.int32) - (kinds == _CLOSE), dtype=np.int64)
        if len(depths):
            self.depth = int(depths[-1])
        ends, stray = places[depths == 0] + 1, places[depths < 0]
        return (ends[ends <= stray[0]], int(stray[0])) if len(stray) else (ends, None)


def value_blocks(opened: Opened) -> Iterator[Block]:
    stream, name = opened.stream, opened.name
    line = 1 + _skip_space(opened)
    in_array = stream.peek(1) == b"["
    stream.read(in_array)
    # The lines before the first record belong to the first block.
    scanner, held, lines_before, line = Scanner(), bytearray(), line - 1, 1
    while chunk := stream.read(opened.block_size):
        ends, closer = scanner.scan(chunk)
        ends = np.append(ends, [] if closer is None else [closer]).astype(np.int64) + len(held)
        held += chunk
        for start in _oversized(held, ends, closer is None, opened.limit):
            place = f"line {line + lines_before + _newlines_before_value(held, start)}"
            raise too_large(name, place, opened.limit, "Look for a bracket that is never closed. ")
        data = bytes(held[: ends[-1]]) if len(ends) else b""
        del held[: len(data)]
        if len(ends):
            yield TextBlock(opened.advance(), data, parse_values, (ends.tobytes(), lines_before))
            line, lines_before = line + lines_before + data.count(b"\n"), 0
        if closer is not None:
            _require_end(opened, bytes(held), in_array, line)
            return
    line += lines_before + _newlines_before_value(held, 0)
    if held.strip(_BETWEEN):
        raise VarprepError(
            f"{name} line {line}: the JSON that starts here never ends. "
            "The file is cut off, or a bracket or a quote is missing."
        )
    if in_array:
        raise VarprepError(f"{name} line {line}: the JSON array has no closing bracket. The file may be cut off.")


def parse_values(data: bytes, ends: bytes, lines_before: int) -> Records:
    texts, starts = [], []
    for start, end in pairwise([0, *np.frombuffer(ends, np.int64).tolist()]):
        if text := data[start:end].lstrip(_BETWEEN):
            texts.append(text.rstrip(_BETWEEN))
            starts.append(end - len(text))
    newlines = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    lines, span = np.searchsorted(newlines, starts) + lines_before + 1, lines_before + len(newlines)
    if (values := all_records(texts)) is not None:
        return Records(values, lines, [], span)
    return collect(zip(lines.tolist(), map(one_record, texts), strict=True), span)


def _skip_space(opened: Opened) -> int:
    newlines = 0
    while (ahead := opened.stream.peek()) and ahead[0] in _SPACE:
        newlines += opened.stream.read(len(ahead) - len(ahead.lstrip(_SPACE))).count(b"\n")
    return newlines


def _oversized(held: bytearray, ends: Ints, is_open: bool, limit: int) -> list[int]:
    bounds = np.concatenate([[0], ends, [len(held)] if is_open else []]).astype(np.int64)
    starts: list[int] = bounds[:-1][np.diff(bounds) > limit].tolist()
    return starts


def _newlines_before_value(held: bytearray, start: int) -> int:
    return held.count(b"\n", 0, len(held) - len(held[start:].lstrip(_BETWEEN)))


def _require_end(opened: Opened, rest: bytes, in_array: bool, line: int) -> None:
    """`rest` starts with a closing bracket. It must be the array's, and the last thing in the file."""
    if not in_array or not rest.startswith(b"]"):
        raise VarprepError(f"{opened.name} line {line}: this {chr(rest[0])} closes nothing. Fix the JSON before it.")
    after = rest[1:].lstrip(_SPACE)
    line += rest.count(b"\n", 0, len(rest) - len(after)) + (0 if after else _skip_space(opened))
    if after or opened.stream.peek(1):
        raise VarprepError(
            f"{opened.name} line {line}: more follows the end of the JSON array. Give each array a file of its own; "
            'if each is one record, write it as an object, such as {"messages": [...]}.'
        )
