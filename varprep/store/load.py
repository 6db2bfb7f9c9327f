"""From a folder or a pipe to `Contents`. Tokens are taken out of their columns, so that stages see only pieces."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from varprep.base import digests, files
from varprep.errors import UsageError, VarprepError
from varprep.model.channels import TRAINED, WEIGHTS, Channel
from varprep.model.contents import SKIPPED_FILE, TOKENIZER_FOLDER, Batch, Contents, PlacedPieces, Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, UNSCHEDULED, Manifest, Shard, read_manifest
from varprep.model.pieces import Pieces
from varprep.model.privacy import public
from varprep.model.tokens import (
    ScratchTokens,
    TokenArrays,
    TokenBuffer,
    Tokens,
    bytes_per_token,
    shape_of,
    write_buffer,
)
from varprep.options.job import RENDERED, STANDARD_STREAM
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources
from varprep.store import folder, provenance
from varprep.store.indexed import placing, plan
from varprep.store.older import with_source_ledgers
from varprep.store.pipe import Arrival, PipeReader
from varprep.targets import rendering_of
from varprep.version import __version__

Check = Callable[[Manifest, Sequence[str]], object]
"""Is given a manifest, and the paths that its dataset is read from."""


def is_pipe(location: str) -> bool:
    """Whether `location` is read as a stream: standard input, a named pipe, or a pipe that was saved to a file."""
    return location == STANDARD_STREAM or (os.path.exists(location) and not os.path.isdir(location))


def load(location: str, resources: Resources, check: Check = lambda *head: None, *, tokens: bool = True) -> Contents:
    """`check` sees the manifest before any data is read, so that a wrong call fails at once.

    Without `tokens`, only the plan is loaded, and nothing can be gathered.
    """
    if not is_pipe(location):
        return _load_folder(location, resources, check, tokens)
    if location != STANDARD_STREAM:
        with open(location, "rb") as stream:
            return _load_pipe(stream, location, resources, check, tokens)
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("no input. Name a dataset's folder, or pipe `varprep tokenize` into this command.")
    return _load_pipe(sys.stdin.buffer, "standard input", resources, check, tokens)


def read_shard(location: str, manifest: Manifest, shard: Shard, *, check: bool = True) -> Iterator[Batch]:
    """A stored shard as the pieces that it was rendered from."""
    invert = rendering_of(manifest).invert
    records = folder.read_batches(location, shard.data, check=check)
    tables = folder.read_batches(location, shard.provenance, check=check)
    try:
        for record, table in zip(records, tables, strict=True):
            placed = provenance.from_arrow(table, manifest, None if manifest.rows else record)
            held = invert(record, placed)
            if len(held) != placed.pieces.count().tokens or len(record) != len(placed.counts):
                raise ValueError("the counts differ")
            yield placed.with_tokens(held if manifest.has_mask else held.without(TRAINED))
    except (ValueError, KeyError, IndexError) as error:
        raise folder.damaged(files.join(location, shard.data.path), "does not match its provenance") from error


def settled(split: Split, manifest: Manifest) -> Split:
    """The split with the channels of its final manifest. Ids that proved to be trained throughout lose their mask."""
    return split.replace(tokens=split.tokens.with_channels(manifest.channels))


@dataclass(frozen=True)
class _ShardReader:
    location: str
    manifest: Manifest
    scratch: str | None
    """Where the tokens are put. None keeps them in memory."""
    tokens: bool

    def __call__(self, shard: Shard) -> tuple[PlacedPieces, list[TokenBuffer]]:
        manifest, channels = self.manifest, self.manifest.channels
        tables = folder.read_batches(self.location, shard.provenance)
        if manifest.kept_columns and self.tokens:
            records = folder.read_batches(self.location, shard.data)
            batches = (provenance.from_arrow(t, manifest, record) for t, record in zip(tables, records, strict=True))
        else:
            batches = (provenance.from_arrow(table, manifest) for table in tables)
        placed = provenance.gathered(batches, manifest)
        if not self.tokens:
            return placed, []
        parts = (batch.tokens for batch in read_shard(self.location, manifest, shard))
        count = placed.pieces.count().tokens
        if self.scratch is None:
            return placed, [_hold(parts, count, channels)[0]]
        scratch, name = self.scratch, digests.of_values(__version__, shard, channels)
        once(
            files.join(scratch, f"{name}.json"),
            scratch,
            lambda: (None, write_buffer(scratch, name, parts, channels)[1]),
        )
        return placed, [ScratchTokens(files.join(scratch, name), count, channels)]


def _load_folder(location: str, resources: Resources, check: Check, tokens: bool) -> Contents:
    manifest = read_manifest(location, may_be_empty=True)
    location = location if files.is_url(location) else os.path.abspath(location)
    homes = {file.folder: file for file in manifest.token_files if file.folder}.values()
    read_from = (location, *(placing.folder_of(file, location) for file in homes))
    check(manifest, read_from)
    stored = None if manifest.layout == RENDERED else placing.open_store(location, manifest)
    reader: Callable[[Shard], tuple[PlacedPieces, list[TokenBuffer]]]
    if stored is None:
        needed = tokens * bytes_per_token(manifest.channels) * sum(split.tokens for split in manifest.splits.values())
        scratch = None if resources.token_memory.reserve(needed) else resources.scratch
        reader = _ShardReader(location, dataclasses.replace(manifest, splits={}), scratch, tokens)
    else:
        reader = functools.partial(_read_plan, location, dataclasses.replace(manifest, splits={}), stored)
    listed = {name: facts.shards for name, facts in manifest.splits.items()}
    listed |= {UNSCHEDULED: manifest.unscheduled} if manifest.unscheduled else {}
    splits = {}
    with resources.progress("reading", sum(s.rows for shards in listed.values() for s in shards), "row") as advance:
        for name, shards in listed.items():
            growing, buffers = provenance.GrowingPlaced(manifest), []
            with contextlib.closing(resources.executor.map(reader, shards, ahead=2)) as results:
                for shard, (shard_placed, shard_buffers) in zip(shards, results, strict=True):
                    growing.extend([shard_placed])
                    buffers += shard_buffers
                    advance(shard.rows)
            placed = [growing.finish()]
            if stored is None:
                splits[name] = provenance.assemble(placed, Tokens(buffers, manifest.channels), Ledger(), manifest)
            else:
                splits[name] = provenance.joined(placed, stored, Ledger(), manifest)
    attachments = {
        stored.path: folder.read_stored(location, stored).to_pybytes()
        for stored in manifest.other_files
        if stored.path.startswith(TOKENIZER_FOLDER) or stored.path == SKIPPED_FILE
    } | folder.history_files(location, manifest)
    contents = Contents(manifest, splits, attachments, tuple(map(files.redact, read_from)))
    return _accounted(contents, files.redact(location))


def _read_plan(
    location: str, manifest: Manifest, tokens: Tokens, shard: Shard
) -> tuple[PlacedPieces, list[TokenBuffer]]:
    return provenance.gathered(plan.parts(location, manifest, shard, tokens), manifest), []


def _load_pipe(stream: IO[bytes], name: str, resources: Resources, check: Check, tokens: bool) -> Contents:
    reader = PipeReader(stream, name)
    head = reader.manifest
    check(head, reader.read_from)
    splits = {
        split: _spool(arrivals, head, resources, tokens)
        if reader.store is None
        else provenance.joined((arrival.placed for arrival in arrivals), reader.store, Ledger(), head)
        for split, arrivals in itertools.groupby(reader.arrivals(), lambda arrival: arrival.split)
    }
    manifest = reader.manifest
    if splits.keys() - {UNSCHEDULED} != manifest.splits.keys():
        raise VarprepError(f"{name} lacks a split that its manifest lists. Run the stage before this one again.")
    splits = {key: settled(split, manifest) for key, split in splits.items()}
    return _accounted(Contents(manifest, splits, reader.attachments, reader.read_from), name)


def _spool(arrivals: Iterator[Arrival], head: Manifest, resources: Resources, tokens: bool) -> Split:
    """One split of a pipe: in memory while that lasts, and from there on in a scratch file."""
    placed = provenance.GrowingPlaced(head)

    def parts() -> Iterator[TokenArrays]:
        for arrival in arrivals:
            placed.extend([arrival.placed])
            if tokens:
                yield arrival.tokens

    def channels_so_far(part: TokenArrays) -> tuple[Channel, ...]:
        nonlocal head
        head = head.with_weights() if WEIGHTS.name in part.channels else head
        return head.channels

    buffers: list[TokenBuffer] = []
    for channels, alike in itertools.groupby(parts(), channels_so_far):
        size = bytes_per_token(channels)
        held, rest = _hold(alike, resources.token_memory.left // size, channels)
        resources.token_memory.reserve(len(held) * size)
        buffers.append(held)
        if rest is not None:
            buffers.append(write_buffer(resources.scratch, uuid.uuid4().hex, rest, channels)[0])
    return provenance.assemble([placed.finish()], Tokens(buffers, head.channels), Ledger(), head)


def _hold(
    parts: Iterator[TokenArrays], room: int, channels: Sequence[Channel]
) -> tuple[TokenArrays, Iterator[TokenArrays] | None]:
    """As many parts as fit in `room` tokens, as one buffer, and those left over. Unused room costs nothing."""
    held, used = TokenArrays({c.name: np.empty(shape_of(c, room), c.dtype) for c in channels}), 0
    for part in parts:
        if used + len(part) > room:
            return held[:used], itertools.chain([part], parts)
        for channel in channels:
            held.channels[channel.name][used : used + len(part)] = part.channels.get(channel.name, channel.default)
        used += len(part)
    return held[:used], None


def _accounted(contents: Contents, name: str) -> Contents:
    """With the manifest's ledgers, if they count what was read, and with the unscheduled pieces back in train."""
    splits = {}
    for key, split in contents.splits.items():
        ledger = contents.manifest.splits[TRAIN if key == UNSCHEDULED else key].ledger
        found, expected = split.pieces.count(), ledger.unscheduled if key == UNSCHEDULED else ledger.stored
        if found != expected:
            raise VarprepError(
                f"{name}: {key} holds {found.tokens:,} tokens in {found.examples:,} pieces, and its ledger says "
                f"{expected.tokens:,} in {expected.examples:,}. Build the dataset again."
            )
        splits[key] = split.replace(ledger=ledger)
    if (left := splits.pop(UNSCHEDULED, None)) is not None:
        train, tokens, pieces = splits[TRAIN], splits[TRAIN].tokens, left.pieces
        if not contents.manifest.token_files:
            pieces, bases = pieces.shifted(tokens.end), left.tokens.bases + tokens.end
            tokens = Tokens([*tokens.buffers, *left.tokens.buffers], tokens.channels, np.append(tokens.bases, bases))
        splits[TRAIN] = train.replace(pieces=Pieces.join([train.pieces, pieces]), tokens=tokens)
    contents = contents.replace(splits=splits)
    return with_source_ledgers(public(contents)) if contents.manifest.format_version < 3 else contents


def tokenizer_files(held: str | Contents, manifest: Manifest) -> dict[str, bytes]:
    """The files of a dataset's tokenizer, by their names in a tokenizer's folder."""
    if isinstance(held, str):
        wanted = [stored for stored in manifest.other_files if stored.path.startswith(TOKENIZER_FOLDER)]
        found = {stored.path: folder.read_stored(held, stored).to_pybytes() for stored in wanted}
    else:
        found = {path: data for path, data in held.attachments.items() if path.startswith(TOKENIZER_FOLDER)}
    return {path.removeprefix(TOKENIZER_FOLDER): data for path, data in found.items()}
