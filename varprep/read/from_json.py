"""JSON. A file with a record on each line is cut at line ends; `json_documents` finds the records of any other."""

import codecs
import functools
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import jiter

from varprep.errors import RecordError
from varprep.options.reading import suffix_of
from varprep.read.blocks import Block, ParsedRecords, Record, TextBlock, collect, one_a_line
from varprep.read.json_documents import NO_KEYS, JsonDocument
from varprep.read.lines import cut_lines, with_lf
from varprep.read.opening import OpenedFile, not_utf8

_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")
_NO_LINE = 0
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_parse_finite = functools.partial(jiter.from_json, allow_inf_nan=False)


def cut(opened: OpenedFile) -> Iterable[Block]:
    if opened.options.field is None and _has_a_record_a_line(opened):
        return cut_lines(opened, parse_lines)
    return _document_blocks(opened)


def parse_lines(data: bytes) -> ParsedRecords:
    if data.find(b"\n", 0, -1) < 0:  # its lines may end in CR alone
        data = with_lf(data)
    # One call for each line: joined into an array, two broken halves could pass for a record.
    if (values := all_records(io.BytesIO(data))) is not None:
        return one_a_line(values)
    lines = io.BytesIO(data).readlines()
    return collect(((number, one_record(line)) for number, line in enumerate(lines, 1) if line.strip()), len(lines))


def parse_items(data: bytes, sizes: bytes, lines: bytes, span: int) -> ParsedRecords:
    """JSON texts end to end. `sizes` and `lines` are arrays of int64, with an entry for each.

    A text whose line is `_NO_LINE` has the other keys of the wrapper of the records that follow it.
    """
    import numpy as np

    bounds = itertools.pairwise(itertools.accumulate(array("q", sizes), initial=0))
    texts = [data[start:stop] for start, stop in bounds]
    numbers, values = array("q", lines), all_records(texts)
    if values is not None and _NO_LINE not in numbers:
        return ParsedRecords(values, np.frombuffer(lines, np.int64), [], span)
    return collect(_with_wrapper_keys(zip(numbers, values or map(one_record, texts), strict=True)), span)


def _with_wrapper_keys(
    numbered: Iterable[tuple[int, Record | RecordError]],
) -> Iterator[tuple[int, Record | RecordError]]:
    """A record's own value outranks its wrapper's."""
    shared: Record | RecordError = {}
    for line, value in numbered:
        if line == _NO_LINE:
            shared = value
        elif isinstance(shared, RecordError) or isinstance(value, RecordError):
            yield line, value if isinstance(value, RecordError) else shared
        else:
            yield line, value | {key: one for key, one in shared.items() if value.get(key) is None}


def all_records(texts: Iterable[bytes]) -> list[Record] | None:
    """The records, with no Python code run for each. None unless every text is an ordinary object."""
    try:
        values = list(map(_parse_finite, texts))
    except ValueError:
        return None
    return values if set(map(type, values)) <= {dict} else None


def one_record(text: bytes) -> Record | RecordError:
    text = text.removeprefix(codecs.BOM_UTF8)  # files that were joined end to end have one where each began
    try:
        value = jiter.from_json(text)
    except ValueError as error:
        return _unparsable(text, str(error))
    if b"NaN" in text:
        value = _nan_as_null(value)
    if isinstance(value, list) and set(map(type, value)) == {dict}:
        return {"messages": value}
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return RecordError("not an object", f'the record is {kind}. Write each as an object, such as {{"text": ...}}.')
    return value


def _nan_as_null(value: Any) -> Any:
    """NaN is how pandas writes an empty cell."""
    if isinstance(value, dict):
        return dict(zip(value, map(_nan_as_null, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(_nan_as_null, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _unparsable(text: bytes, complaint: str) -> RecordError:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    if "recursion limit" in complaint:
        return RecordError("nested too deeply", "the record is nested more than 200 levels deep. Flatten it.")
    cause, line, column = re.split(" at line | column ", complaint)
    near = text.split(b"\n")[int(line) - 1][max(int(column) - 1, 0) :][:24].decode(errors="ignore")
    if "hex escape" in cause:
        cause = "half of a surrogate pair, as of an emoji that was cut in two,"
    place = "its end" if cause.startswith("EOF") or not near else repr(near)
    return RecordError("broken JSON", f"broken JSON ({cause} at {place}). Fix the record.")


def _has_a_record_a_line(opened: OpenedFile) -> bool:
    """Whether the first line ends a value, sound or broken. Where that is unclear, the suffix tells."""
    lines = [line for line in map(bytes.strip, opened.stream.peek().splitlines()) if line]
    is_named_so = suffix_of(opened.name) in _LINES_SUFFIXES
    if lines and lines[0].startswith(b"["):  # one array, unless each line is a chat's messages
        return len(lines) > 1 and lines[0].endswith(b"]")
    if len(lines) < 2:
        return is_named_so
    if lines[0].endswith(b"},"):  # objects with commas between them
        return False
    if lines[0].endswith((b"{", b"[", b",", b":")):  # the value goes on, or the line was cut there
        return is_named_so and all(line.startswith(b"{") for line in lines)
    return True


def _document_blocks(opened: OpenedFile) -> Iterator[Block]:
    document, before = JsonDocument(opened), 0
    texts: list[str] = []
    lines, size, wrapper_keys = array("q"), 0, NO_KEYS

    def block(span: int) -> Block:
        settings = array("q", map(len, texts)).tobytes(), lines.tobytes(), span
        return TextBlock(opened.advance(), "".join(texts).encode("latin-1"), parse_items, settings)

    for line, text in document.records():
        if size >= opened.block_size:
            yield block(line - 1 - before)
            texts, lines, size, before = [], array("q"), 0, line - 1
            wrapper_keys = NO_KEYS
        if document.wrapper_keys != wrapper_keys:
            texts.append(wrapper_keys := document.wrapper_keys)
            lines.append(_NO_LINE)
        texts.append(text)
        lines.append(line - before)
        size += len(text)
    if texts:
        yield block(document.line - before)
