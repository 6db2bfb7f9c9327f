"""The files in which a dataset remembers what was trained before it. Each is an Arrow stream named by its digest."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from varprep.base import arrow, digests
from varprep.base.arrays import Ints
from varprep.data.contents import HISTORY_FOLDER, Contents
from varprep.data.ledger import Ledger
from varprep.data.manifest import Manifest
from varprep.data.pieces import Pieces
from varprep.errors import VarprepError
from varprep.plan.coverage import Spans, Trained

Files = Mapping[str, bytes]
Columns = dict[str, Ints]

_SPANS = {"hash": "uint64", "start": "int32", "stop": "int32"}
TRAINED = {**_SPANS, "step": "int64"}
HELD_OUT = {"hash": "uint64"}
POOL = {**_SPANS, "length": "int32", "source": "int32", "example": "int64"}


def spans_of(pieces: Pieces) -> Spans:
    """What each piece holds of its example. Only text can be taken in parts, so any other piece stands for all."""
    stop = pieces.offset + pieces.length - pieces.head
    if pieces.plain.all():
        return Spans(pieces.hash, pieces.offset, stop)
    return Spans(
        pieces.hash, np.where(pieces.plain, pieces.offset, 0), np.where(pieces.plain, stop, pieces.full_length)
    )


def columns_of(pieces: Pieces) -> Columns:
    """The pieces as a pool lists them."""
    spans = spans_of(pieces)
    others = {name: getattr(pieces, name) for name in ("length", "source", "example")}
    return {"hash": spans.key, "start": spans.start, "stop": spans.stop, **others}


def spans_in(columns: Columns) -> Spans:
    return Spans(columns["hash"], columns["start"], columns["stop"])


def held_spans(columns: Columns) -> Spans:
    """The spans of a pool by their example's number, with no more tokens than each piece has."""
    return Spans(
        columns["example"], columns["start"], np.minimum(columns["stop"], columns["start"] + columns["length"])
    )


def write(files: dict[str, bytes], types: Mapping[str, str], columns: Columns) -> str:
    """Add a table to `files`, and give its path. Each column takes the narrowest unsigned type that holds it."""
    arrays = [arrow.flat(np.asarray(columns[name], np.min_scalar_type(columns[name].max(initial=0)))) for name in types]
    record, sink = pa.RecordBatch.from_arrays(arrays, list(types)), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, record.schema) as writer:
        writer.write_batch(record)
    data = sink.getvalue().to_pybytes()
    path = f"{HISTORY_FOLDER}{digests.of_bytes(data)}.arrow"
    files[path] = data
    return path


def read(files: Files, types: Mapping[str, str], path: str) -> Columns:
    try:
        record = pa.ipc.open_stream(pa.py_buffer(files[path])).read_next_batch()
        return {name: arrow.numbers(record[name]).astype(dtype, copy=False) for name, dtype in types.items()}
    except (KeyError, StopIteration, OSError, pa.ArrowException) as error:
        raise VarprepError(f"the history in {path} is missing or damaged. Build the dataset again.") from error


def trained_spans(files: Files, paths: Iterable[str]) -> Spans:
    return Spans.join([spans_in(read(files, _SPANS, path)) for path in paths])


def trained_before(contents: Contents) -> Trained:
    return Trained(trained_spans(contents.attachments, (steps.trained for steps in contents.manifest.history)))


def held_out_before(contents: Contents) -> Ints:
    """The hashes of the earlier runs' validation examples."""
    paths = sorted({steps.held_out for steps in contents.manifest.history if steps.held_out})
    return np.concatenate([np.zeros(0, np.uint64), *(read(contents.attachments, HELD_OUT, p)["hash"] for p in paths)])


def paths_of(manifest: Manifest) -> set[str]:
    """The files that a manifest refers to."""
    paths = {path for steps in manifest.history for path in (steps.trained, steps.held_out) if path}
    return paths | {path for pool in manifest.pools for path in (pool.pieces, *pool.after)}


def with_files(contents: Contents, files: Files) -> Contents:
    """With those of `files` and of its own history files that its manifest refers to, and no others."""
    wanted, known = paths_of(contents.manifest), {**contents.attachments, **files}
    others = {path: data for path, data in contents.attachments.items() if not path.startswith(HISTORY_FOLDER)}
    return contents.replace(attachments=others | {path: known[path] for path in sorted(wanted & known.keys())})


def lost_tokens(ledger: Ledger) -> int:
    """The tokens that were chosen for training and then taken away."""
    return ledger.cut.tokens + (ledger.all_dropped + ledger.held_out + ledger.unused).tokens
