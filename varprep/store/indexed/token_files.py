"""A token file: one Arrow record batch with a column for each channel and an entry for each token.

Beside it lies a checksum for every block of its values, so that a reader checks just the tokens that it reads. Each is
mixed with the checksum of the whole file, which the manifest holds, so the blocks of another file never pass.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from varprep.base import arrow, digests, files, machine
from varprep.base.arrays import Ints, merge_ranges, span_indexes, starts_of, take_spans
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.channels import Channel
from varprep.model.checked import CheckedWriter
from varprep.model.manifest import Manifest, TokenFile
from varprep.model.tokens import TokenArrays, Tokens, bytes_per_token, map_file
from varprep.store import shared_files
from varprep.store.listed_files import damage_error, identity, read_listed, written_in_place

BLOCK = 1024
"""The bytes that one checksum covers. It is part of the stored format."""
_CHECKSUM = np.dtype("<u4")
_END_MARK = _ALIGNMENT = 8  # bytes, in an Arrow stream
_NEARBY = 16 << 10  # bytes; a disk reads this much as fast as it reads less


def write(tokens: TokenArrays, channels: Sequence[Channel], data: CheckedWriter, checksums: CheckedWriter) -> None:
    values = [tokens.values(channel) for channel in channels]
    columns = [
        arrow.fixed_list_column(v.reshape(-1), c.size) if c.size else arrow.flat(v)
        for c, v in zip(channels, values, strict=True)
    ]
    record = pa.RecordBatch.from_arrays(columns, [channel.name for channel in channels])
    with pa.ipc.new_stream(data, record.schema) as writer:
        writer.write_batch(record)
    for column in columns:
        stored = np.frombuffer(column.buffers()[-1], np.uint8)
        full, rest = np.split(stored, [len(stored) - len(stored) % BLOCK])
        blocks = itertools.chain(full.reshape(-1, BLOCK), [rest] if len(rest) else [])  # rows are quicker than slices
        checksums.write(_block_checksums(blocks, data.stored.checksum))


def _block_checksums(blocks: Iterable[Any], whole: str) -> Ints:
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), np.uint64)
    return hashes.astype(_CHECKSUM) ^ np.uint32(int(whole[:8], 16))


@frozen
class _ChannelPlace:
    """Where one channel's values lie in the file."""

    channel: Channel
    offset: int
    size: int
    first_block: int

    def byte_ranges(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        starts = starts.astype(np.int64)
        if _is_bits(self.channel):
            return starts >> 3, (starts + lengths + 7) >> 3
        size = bytes_per_token([self.channel])
        return starts * size, (starts + lengths) * size

    def blocks(self, lows: Ints, highs: Ints) -> Ints:
        """The blocks that these byte ranges touch, each once and in order."""
        first, stop = merge_ranges(lows // BLOCK, -(-highs // BLOCK))
        return span_indexes(first, stop - first)


def _is_bits(channel: Channel) -> bool:
    return channel.dtype == "bool"


def _columns(file: TokenFile) -> Iterator[_ChannelPlace]:
    """The columns fill the end of the file, so no header need be fetched. A wrong place would fail the checksums."""
    sizes = [-(-file.tokens // 8) if _is_bits(c) else file.tokens * bytes_per_token([c]) for c in file.channels]
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    offset, block = file.data.size - _END_MARK - sum(padded), 0
    for channel, size, room in zip(file.channels, sizes, padded, strict=True):
        yield _ChannelPlace(channel, offset, size, block)
        offset, block = offset + room, block + -(-size // BLOCK)


@frozen
class StoredTokens:
    """A token file as a buffer of `Tokens`."""

    folder: str
    """The absolute path or the URL of the indexed dataset that holds it."""
    file: TokenFile
    stays_cached: bool = False
    """All the dataset's tokens fit in memory, so reading the file once is cheaper than checking it block by block."""

    @property
    def path(self) -> str:
        return files.join(self.folder, self.file.data.path)

    @property
    def checksums_path(self) -> str:
        return files.join(self.folder, self.file.checksums.path)

    def __len__(self) -> int:
        return self.file.tokens

    def open(self) -> "_OpenTokenFile":
        return _Remote(self) if files.is_url(self.folder) else _Mapped(self)


def open_tokens(location: str, manifest: Manifest) -> Tokens:
    """A dataset's tokens, at the addresses of its plan. Raises if a file is plainly not there."""
    shared_files.check_present(manifest, location)
    stays_cached = sum(file.data.size for file in manifest.token_files) < machine.memory() // 4
    placed = shared_files.with_homes(manifest.token_files, location)
    return Tokens([StoredTokens(home, file, stays_cached) for file, home in placed], manifest.channels)


class _OpenTokenFile:
    def __init__(self, stored: StoredTokens) -> None:
        self._stored = stored
        self._columns = {column.channel.name: column for column in _columns(stored.file)}

    def spans(self, channel: Channel, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        if (column := self._columns.get(channel.name)) is None:
            return None
        lows, highs = column.byte_ranges(starts, lengths)
        data, places = self._read(column, lows, highs)
        if not _is_bits(channel):
            return data.view(column.channel.dtype), places // bytes_per_token([column.channel])
        bits = np.unpackbits(take_spans(data, places, highs - lows), bitorder="little")
        return bits.view(bool), 8 * starts_of(highs - lows) + (starts & 7)

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        pass

    def _read(self, column: _ChannelPlace, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        """Checked bytes that hold these ranges of a column, and where each range starts in them."""
        raise NotImplementedError

    def _check(self, column: _ChannelPlace, blocks: Ints, data: Ints, places: Ints, expected: Ints) -> None:
        stops = places + np.minimum(BLOCK, column.size - blocks * BLOCK)
        stored = map(data.data.__getitem__, map(slice, places.tolist(), stops.tolist()))
        if not np.array_equal(_block_checksums(stored, self._stored.file.data.checksum), expected):
            raise self._damaged()

    def _damaged(self) -> VarprepError:
        return damage_error(self._stored.path, "does not match its checksums")


class _Mapped(_OpenTokenFile):
    def __init__(self, stored: StoredTokens) -> None:
        super().__init__(stored)
        self._data = np.frombuffer(read_listed(stored.folder, stored.file.data, checksum=False).data, np.uint8)
        self._identity = identity(stored.path)
        self._checked = 0
        """The bytes that were checked block by block, or -1 once the whole file is."""

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        if self._checked >= 0:
            for column in self._columns.values():
                lows, highs = merge_ranges(*column.byte_ranges(starts, lengths), _NEARBY)
                files.prefetch(self._stored.path, (lows + column.offset).tolist(), (highs - lows).tolist())

    def _read(self, column: _ChannelPlace, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        self._notice_writes()
        data = self._data[column.offset : column.offset + column.size]
        if self._checked < 0:
            return data, lows
        blocks = column.blocks(lows, highs)
        self._checked += BLOCK * len(blocks)
        if self._stored.stays_cached and 16 * self._checked > len(self._data):
            if digests.of_bytes(self._data) != self._stored.file.data.checksum:
                raise self._damaged()
            self._checked = -1
            return data, lows
        try:
            expected = np.frombuffer(map_file(self._stored.checksums_path), _CHECKSUM)[column.first_block + blocks]
        except (FileNotFoundError, IndexError, ValueError):
            raise damage_error(self._stored.checksums_path, "is missing or cut short") from None
        self._check(column, blocks, data, blocks * BLOCK, expected)
        return data, lows

    def _notice_writes(self) -> None:
        if now := written_in_place(self._stored.path, self._identity):
            if os.path.getsize(self._stored.path) != len(self._data):  # reading past a file's end kills the process
                raise self._damaged()
            self._identity, self._checked = now, 0


class _Remote(_OpenTokenFile):
    def _read(self, column: _ChannelPlace, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
        from varprep.store import remote_ranges

        blocks = column.blocks(lows, highs)
        stops = np.minimum((blocks + 1) * BLOCK, column.size)
        data, places = remote_ranges.ranges(self._stored.path, column.offset + blocks * BLOCK, column.offset + stops)
        entries = (column.first_block + blocks) * _CHECKSUM.itemsize
        expected = remote_ranges.read_cached(
            self._stored.folder, self._stored.file.checksums, entries, _CHECKSUM.itemsize
        )
        self._check(column, blocks, data, places, expected.view(_CHECKSUM))
        wanted = take_spans(data, places[np.searchsorted(blocks, lows // BLOCK)] + lows % BLOCK, highs - lows)
        return wanted, starts_of(highs - lows)
