"""Arrow IPC, as a stream (which is what `datasets` saves) or as a file (Feather), and any Arrow table as records."""

import contextlib
import json
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import pyarrow as pa

from varprep.base.frozen import frozen
from varprep.errors import RecordError, VarprepError
from varprep.read.blocks import Block, BytesBlock, ParsedRecords, Record, collect, one_a_line
from varprep.read.listing import own_output_error
from varprep.read.opening import OpenedFile, too_large

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cut(opened: OpenedFile) -> Iterator[Block]:
    batches = _file_batches(opened) if opened.stream.peek(6) == b"ARROW1" else _stream_batches(opened)
    with arrow_errors(opened.name, "Arrow"):
        yield from table_blocks(batches, opened.name, opened.block_size, opened.limit)


def _stream_batches(opened: OpenedFile) -> Iterator[tuple[pa.RecordBatch, int]]:
    while True:
        reader = pa.ipc.open_stream(pa.PythonFile(opened.stream, mode="r"))
        for batch in reader:
            is_last = opened.stream.peek(len(_END_OF_STREAM) + 1) == _END_OF_STREAM
            yield _check_batch(batch, opened), (is_last and opened.size) or opened.stored.position
        # To pyarrow, a stream that is cut between two batches is whole.
        if opened.stream.tail != _END_OF_STREAM:
            raise VarprepError(f"{opened.name}: the Arrow stream is cut off. Download or write it again.")
        if not opened.stream.peek(1):
            return


def _file_batches(opened: OpenedFile) -> Iterator[tuple[pa.RecordBatch, int]]:
    with opened.seekable() as stored:
        file, size = pa.ipc.open_file(stored), opened.size or opened.stored.position
        for index in range(file.num_record_batches):
            yield _check_batch(file.get_batch(index), opened), size * (index + 1) // file.num_record_batches


def _check_batch(batch: pa.RecordBatch, opened: OpenedFile) -> pa.RecordBatch:
    if any(key.startswith(b"varprep") for key in batch.schema.metadata or ()):
        raise own_output_error(opened.name, opened.path)
    # Arrow trusts a file's offsets, and a damaged one would crash the process.
    batch.validate(full=True)
    return batch


@frozen
class TableBlock(BytesBlock):
    """Its bytes are an Arrow IPC stream."""

    @property
    def parsing(self) -> str:
        return "arrow"

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        table = pa.ipc.open_stream(self.data).read_all()
        rows: list[Record] = [{} for _ in range(len(table))]
        faults: dict[int, RecordError] = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            if columns is not None and name not in columns:
                continue
            values, failures = _decode_column(column)
            for row, value in zip(rows, values, strict=True):
                row[name] = value
            if columns is not None:
                for index, cause in failures.items():
                    faults[index] = RecordError("unreadable value", f"{name!r} can't be read ({cause}). Fix the row.")
        if not faults:
            return one_a_line(rows)
        return collect(((index + 1, faults.get(index, row)) for index, row in enumerate(rows)), len(rows))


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
                yield TableBlock(reached - counted, serialize(held))
                held, size, counted = [], 0, reached
            held.append(part)
            size, row, done = size + part.nbytes, row + len(part), done + len(part)
            reached = before + (after - before) * done // len(batch)
        before = after
    if held:
        yield TableBlock(before - counted, serialize(held))


@contextlib.contextmanager
def arrow_errors(name: str, format: str) -> Iterator[None]:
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


def serialize(batches: list[pa.RecordBatch]) -> bytes:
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


def _decode_column(column: pa.ChunkedArray) -> tuple[list[Any], dict[int, str]]:
    """A column's values, and by their index the cause for those that can't be decoded. Bytes stand in for them."""
    try:
        return _values(column), {}
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [str(error).encode()], {0: str(error)}
    cells = [_decode_column(column.slice(index, 1)) for index in range(len(column))]
    return [values[0] for values, _ in cells], {index: cause[0] for index, (_, cause) in enumerate(cells) if cause}


def _values(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_timestamp(column.type):  # Python's datetime can't hold nanoseconds
        column = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    values: list[Any] = column.to_pylist()
    if pa.types.is_floating(column.type):  # NaN is how pandas writes an empty cell
        return [value if value == value else None for value in values]
    convert = _to_json(column.type)
    return values if convert is None else _convert_values(values, convert)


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
        return inner and (lambda values: _convert_values(values, inner))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return _text_if_utf8
    if pa.types.is_decimal(kind):
        return float
    return str if pa.types.is_temporal(kind) else None


def _convert_values(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _text_if_utf8(value: bytes) -> str | bytes:
    """Some writers store text as bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
