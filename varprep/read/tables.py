"""Arrow tables to records, for the formats that store columns."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from varprep.base import digests
from varprep.errors import RecordError, VarprepError
from varprep.read.opening import too_large
from varprep.read.records import Record, Records, collect, one_a_line


@dataclass(frozen=True)
class TableBlock:
    size: int
    data: bytes
    """An Arrow IPC stream."""

    def load(self) -> "TableBlock":
        return self

    @property
    def digest(self) -> str:
        return digests.of_bytes(self.data)

    @property
    def parsing(self) -> str:
        return "arrow"

    def parse(self, columns: Collection[str] | None = None) -> Records:
        table = pa.ipc.open_stream(self.data).read_all()
        if columns is not None:
            table = table.select([index for index, name in enumerate(table.schema.names) if name in columns])
        try:
            return one_a_line(_rows(table))
        except (ValueError, OverflowError):
            return collect(((row + 1, _row(table.slice(row, 1))) for row in range(len(table))), len(table))


def table_blocks(
    batches: Iterable[tuple[pa.RecordBatch, int]], name: str, block_size: int, limit: int
) -> Iterator[TableBlock]:
    """Batches of any size, each with how many stored bytes lie behind it, cut and joined into blocks."""
    held: list[pa.RecordBatch] = []
    size = counted = before = reached = 0
    row = 1
    for batch, after in batches:
        schema = pa.schema([field.with_type(_sliceable(field.type)) for field in batch.schema])
        whole, done = batch if schema == batch.schema else batch.cast(schema), 0
        for part in _halves(whole, min(block_size, limit)):
            if part.nbytes > limit:
                raise too_large(name, f"row {row}", limit)
            if held and (size >= block_size // 2 or part.schema != held[0].schema):
                yield TableBlock(reached - counted, serialized(held))
                held, size, counted = [], 0, reached
            held.append(part)
            size, row, done = size + part.nbytes, row + len(part), done + len(part)
            reached = before + (after - before) * done // len(batch)
        before = after
    if held:
        yield TableBlock(before - counted, serialized(held))


@contextlib.contextmanager
def decoding(name: str, format: str) -> Iterator[None]:
    """Turn pyarrow's complaints about a file into one line."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split()).rstrip(".").encode("unicode_escape").decode()[:200]
        raise VarprepError(f"{name}: cut off, damaged or not {format} ({cause}). Download or copy it again.") from error


def _halves(batch: pa.RecordBatch, most: int) -> Iterator[pa.RecordBatch]:
    if len(batch) > 1 and batch.nbytes > most:
        yield from _halves(batch.slice(0, len(batch) // 2), most)
        yield from _halves(batch.slice(len(batch) // 2), most)
    elif len(batch):
        yield batch


def serialized(batches: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema.remove_metadata()) as writer:
        # Joining copies, so no byte of a neighbouring row reaches the digest.
        writer.write_batch(pa.concat_batches(batches))
    return bytes(sink.getvalue())


def _sliceable(kind: pa.DataType) -> pa.DataType:
    """`kind` without dictionaries and views, whose every slice drags the whole column's data along."""
    if pa.types.is_dictionary(kind):
        return _sliceable(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_sliceable(field.type)) for field in kind])
    if _is_list(kind) and (item := _sliceable(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return kind


def _rows(table: pa.Table) -> list[Record]:
    rows: list[Record] = [{} for _ in range(len(table))]
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_timestamp(column.type):  # Python's datetime can't hold nanoseconds
            column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
        values, convert = column.to_pylist(), _to_json(column.type)
        if pa.types.is_floating(column.type):  # NaN is how pandas writes an empty cell
            values = [value if value == value else None for value in values]
        for row, value in zip(rows, values if convert is None else _converted(values, convert), strict=True):
            row[name] = value
    return rows


def _row(table: pa.Table) -> Record | RecordError:
    try:
        return _rows(table)[0]
    except (ValueError, OverflowError) as error:
        return RecordError("unreadable value", f"a value can't be read ({error}). Fix the row.")


def _to_json(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """What turns a value of this type, as pyarrow gives it, into JSON's types. None if nothing needs doing."""
    if isinstance(kind, pa.BaseExtensionType):
        return json.loads if kind.extension_name == "arrow.json" else _to_json(kind.storage_type)
    if pa.types.is_struct(kind):
        converters = {field.name: convert for field in kind if (convert := _to_json(field.type))}
        # A struct has the keys of every record, and null for those that this one lacked.
        return lambda value: {
            key: converters[key](item) if key in converters else item for key, item in value.items() if item is not None
        }
    if pa.types.is_map(kind):
        convert_item = _to_json(kind.item_type)
        return lambda pairs: {
            key: convert_item(item) if convert_item and item is not None else item for key, item in pairs
        }
    if _is_list(kind):
        inner = _to_json(kind.value_type)
        return inner and (lambda values: _converted(values, inner))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return _text_if_utf8
    if pa.types.is_decimal(kind):
        return float
    return str if pa.types.is_temporal(kind) else None


def _converted(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _text_if_utf8(value: bytes) -> str | bytes:
    """Some writers store text as bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
