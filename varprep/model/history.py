"""The files in which a dataset remembers what was trained before it. Each is an Arrow stream named by its digest."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from varprep.base import arrow, digests, large
from varprep.base.arrays import Ints, run_sums
from varprep.errors import VarprepError
from varprep.model.contents import HISTORY_FOLDER, Contents
from varprep.model.grouping import by_hash
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Spans, TrainedCounts, TrainedSpans

Files = Mapping[str, bytes]
Columns = dict[str, Ints]
Recount = Callable[[Pieces], Pieces]
"""Counts the trained tokens of some parts of chats, which takes their masks."""
_Counted = tuple[Ints | slice, TrainedCounts]

_SPANS = {"hash": "uint64", "start": "int32", "stop": "int32"}
TRAINED = {**_SPANS, "step": "int64"}
HELD_OUT = {"hash": "uint64"}
POOL = {**_SPANS, "length": "int32", "source": "int32", "example": "int64"}
"""An entry of length 0 is a stretch in which the piece that covers it has nothing to train."""


def spans_of(pieces: Pieces) -> Spans:
    """What each piece trains of its example. A chat or a pair stands for all, however it was cut, but for a window."""
    if pieces.plain.all() and not pieces.lists_segments:
        return Spans(pieces.hash, pieces.offset, large.compute(np.add, pieces.offset, pieces.length))

    def of(some: Pieces) -> tuple[Ints, Ints]:
        start, stop = some.last_span() if some.plain.any() else (some.offset, some.offset)
        last = np.where(some.is_window, some.window_stop, some.full_length)
        return np.where(some.plain, start, some.window_start), np.where(some.plain, stop, last)

    light = pieces.only("offset", "plain", "full_length")
    return Spans(pieces.hash, *large.concatenate_all(of(light[chunk]) for chunk in light.chunks()))


def with_parts(pieces: Pieces, parts: Spans, recount: Recount | None = None) -> Pieces:
    """With each piece that is a key of `parts` cut down to what trains that stretch of its example.

    Without `recount`, the `trained` of a chat's part is out of date.
    """
    is_text = large.take(pieces.plain, parts.key) != 0
    if len(texts := parts.take(is_text)):
        pieces = pieces.patch(
            texts.key, Pieces.join(_text_parts(pieces, texts.take(c)) for c in large.chunks(len(texts)))
        )
    if len(chats := parts.take(~is_text)):
        windows = chat_parts(pieces, chats)
        pieces = pieces.patch(chats.key, windows.map(recount) if recount else windows)
    return pieces


def _text_parts(pieces: Pieces, parts: Spans) -> Pieces:
    """These stretches of text, each keyed by its piece. A BOS that outlived a cut stays with the stretch after it."""
    whole = pieces.take(parts.key)
    start, stop = whole.last_span()
    shift = whole.length - stop
    cut = whole.keep((np.where(parts.start > start, parts.start + shift, 0), parts.stop + shift))
    return cut.replace(trained=cut.length - 1)


def chat_parts(pieces: Pieces, parts: Spans) -> Pieces:
    """A window for each stretch: its piece up to the end of the stretch, with all before the stretch as context."""

    def cut(windows: Pieces) -> Pieces:
        segments = windows.segments
        places = segments.repeated(windows.offset) + segments.offsets
        context, length = (
            run_sums(np.clip(segments.repeated(edge) - places, 0, segments.length), segments.counts)
            for edge in (windows.window_start, windows.window_stop)
        )
        return windows.replace(context=context).keep((0, np.maximum(length, 1)))

    return pieces.take(parts.key).replace(window_start=parts.start, window_stop=parts.stop).map(cut)


def columns_of(pieces: Pieces) -> Columns:
    """The columns that a history file stores for these pieces."""
    spans = spans_of(pieces)
    others = {name: getattr(pieces, name) for name in ("length", "source", "example")}
    return {"hash": spans.key, "start": spans.start, "stop": spans.stop, **others}


def spans_in(columns: Columns) -> Spans:
    return Spans(columns["hash"], columns["start"], columns["stop"])


def write(files: dict[str, bytes], types: Mapping[str, str], columns: Columns) -> str:
    """Add a table to `files`, and give its path. Each column takes the narrowest unsigned type that holds it."""
    narrow = (_as_type(columns[name], np.min_scalar_type(columns[name].max(initial=0))) for name in types)
    record = pa.RecordBatch.from_arrays([arrow.flat(column) for column in narrow], list(types))

    def write_to(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, record.schema) as writer:
            writer.write_batch(record)
        return int(sink.tell())

    data = large.zeros(write_to(pa.MockOutputStream()), np.uint8)
    write_to(pa.FixedSizeBufferWriter(pa.py_buffer(data)))
    path = f"{HISTORY_FOLDER}{digests.of_bytes(data)}.arrow"
    files[path] = arrow.as_bytes(data)
    return path


def read(files: Files, types: Mapping[str, str], path: str) -> Columns:
    try:
        record = pa.ipc.open_stream(pa.py_buffer(files[path])).read_next_batch()
        return {name: _as_type(arrow.numbers(record[name]), np.dtype(dtype)) for name, dtype in types.items()}
    except (KeyError, StopIteration, OSError, pa.ArrowException) as error:
        raise VarprepError(f"the history in {path} is missing or damaged. Build the dataset again.") from error


def _as_type(column: Ints, dtype: np.dtype[Any]) -> Ints:
    return column if column.dtype == dtype and column.flags.c_contiguous else large.copy(column, dtype)


def trained_spans(files: Files, paths: Iterable[str]) -> Spans:
    return Spans.join([spans_in(read(files, _SPANS, path)) for path in paths])


def trained_before(contents: Contents) -> Spans:
    """What its history has spent."""
    return trained_spans(contents.attachments, (steps.trained for steps in contents.manifest.history))


def counts_of(
    spans: Spans, trained: Spans, times: Ints | None, owners: Ints, in_threads: Callable[..., Iterable[_Counted]]
) -> TrainedCounts:
    """`TrainedSpans(trained, times).counts(spans, owners)`, a group of examples at a time. `in_threads` is a `map`."""

    def count(group: list[Ints | slice]) -> _Counted:
        asked, earlier = group
        known = TrainedSpans(trained.take(earlier), None if times is None else times[earlier])
        return asked, known.counts(spans.take(asked), owners[asked])

    most, uneven = large.zeros(len(spans), np.int32), [large.Growing() for _ in range(4)]
    for asked, counts in in_threads(count, by_hash(spans.key, trained.key)):
        if isinstance(asked, slice):
            return counts
        most[asked] = counts.most
        found = asked[counts.uneven.key], counts.uneven.start, counts.uneven.stop, counts.uneven_counts
        for column, part in zip(uneven, found, strict=True):
            column.append(part)
    columns = [column.finish() for column in uneven]
    order = large.argsort(columns[0])
    key, start, stop, uneven_counts = (large.take(column, order) for column in columns)
    return TrainedCounts(most, Spans(key, start, stop), uneven_counts)


def passes_made(pieces: Pieces, counts: TrainedCounts, sources: int) -> NDArray[np.float64]:
    """For each source, how often its average token was trained."""
    sums, sizes = np.zeros(sources), np.zeros(sources)
    for chunk, some in counts.chunks():
        held = pieces[chunk]
        spans = spans_of(held)
        stretches, times = some.stretches(spans)
        lengths, source = held.length[stretches.key], held.source[stretches.key]
        of_chat = lengths * (stretches.lengths / spans.lengths[stretches.key])
        tokens = np.where(held.plain[stretches.key], np.minimum(stretches.lengths, lengths), of_chat)
        sums += np.bincount(source, tokens * times, sources)
        sizes += np.bincount(source, tokens, sources)
    return sums / np.maximum(sizes, 1)


def held_out_before(contents: Contents) -> Ints:
    """The hashes of the earlier runs' validation examples."""
    paths = sorted({steps.held_out for steps in contents.manifest.history if steps.held_out})
    tables = (read(contents.attachments, HELD_OUT, path) for path in paths)
    return large.concatenate([np.zeros(0, np.uint64), *(table["hash"] for table in tables)])


def paths_of(manifest: Manifest) -> set[str]:
    """The files that a manifest refers to."""
    paths = {path for steps in manifest.history for path in (steps.trained, steps.held_out) if path}
    return paths | {path for pool in manifest.pools for path in (pool.pieces, *pool.after)}


def with_files(contents: Contents, files: Files) -> Contents:
    """With those of `files` and of its own history files that its manifest refers to, and no others."""
    wanted, known = paths_of(contents.manifest), {**contents.attachments, **files}
    others = {path: data for path, data in contents.attachments.items() if not path.startswith(HISTORY_FOLDER)}
    return contents.replace(attachments=others | {path: known[path] for path in sorted(wanted & known.keys())})
