"""Arrow IPC, as a stream (which is what `datasets` saves) or as a file (Feather)."""

from collections.abc import Iterator

import pyarrow as pa

from varprep.errors import VarprepError
from varprep.sources.blocks import Block, Cutting
from varprep.sources.opening import Opened
from varprep.sources.tables import decoding, table_blocks

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def cut(opened: Opened) -> Cutting:
    return Cutting(_file_blocks(opened) if opened.stream.peek(6) == b"ARROW1" else _stream_blocks(opened))


def _stream_blocks(opened: Opened) -> Iterator[Block]:
    with decoding(opened.name, "Arrow"):
        yield from table_blocks(_checked(_stream_batches(opened)), opened, opened.advance)


def _stream_batches(opened: Opened) -> Iterator[pa.RecordBatch]:
    while True:
        reader = pa.ipc.open_stream(pa.PythonFile(opened.stream, mode="r"))
        if any(key.startswith(b"varprep") for key in reader.schema.metadata or ()):
            raise VarprepError(f"{opened.name}: this is varprep's own output. Pass it to a later stage, such as pack.")
        yield from reader
        # To pyarrow, a stream that is cut between two batches is whole.
        if opened.stream.tail != _END_OF_STREAM:
            raise VarprepError(f"{opened.name}: the Arrow stream is cut off. Download or write it again.")
        if not opened.stream.peek(1):
            return


def _file_blocks(opened: Opened) -> Iterator[Block]:
    with opened.seekable() as stored, decoding(opened.name, "Arrow"):
        file = pa.ipc.open_file(stored)
        count = file.num_record_batches
        done = counted = 0

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal done
            for done in range(1, count + 1):
                yield file.get_batch(done - 1)

        def advance() -> int:
            nonlocal counted
            before, counted = counted, (opened.size or opened.stored.position) * done // count
            return counted - before

        yield from table_blocks(_checked(batches()), opened, advance)


def _checked(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        # Arrow trusts a file's offsets, and a damaged one would crash the process.
        batch.validate(full=True)
        yield batch
