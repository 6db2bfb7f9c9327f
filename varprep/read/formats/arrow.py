"""Arrow IPC, as a stream (which is what `datasets` saves) or as a file (Feather)."""

from collections.abc import Iterator

import pyarrow as pa

from varprep.errors import VarprepError
from varprep.read.blocks import Block
from varprep.read.opening import Opened
from varprep.read.outputs import own_output
from varprep.read.tables import decoding, table_blocks

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cut(opened: Opened) -> Iterator[Block]:
    batches = _file_batches(opened) if opened.stream.peek(6) == b"ARROW1" else _stream_batches(opened)
    with decoding(opened.name, "Arrow"):
        yield from table_blocks(batches, opened.name, opened.block_size, opened.limit)


def _stream_batches(opened: Opened) -> Iterator[tuple[pa.RecordBatch, int]]:
    while True:
        reader = pa.ipc.open_stream(pa.PythonFile(opened.stream, mode="r"))
        for batch in reader:
            is_last = opened.stream.peek(len(_END_OF_STREAM) + 1) == _END_OF_STREAM
            yield _checked(batch, opened), (is_last and opened.size) or opened.stored.position
        # To pyarrow, a stream that is cut between two batches is whole.
        if opened.stream.tail != _END_OF_STREAM:
            raise VarprepError(f"{opened.name}: the Arrow stream is cut off. Download or write it again.")
        if not opened.stream.peek(1):
            return


def _file_batches(opened: Opened) -> Iterator[tuple[pa.RecordBatch, int]]:
    with opened.seekable() as stored:
        file, size = pa.ipc.open_file(stored), opened.size or opened.stored.position
        for index in range(file.num_record_batches):
            yield _checked(file.get_batch(index), opened), size * (index + 1) // file.num_record_batches


def _checked(batch: pa.RecordBatch, opened: Opened) -> pa.RecordBatch:
    if any(key.startswith(b"varprep") for key in batch.schema.metadata or ()):
        raise own_output(opened.name, opened.path)
    # Arrow trusts a file's offsets, and a damaged one would crash the process.
    batch.validate(full=True)
    return batch
