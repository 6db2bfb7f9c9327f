"""The task of `tokenize`: one block of an input becomes a buffer of tokens and a table of its examples.

The files are named by a digest of the block's content and of the encoder. So a block is tokenized once, whether the
next call resumes a killed run, runs a changed recipe, or finds that an input has grown.
"""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from varprep.base import arrow, digests, files, hashes
from varprep.base.arrays import IGNORE, Bools, Ints, run_sums, starts_of
from varprep.base.frozen import frozen
from varprep.encode.encoder import Encoded, Encoder
from varprep.encode.images.loading import ImageLoader
from varprep.encode.tokenizer.accelerator import AcceleratorDiffered
from varprep.encode.tokenizer.engine import set_threads
from varprep.model import checked
from varprep.model.channels import WEIGHTS, Channel
from varprep.model.images import ImageBuffer, ImageWriter
from varprep.model.kinds import kind_named
from varprep.model.ledger import EMPTY, MAPPED_OUT, ZERO_WEIGHT
from varprep.model.manifest import ImageSettings, StoredFile, from_plain
from varprep.model.pieces import DTYPES, Pieces
from varprep.model.tokens import ScratchTokens, TokenArrays, TokenBuffer, write_buffer
from varprep.read import BadRecord, Block, InputSource, Loaded
from varprep.read.small_files import SharedBlock, SmallFiles
from varprep.read.tokens_in_place import TokensInPlace
from varprep.runtime.markers import once
from varprep.stages.tokenize.image_paths import ImageRoots, are_unchanged, write_stamps
from varprep.store import segment_column
from varprep.version import __version__

_KEPT = "kept:"
_BYTES_PER_BYTE = 20  # the memory that tokenizing takes, over the size of the text


class Member(NamedTuple):
    """What one file has in a block."""

    file: int
    """Counted from the task's first file."""
    digest: str
    span: int
    records: int


@frozen
class TokenizedBlock:
    """A tokenized block. Its lines count from the block's start."""

    scratch: ScratchTokens
    """Its files, beside which the table of its examples and the marker lie."""
    in_place: TokensInPlace | None
    """Its tokens, if they stay in the input. It then has no scratch files of them."""
    members: list[Member]
    size: int
    bad: list[BadRecord]
    harmless: dict[str, int]
    """The records that give no example and are not bad, by reason."""
    counts: dict[str, int]
    reused: bool
    images: ImageBuffer | None
    image_settings: ImageSettings | None

    @property
    def buffer(self) -> TokenBuffer:
        return self.scratch if self.in_place is None else self.in_place

    def pieces(self, first_example: int, place_of: Callable[[Ints], tuple[Ints | int, Ints]]) -> Pieces:
        """Its examples, numbered on from those before, at addresses from 0. `place_of` gives their files and lines."""
        record = pa.ipc.open_stream(files.read(f"{self.scratch.path}.arrow")).read_next_batch()
        names = record.schema.names
        columns = {name: arrow.numbers(record[name]).copy() for name in names if name in DTYPES}
        extras = {name.removeprefix(_KEPT): record[name] for name in names if name.startswith(_KEPT)}
        length, (file, line) = columns.pop("length"), place_of(columns.pop("line"))
        pieces = Pieces.of(
            length,
            pa.Table.from_arrays(list(extras.values()), list(extras)) if extras else None,
            line=line,
            example=first_example + np.arange(len(length)),
            file=file,
            full_length=length,
            start=starts_of(length),
            **columns,
        )
        return (
            segment_column.from_arrow(record[segment_column.NAME], pieces) if segment_column.NAME in names else pieces
        )

    def delete(self) -> None:
        buffer = self.scratch
        for path in (f"{buffer.path}.json", f"{buffer.path}.arrow", *map(buffer.file_of, buffer.channels)):
            files.remove(path)
        if self.images:
            self.images.delete()


@frozen
class MemoryGate:
    """Lets a block that is too large for one worker's share of memory, because one record is, run alone."""

    folder: str
    """A local folder, which serves as the lock."""
    share: int

    @contextlib.contextmanager
    def admit(self, loaded: Loaded) -> Iterator[None]:
        is_large = loaded.held * _BYTES_PER_BYTE > self.share
        os.makedirs(self.folder, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, fcntl.LOCK_EX if is_large else fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)


@frozen
class BlockEncoder:
    encoder: Encoder
    folder: str
    channels: tuple[Channel, ...]
    threads: int | None
    """The engine's threads for one block. None leaves them to the cluster's worker."""
    shared: bool
    """Whether equal blocks share their files. Parts that are deleted after use must not."""
    gate: MemoryGate | None = None
    image_roots: ImageRoots | None = None
    """None unless the model takes images."""

    def __call__(self, work: tuple[int, Block | InputSource | SmallFiles]) -> tuple[int, list[TokenizedBlock]]:
        file, given = work
        if self.threads:
            set_threads(self.threads)
        task = replace(self, encoder=self.encoder.for_file(file))
        blocks: Iterable[Block] = given.blocks() if isinstance(given, InputSource | SmallFiles) else [given]
        root = self.image_roots.of_file(file) if self.image_roots else None
        return file, [task._part(block, root) for block in blocks]

    def _part(self, block: Block, image_root: str | None) -> TokenizedBlock:
        loaded = block.load()
        digest = loaded.digest
        name = digests.of_values(
            __version__, self.encoder.fingerprint, digest, loaded.parsing, self.encoder.images and image_root
        )
        name = name if self.shared else uuid.uuid4().hex
        marker = files.join(self.folder, f"{name}.json")
        if self.encoder.images and not are_unchanged(self.folder, name):
            files.remove(marker)
        with self.gate.admit(loaded) if self.gate else contextlib.nullcontext():
            outcome = once(marker, self.folder, lambda: self._encode(loaded, name, image_root))
        noted = outcome.value
        own = [(0, digest)]
        if isinstance(loaded, SharedBlock):
            own = [(file, member.digest) for file, member in zip(loaded.files, loaded.members, strict=True)]
        return TokenizedBlock(
            ScratchTokens(files.join(self.folder, name), noted["tokens"], self._channels(noted["weighted"])),
            _in_place(loaded) if noted.get("in_place") else None,
            [Member(*file, *counts) for file, counts in zip(own, noted["members"], strict=True)],
            block.size,
            [BadRecord(*bad) for bad in noted["bad"]],
            noted["harmless"],
            noted["counts"],
            outcome.reused,
            ImageBuffer(self.folder, outcome.written[-2], outcome.written[-1]) if noted["images"] else None,
            from_plain(ImageSettings | None, noted["images"]),
        )

    def _channels(self, weighted: bool) -> tuple[Channel, ...]:
        """Weights are stored only by the blocks that have some other than 1."""
        return (*self.channels, WEIGHTS) if weighted else self.channels

    def _encode(self, loaded: Loaded, name: str, image_root: str | None) -> tuple[dict[str, Any], list[StoredFile]]:
        records = loaded.parse(self.encoder.columns)
        try:
            with ImageWriter(self.folder, name) as images:
                encoded = self.encoder.encode(records.values, loader := ImageLoader(image_root or ".", images))
        except AcceleratorDiffered:
            files.write(_difference_marker(self.encoder, self.folder), b"")
            raise
        lines = np.asarray(records.lines, np.int64)
        mask = None if encoded.labels is None else encoded.labels != IGNORE
        tokens, weighted = (
            TokenArrays({**TokenArrays.of(encoded.ids, mask).channels, **encoded.channels}),
            WEIGHTS.name in encoded.channels,
        )
        is_unchanged = self.encoder.kind == "tokenized" and mask is None and not encoded.channels
        in_place = is_unchanged and len(_in_place(loaded) or ()) == len(tokens) > 0
        written = [] if in_place else write_buffer(self.folder, name, [tokens], self._channels(weighted))[1]

        columns = _example_columns(encoded, mask, self.encoder.kind) | {"line": lines[encoded.records]}
        siblings = np.arange(len(encoded.records)) - np.searchsorted(encoded.records, encoded.records)
        if siblings.any():
            columns["sibling"] = siblings
        arrays = {key: arrow.flat(values.astype(DTYPES[key])) for key, values in columns.items()}
        if encoded.segments is not None:
            segments = encoded.segments.only_for(columns["plain"] == 0)
            fields = segment_column.with_images(("length", "role", "parent"), encoded.images)
            arrays[segment_column.NAME] = segment_column.to_arrow(segments, fields)
        for column, kind in self.encoder.kept.items():
            arrays[_KEPT + column] = pa.array(encoded.kept[column], pa.type_for_alias(kind))
        record, sink = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays)), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, record.schema) as writer:
            writer.write_batch(record)
        written.append(checked.write(self.folder, f"{name}.arrow", sink.getvalue()))
        if self.encoder.images:
            written.append(write_stamps(self.folder, name, loader.stamps))
        if images.buffer and encoded.images:
            written += [images.buffer.data, images.buffer.index]

        bad = [(int(fault.line), fault.reason, fault.message) for fault in records.bad]
        bad += [(int(lines[index]), reason, message) for index, reason, message in encoded.bad]
        counts = {key: int(count) for key, count in encoded.counts.items()}
        members = list(records.members) or [(int(records.span), len(records.values) + len(records.bad))]
        noted = {"tokens": len(encoded.ids), "members": members, "bad": sorted(bad), "weighted": weighted}
        return noted | {
            "in_place": in_place,
            "harmless": {EMPTY: len(encoded.empty), ZERO_WEIGHT: len(encoded.weightless), MAPPED_OUT: encoded.left_out},
            "counts": counts,
            "images": encoded.images and asdict(encoded.images),
        }, written


def _in_place(loaded: Loaded) -> TokensInPlace | None:
    """Where a block of a local file of token ids lies in it."""
    return getattr(loaded, "in_place", None)


def has_differed_before(encoder: Encoder, folder: str) -> bool:
    """Whether fastokens has gone wrong with this tokenizer. Its blocks in `folder` must then stay unused."""
    return bool(encoder.facts["accelerator"]) and files.size(_difference_marker(encoder, folder)) is not None


def _difference_marker(encoder: Encoder, folder: str) -> str:
    name = digests.of_values(encoder.facts["accelerator"], encoder.tokenizer.facts["digest"])
    return files.join(folder, f"{name}.differed")


def _example_columns(encoded: Encoded, mask: Bools | None, kind: str) -> dict[str, Ints]:
    lengths = encoded.lengths
    columns = {"length": lengths, "hash": hashes.of_ids(encoded.ids, lengths), "trained": lengths - 1}
    if encoded.images and encoded.segments is not None:
        columns["hash"] += encoded.segments.image_hashes()
    if encoded.label is not None:
        columns["label"] = encoded.label
    if mask is None:
        return columns if kind_named(kind).may_be_plain else columns | {"plain": np.zeros_like(lengths)}
    assert encoded.prompt is not None
    trained = run_sums(mask, lengths) - mask[starts_of(lengths)]
    plain = (trained == lengths - 1) & kind_named(kind).may_be_plain
    return columns | {"trained": trained, "prompt": np.where(plain, 0, encoded.prompt), "plain": plain}
