"""Tables and records that are already in memory. Each is cut into the blocks of an Arrow or a JSON Lines file."""

import base64
import datetime
import decimal
import io
import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import orjson

from varprep.base.image_bytes import is_image, to_file_bytes
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read.blocks import Block, ParsedRecords, TextBlock, collect, one_a_line
from varprep.read.from_json import all_records, one_record
from varprep.read.input_source import InputSource
from varprep.read.opening import STREAM_BLOCK, too_large

_BATCH_ROWS = 1000
_BAD = b"!"  # starts a line that holds, in place of JSON, what is wrong with the record


class InMemoryInput(InputSource):
    format, unit = "memory", "row"

    def __init__(self, name: str, given: Any, options: ReadOptions) -> None:
        super().__init__(name, None, None, options)
        if isinstance(given, str | bytes | Mapping) or not (is_table(given) or isinstance(given, Iterable)):
            raise UsageError(f"{name} is not a path, a table or an iterable of dicts. Pass one of those.")
        self._given = given
        self._peeked: deque[Block] = deque()
        self._failure: VarprepError | None = None

    def peek(self) -> Iterator[Block]:
        yield from tuple(self._peeked)
        try:
            for block in self._unread:
                self._peeked.append(block)
                yield block
        except VarprepError as error:  # it ended the records, so whoever reads them must get it too
            self._failure = error
            raise

    def _blocks(self) -> Iterator[Block]:
        while self._peeked:
            yield self._peeked.popleft()
        if self._failure:
            raise self._failure
        yield from self._unread

    @cached_property
    def _unread(self) -> Iterator[Block]:
        from varprep.read.from_arrow import table_blocks

        given, limit = self._given, int(self.options.max_record_size)
        if (batches := _arrow_batches(given)) is not None:
            return table_blocks(((batch, 0) for batch in batches), self.name, STREAM_BLOCK, limit)
        return _json_blocks(_frame_rows(given) if _is_a(given, "pandas", "DataFrame") else given, self.name, limit)


def as_inputs(given: Any) -> list[Any]:
    """What a Python caller passed, as a list of inputs. An iterable of anything but paths and tables is one input."""
    if isinstance(given, str | Mapping) or is_table(given) or not isinstance(given, Iterable):
        return [given]
    first = list(itertools.islice(rest := iter(given), 1))
    if not first or isinstance(first[0], str | os.PathLike) or is_table(first[0]):
        return [*first, *rest]
    return [given if isinstance(given, Sequence) else (record for part in (first, rest) for record in part)]


def is_table(given: Any) -> bool:
    is_arrow = hasattr(given, "__arrow_c_stream__") and (hasattr(given, "schema") or hasattr(given, "columns"))
    return is_arrow or _is_a(given, "datasets", "Dataset", "IterableDataset")


def _is_a(given: Any, package: str, *classes: str) -> bool:
    """`isinstance`, without importing a package that the caller doesn't use."""
    return any(isinstance(given, getattr(sys.modules.get(package), name, ())) for name in classes)


def _arrow_batches(given: Any) -> Iterable[Any] | None:
    """None where the records are Python objects. Arrow would give their dicts one order of keys and type of number."""
    import pyarrow as pa

    if _is_a(given, "pandas", "DataFrame"):
        if not given.columns.is_unique:
            raise UsageError("two columns of the DataFrame have the same name. Rename one.")
        return None if "object" in map(str, given.dtypes) else pa.table(given.reset_index(drop=True)).to_batches()
    if _is_a(given, "datasets", "Dataset"):
        if given.format["type"] == "custom":  # only iterating applies `with_transform`
            return None
        given = given.with_format("arrow", None if given.format["output_all_columns"] else given.format["columns"])
    elif _is_a(given, "datasets", "IterableDataset") and given.features:
        given = given.with_format("arrow")
    else:
        return pa.RecordBatchReader.from_stream(given) if hasattr(given, "__arrow_c_stream__") else None
    return (batch for table in given.iter(_BATCH_ROWS) for batch in table.combine_chunks().to_batches())


def _frame_rows(frame: Any) -> Iterator[Any]:
    for start in range(0, len(frame), _BATCH_ROWS):
        yield from frame.iloc[start : start + _BATCH_ROWS].to_dict("records")


def _json_blocks(records: Iterable[Any], name: str, limit: int) -> Iterator[Block]:
    held = bytearray()
    for row, line in enumerate(map(_json_line, records), 1):
        if len(line) > limit:
            raise too_large(name, f"row {row}", limit)
        held += line + b"\n"
        if len(held) >= STREAM_BLOCK // 2:
            yield TextBlock(0, bytes(held), _parse)
            held.clear()
    yield TextBlock(0, bytes(held), _parse)


def _parse(data: bytes) -> ParsedRecords:
    if (values := all_records(io.BytesIO(data))) is not None:
        return one_a_line(values)
    records = [
        RecordError("unreadable value", line[1:].decode()) if line.startswith(_BAD) else one_record(line)
        for line in data.splitlines()
    ]
    return collect(enumerate(records, 1), len(records))


def _json_line(record: Any) -> bytes:
    try:
        return orjson.dumps(record, _as_json, orjson.OPT_PASSTHROUGH_DATETIME)
    except TypeError:
        try:  # orjson refuses huge integers, lone surrogates and keys that are not text, and hides the cause
            return json.dumps(record, default=_as_json).encode()
        except (TypeError, ValueError, RecursionError) as error:
            return _BAD + f"a value can't be read ({error}). Convert it, or remove its column.".encode()


def _as_json(value: Any) -> Any:
    """What a Parquet file's reader would make of the value."""
    if _is_a(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if _is_a(value, "PIL.Image", "Image"):
        value = to_file_bytes(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            if not is_image(value):
                raise
            return f"data:;base64,{base64.b64encode(value).decode()}"
    raise TypeError(f"its type is {type(value).__name__}")
