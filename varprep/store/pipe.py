"""A dataset as one Arrow IPC stream of unpadded pieces, or of a plan over the tokens of indexed datasets.

A stream that is cut between two batches still reads as valid. So ours ends in a trailer, an empty batch that carries
the final manifest, and a reader that doesn't get it fails.
"""

import collections
import contextlib
import itertools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from varprep.base import arrow, large
from varprep.base.arrays import IGNORE
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.channels import WEIGHTS, Channel
from varprep.model.contents import HISTORY_FOLDER, Batch, Contents, PlacedPieces, Split
from varprep.model.images import ENTRY, ImageBatch, Images, ImageWriter, LocatedImages
from varprep.model.manifest import UNSCHEDULED, Manifest
from varprep.model.tokens import (
    TokenArrays,
    TokenBuffer,
    Tokens,
    bytes_per_token,
    hold_in_memory,
    shape_of,
    write_buffer,
)
from varprep.options.job import LINKED
from varprep.runtime.resources import Resources
from varprep.store import image_files, provenance
from varprep.store.indexed import plan
from varprep.store.indexed.token_files import open_tokens
from varprep.store.store import finish_loading

_PROVENANCE, _PLAN, _CHANNEL = "_provenance", "_plan", "_channel:"
_MANIFEST, _READ_FROM, _SPLIT, _FILE = b"varprep.manifest", b"varprep.read_from", b"varprep.split", b"varprep.file:"
_IMAGES = "_images"
"""A batch that brings images has just this column, with two entries: their index, and their bytes."""
_FILE_PART = 2**23
"""A batch's metadata holds under 2 GB, so all but the end of a longer file, such as a history, goes ahead in parts."""
_ARROW_MARK = b"\xff\xff\xff\xff"


def _widen(stream: IO[bytes]) -> None:
    """Raise a pipe's buffer from 64 kB, at which the two processes mostly wake each other."""
    with contextlib.suppress(ImportError, AttributeError, OSError, ValueError):
        import fcntl

        fcntl.fcntl(stream.fileno(), fcntl.F_SETPIPE_SZ, 1 << 20)


class PipeWriter:
    """`head` is the manifest as far as it is known before any data, and fixes the schema."""

    def __init__(
        self, stream: IO[bytes], head: Manifest, read_from: Sequence[str], may_have_images: bool = False
    ) -> None:
        _widen(stream)
        self._stream, self._head, self._has_images = stream, head, may_have_images or bool(head.images)
        if stream.seekable():  # a file, which may be passed on, and which no stage is reading at the same time
            read_from = ()
        self._metadata = {_MANIFEST: head.to_json(), _READ_FROM: json.dumps(read_from)}
        self._writer: pa.RecordBatchStreamWriter | None = None

    def write(self, split: str, batch: Batch) -> None:
        is_linked = self._head.layout == LINKED
        columns = {_PLAN: plan.to_arrow(batch, self._head).to_struct_array()} if is_linked else self._columns(batch)
        columns[_PROVENANCE] = provenance.to_arrow(batch, self._head, self._has_images).to_struct_array()
        if self._has_images:
            columns[_IMAGES] = pa.nulls(len(columns[_PROVENANCE]), pa.large_binary())
        record = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
        if self._writer is None:
            self._schema = record.schema.with_metadata(self._metadata)
            self._writer = pa.ipc.new_stream(self._stream, self._schema)
        self._writer.write_batch(record, custom_metadata={_SPLIT: split})

    def write_images(self, images: LocatedImages, *, is_whole: bool) -> None:
        """An image that is still in its own file goes as its path, unless the pipe is a file or must be whole."""
        for batch in images.batches(keeps_paths=not (is_whole or self._stream.seekable())):
            self._write_images(batch)

    def _write_images(self, batch: ImageBatch) -> None:
        assert self._writer is not None, "an example comes before its image"
        held = arrow.strings([batch.entries.tobytes(), batch.data])
        columns = [held if field.name == _IMAGES else pa.nulls(2, field.type) for field in self._schema]
        self._writer.write_batch(
            pa.RecordBatch.from_arrays(columns, schema=self._schema), custom_metadata={_IMAGES: ""}
        )

    def _columns(self, batch: Batch) -> dict[str, pa.Array]:
        lengths = arrow.numbers(provenance.column_of(batch, batch.pieces.length))
        columns = {"input_ids": arrow.list_column(batch.ids, lengths)}
        if self._head.has_mask:
            columns["labels"] = arrow.list_column(batch.labels, lengths)
        # Weights may first turn up late in an input, so every batch has their column. It is empty if all are 1.
        weights = batch.tokens.channels.get(WEIGHTS.name, np.zeros(0, WEIGHTS.dtype))
        columns[_CHANNEL + WEIGHTS.name] = arrow.list_column(
            weights, lengths if len(weights) else np.zeros_like(lengths)
        )
        for channel in self._head.token_columns:
            values = batch.tokens.values(channel).reshape(-1)
            columns[_CHANNEL + channel.name] = arrow.list_column(values, lengths * (channel.size or 1))
        if batch.pieces.extras is not None:
            columns |= {name: arrow.fresh(batch.pieces.extras[name]) for name in self._head.kept_columns}
        return columns

    def finish(self, manifest: Manifest, attachments: Mapping[str, bytes]) -> None:
        assert self._writer is not None, "a dataset is never empty"
        empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in self._schema], schema=self._schema)
        carried = {}
        for name, data in attachments.items():
            key, last = _FILE + name.encode(), max(len(data) - 1, 0) // _FILE_PART * _FILE_PART
            for start in range(0, last, _FILE_PART):
                self._writer.write_batch(empty, custom_metadata={key: bytes(data[start : start + _FILE_PART])})
            carried[key] = bytes(data[last:])
        self._writer.write_batch(empty, custom_metadata={_MANIFEST: manifest.to_json(), **carried})
        self._writer.close()
        self._stream.flush()


@frozen
class _Arrival:
    split: str
    placed: PlacedPieces
    tokens: TokenArrays


class PipeReader:
    """`manifest` is the head until `contents` has read the pipe, and the final one after."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        _widen(stream)
        self._stream, self._name = stream, name
        self._attachments: dict[str, bytes] = {}
        first = stream.peek(4)[:4]  # type: ignore[attr-defined]
        if not first:
            raise VarprepError(f"{name} is empty: the stage before this one failed or is missing. Nothing was written.")
        if not _ARROW_MARK.startswith(first):
            raise self._foreign()
        with self._reading():
            self._reader = pa.ipc.open_stream(stream)
        metadata = self._reader.schema.metadata or {}
        if _MANIFEST not in metadata:
            raise self._foreign()
        self.manifest = Manifest.from_json(metadata[_MANIFEST], name)
        self.read_from = tuple(json.loads(metadata[_READ_FROM]))
        self._tokens = open_tokens(name, self.manifest) if self.manifest.layout == LINKED else None
        """The tokens, if the pipe brings only a plan."""

    def contents(self, resources: Resources) -> Contents:
        """Read the pipe to its end."""
        head, splits = self.manifest, {}
        with _ArrivingImages(resources) as arriving:
            for name, arrivals in itertools.groupby(self._arrivals(arriving), lambda arrival: arrival.split):
                if self._tokens is None:
                    splits[name] = _with_their_tokens(arrivals, head, resources)
                else:
                    splits[name] = provenance.as_split((each.placed for each in arrivals), self._tokens, head)
        images = Images.join([arriving.images, image_files.open_images(self._name, head)])
        if splits.keys() - {UNSCHEDULED} != self.manifest.splits.keys():
            raise VarprepError(
                f"{self._name} lacks a split that its manifest lists. Run the stage before this one again."
            )
        # The head may have more channels: ids that prove to be trained throughout need no mask.
        splits = {name: split.with_channels(self.manifest.channels) for name, split in splits.items()}
        contents = Contents(self.manifest, splits, self._attachments, self.read_from, images=images)
        return finish_loading(contents, self._name)

    def _arrivals(self, images: "_ArrivingImages") -> Iterator[_Arrival]:
        parts = collections.defaultdict[str, large.Growing](large.Growing)
        while True:
            with self._reading():
                record, metadata = self._reader.read_next_batch_with_custom_metadata()
                for key in filter(lambda key: key.startswith(_FILE), metadata):
                    parts[key[len(_FILE) :].decode()].append(np.frombuffer(metadata[key], np.uint8))
                if _MANIFEST in metadata:
                    break
                if _IMAGES.encode() in metadata:
                    index, data = (entry.as_buffer() for entry in record[_IMAGES])
                    brought: _Arrival | ImageBatch = ImageBatch(np.frombuffer(index, ENTRY), data)
                elif _SPLIT in metadata:
                    brought = _Arrival(metadata[_SPLIT].decode(), *self._contents_of(record))
                else:
                    continue
            if isinstance(brought, ImageBatch):
                images.add(brought)
            else:
                yield brought
        self.manifest = Manifest.from_json(metadata[_MANIFEST], self._name)
        self._attachments = {
            name: (arrow.as_bytes if name.startswith(HISTORY_FOLDER) else bytes)(data.finish())
            for name, data in parts.items()
        }
        if any(name.startswith("/") or ".." in name.split("/") for name in self._attachments):
            raise self._foreign()
        if len(self._stream.read(9)) > 8:  # Arrow's end mark is 8 bytes
            raise VarprepError(f"{self._name} goes on after the dataset's end. Join datasets with `varprep mix`.")

    def _contents_of(self, record: pa.RecordBatch) -> tuple[PlacedPieces, TokenArrays]:
        origin = pa.RecordBatch.from_struct_array(record[_PROVENANCE])
        if self._tokens is not None:
            places = pa.RecordBatch.from_struct_array(record[_PLAN])
            return plan.from_arrow(places, origin, self.manifest, self._tokens), TokenArrays({})
        placed = provenance.from_arrow(origin, self.manifest, record)
        ids, lengths = arrow.lists(record["input_ids"])
        if not np.array_equal(lengths, arrow.numbers(origin["length"])):
            raise self._cut()
        mask = arrow.lists(record["labels"])[0] != IGNORE if "labels" in record.schema.names else None
        extra = {
            channel.name: arrow.lists(record[_CHANNEL + channel.name])[0].reshape(shape_of(channel, len(ids)))
            for channel in self.manifest.token_columns
        }
        name = _CHANNEL + WEIGHTS.name  # a saved pipe of format 1 lacks it
        if name in record.schema.names and len(weights := arrow.lists(record[name])[0]):
            extra[WEIGHTS.name] = weights
        return placed, TokenArrays({**TokenArrays.of(ids, mask).channels, **extra})

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (StopIteration, OSError, pa.ArrowException, KeyError, TypeError, ValueError, IndexError) as error:
            raise self._cut() from error

    def _cut(self) -> VarprepError:
        return VarprepError(
            f"{self._name} ended before the dataset did: the stage before this one failed, or the pipe was cut. "
            "Nothing was written."
        )

    def _foreign(self) -> VarprepError:
        return VarprepError(
            f"{self._name} is not a varprep dataset. Records go through `varprep tokenize` first; "
            "later stages take its output or a dataset's folder."
        )


class _ArrivingImages(contextlib.ExitStack):
    """Keeps the images of a pipe in scratch files."""

    def __init__(self, resources: Resources) -> None:
        super().__init__()
        self._resources, self._writers = resources, list[ImageWriter]()

    def add(self, batch: ImageBatch) -> None:
        if not self._writers or self._writers[-1].size >= image_files.LARGEST_FILE:
            self.close()
            self._writers.append(self.enter_context(ImageWriter(self._resources.scratch, uuid.uuid4().hex)))
        self._writers[-1].add(batch)

    @property
    def images(self) -> Images:
        return Images(writer.buffer for writer in self._writers if writer.buffer)


def _with_their_tokens(arrivals: Iterator[_Arrival], head: Manifest, resources: Resources) -> Split:
    """One split of a pipe: in memory while that lasts, and from there on in a scratch file."""
    placed = provenance.GrowingPlaced(head)

    def parts() -> Iterator[TokenArrays]:
        for arrival in arrivals:
            placed.extend([arrival.placed])
            yield arrival.tokens

    def channels_so_far(part: TokenArrays) -> tuple[Channel, ...]:
        nonlocal head
        head = head.with_weights() if WEIGHTS.name in part.channels else head
        return head.channels

    buffers: list[TokenBuffer] = []
    for channels, alike in itertools.groupby(parts(), channels_so_far):
        size = bytes_per_token(channels)
        held, rest = hold_in_memory(alike, resources.token_memory.left // size, channels)
        resources.token_memory.reserve(len(held) * size)
        buffers.append(held)
        if rest is not None:
            buffers.append(write_buffer(resources.scratch, uuid.uuid4().hex, rest, channels)[0])
    return provenance.as_split_in_order(placed.finish(), Tokens(buffers, head.channels), head)
