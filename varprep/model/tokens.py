"""Where tokens are kept while a plan is made over them, and the one gather that moves them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from varprep.base import files, large
from varprep.base.arrays import Bools, Ints, copy_spans, starts_of, total
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model import checked
from varprep.model.channels import IDS, MASK, Channel
from varprep.model.manifest import StoredFile

GATHER_TOKENS = 2**23
"""How many usual tokens are gathered at once."""
_OPEN_BUFFERS = 8192  # well under the 65,530 mappings that Linux allows a process
_REMOTE_BUFFERS = 32  # read at once


class OpenBuffer(Protocol):
    def spans(self, channel: Channel, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        """An array that holds these spans of a channel, and where each starts in it. None without the channel."""

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        """A hint that these spans will be wanted soon."""


class TokenBuffer(Protocol):
    """Consecutive tokens in one place: in memory, in scratch files, or in a token file of an indexed dataset."""

    @property
    def path(self) -> str | None: ...

    def __len__(self) -> int: ...

    def open(self) -> OpenBuffer: ...


@frozen
class TokenArrays:
    """Tokens in memory: an array for each channel, by its name, with an entry for each token."""

    channels: Mapping[str, Ints]
    path = None

    @classmethod
    def of(cls, ids: Ints, mask: Bools | None = None) -> "TokenArrays":
        return cls({IDS: ids} if mask is None else {IDS: ids, MASK: mask})

    @property
    def ids(self) -> Ints:
        return self.channels[IDS]

    @property
    def mask(self) -> Bools | None:
        """Which tokens are trained, or None if all are."""
        return self.channels.get(MASK)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "TokenArrays":
        return TokenArrays({name: values[span] for name, values in self.channels.items()})

    def without(self, channel: Channel) -> "TokenArrays":
        return TokenArrays({name: values for name, values in self.channels.items() if name != channel.name})

    def values(self, channel: Channel) -> Ints:
        """A channel in its own type, and filled with its default if these tokens lack it."""
        if channel.name in self.channels:
            return np.ascontiguousarray(self.channels[channel.name], channel.dtype)
        return np.full(shape_of(channel, len(self)), channel.default, channel.dtype)

    def open(self) -> "TokenArrays":
        return self

    def spans(self, channel: Channel, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        return (self.channels[channel.name], starts) if channel.name in self.channels else None

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        pass


@frozen
class ScratchTokens:
    """Tokens in raw files, one for each channel."""

    path: str
    """The files' path, without the suffix that names the channel."""
    count: int
    channels: tuple[Channel, ...]

    def __len__(self) -> int:
        return self.count

    def open(self) -> "_OpenScratch":
        return _OpenScratch(self)

    def file_of(self, channel: Channel) -> str:
        return self.path + _suffix(self.channels, channel)


class _OpenScratch:
    def __init__(self, buffer: ScratchTokens) -> None:
        self._buffer, self._mapped = buffer, functools.cache(map_file)

    def spans(self, channel: Channel, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        # Its ids may be narrower than those of a dataset whose vocabulary has grown.
        if (own := next((c for c in self._buffer.channels if c.name == channel.name), None)) is None:
            return None
        channel = own
        path, size = self._buffer.file_of(channel), bytes_per_token([channel])
        low, high = int(starts.min()) * size, int((starts + lengths).max()) * size
        with contextlib.suppress(FileNotFoundError):
            data = files.read(path, low, high) if files.is_url(path) else self._mapped(path)[low:high]
            if len(data) == high - low:
                return np.frombuffer(data, channel.dtype), starts - low // size
        raise VarprepError(f"{files.redact(path)} was removed or cut short while in use. Run the command again.")

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        pass


def write_buffer(
    folder: str, name: str, parts: Iterable[TokenArrays], channels: tuple[Channel, ...]
) -> tuple[ScratchTokens, list[StoredFile]]:
    """Write `parts` end to end as one buffer."""
    count = 0
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(checked.checked_writer(folder, name + _suffix(channels, c))) for c in channels]
        for part in filter(len, parts):
            count += len(part)
            for channel, sink in zip(channels, sinks, strict=True):
                sink.write(part.values(channel))
    return ScratchTokens(files.join(folder, name), count, channels), [sink.stored for sink in sinks]


def hold_in_memory(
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


class Tokens:
    """Buffers under one range of addresses. A gap between buffers keeps a span from running over their edge."""

    def __init__(
        self, buffers: Sequence[TokenBuffer], channels: tuple[Channel, ...], bases: Ints | None = None
    ) -> None:
        self.buffers, self.channels = tuple(buffers), channels
        sizes = np.array([len(buffer) + 1 for buffer in buffers], np.int64)
        self.bases = starts_of(sizes) if bases is None else bases
        """The address of each buffer's first token."""
        self.end = int(self.bases[-1] + sizes[-1]) if len(sizes) else 0
        self._open = functools.lru_cache(_OPEN_BUFFERS)(functools.partial(_open_at, self.buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.buffers, self.channels, self.bases)

    @property
    def bytes_in_files(self) -> int:
        return bytes_per_token(self.channels) * sum(len(buffer) for buffer in self.buffers if buffer.path)

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(files.is_url(buffer.path or "") for buffer in self.buffers)

    def with_channels(self, channels: tuple[Channel, ...]) -> "Tokens":
        return Tokens(self.buffers, channels, self.bases)

    def covering(self, starts: Ints) -> "Tokens":
        """Only the buffers that hold these addresses, at the same addresses."""
        if not self.buffers:
            return self
        used = self.buffers_used(starts)
        return Tokens([self.buffers[index] for index in used], self.channels, self.bases[used])

    def buffers_used(self, starts: Ints) -> Ints:
        """The indexes of the buffers that hold these addresses."""
        is_used = np.zeros(len(self.buffers), bool)
        for (some,) in large.each(starts):
            is_used[self.buffer_of(some)] = True
        return np.flatnonzero(is_used)

    def in_memory(self, starts: Ints, lengths: Ints) -> "Tokens":
        """The part of each buffer around these spans, read from front to back, at the same addresses."""
        lows, highs = np.full(len(self.buffers), self.end), np.zeros(len(self.buffers), np.int64)
        for some, counts in large.each(starts, lengths):
            np.minimum.at(lows, which := self.buffer_of(some), some)
            np.maximum.at(highs, which, some + counts)
        lows, sizes = lows[highs > 0], (highs - lows)[highs > 0]
        return Tokens([self.gather(lows[[i]], sizes[[i]]) for i in range(len(lows))], self.channels, lows)

    def gather(self, starts: Ints, lengths: Ints, out: TokenArrays | None = None) -> TokenArrays:
        """The tokens of these spans, end to end in `out` or in new arrays."""
        if out is None:
            count = total(lengths)
            out = TokenArrays({c.name: np.empty(shape_of(c, count), c.dtype) for c in self.channels})
        for channel in self.channels[1:]:
            out.channels[channel.name].fill(channel.default)
        done = 0
        for some, sizes in large.each(starts, lengths):
            self._copy(some, sizes, out[done:].channels if done else out.channels)
            done += total(sizes)
        return out

    def _copy(self, starts: Ints, lengths: Ints, arrays: Mapping[str, Ints]) -> None:
        starts, lengths = _merge_spans(starts, lengths)
        places = starts_of(lengths)

        def copy(index: int, chosen: Ints | slice) -> None:
            buffer, within, sizes = self._open(index), starts[chosen] - self.bases[index], lengths[chosen]
            for channel in self.channels:
                if found := buffer.spans(channel, within, sizes):
                    spans = (found[1], sizes, places[chosen])
                    first, size, place = (part * np.int64(channel.size) for part in spans) if channel.size else spans
                    copy_spans(found[0].reshape(-1), first, size, arrays[channel.name].reshape(-1), place)

        if self.is_remote:
            with ThreadPoolExecutor(_REMOTE_BUFFERS) as pool:
                list(pool.map(lambda group: copy(*group), self._by_buffer(starts)))
        else:
            list(itertools.starmap(copy, self._by_buffer(starts)))

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        """Have the disk fetch these spans together. One by one, a gather from a cold disk is 100 times slower."""
        for index, chosen in self._by_buffer(starts):
            self._open(index).read_ahead(starts[chosen] - self.bases[index], lengths[chosen])

    def buffer_of(self, starts: Ints) -> Ints:
        return np.searchsorted(self.bases, starts, side="right") - 1

    def _by_buffer(self, starts: Ints) -> Iterator[tuple[int, Ints | slice]]:
        """The index of each buffer in which spans start, and which spans those are."""
        if len(self.bases) == 1:
            if len(starts):
                yield 0, slice(None)
            return
        # NumPy sorts 16-bit keys by radix.
        which = self.buffer_of(starts).astype(np.uint16 if len(self.bases) <= 2**16 else np.int64)
        order, counts = np.argsort(which, kind="stable"), np.bincount(which)
        used = np.flatnonzero(counts)
        yield from zip(used.tolist(), np.split(order, starts_of(counts[used])[1:]), strict=False)


def shape_of(channel: Channel, count: int) -> tuple[int, ...]:
    return (count, channel.size) if channel.size else (count,)


def bytes_per_token(channels: Iterable[Channel]) -> int:
    return sum(np.dtype(channel.dtype).itemsize * math.prod(shape_of(channel, 1)) for channel in channels)


def scaled_down(tokens: int, channels: Iterable[Channel]) -> int:
    """How many tokens of these channels take the memory of so many usual ones. Token columns can be very wide."""
    return max(tokens // max(bytes_per_token(channels) // 8, 1), 1)


def map_file(path: str) -> memoryview:
    # Unlike Python's mmap, Arrow's keeps no file descriptor open.
    with pa.memory_map(path) as mapped:
        return memoryview(mapped.read_buffer())


def _open_at(buffers: Sequence[TokenBuffer], index: int) -> OpenBuffer:
    return buffers[index].open()


def _suffix(channels: tuple[Channel, ...], channel: Channel) -> str:
    """A user's name for a channel may not be a file's name."""
    return f".{channel.name if channel.name in (IDS, MASK) else channels.index(channel)}"


def _merge_spans(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The same tokens in fewer spans, where many spans follow one another."""
    begins = np.flatnonzero(np.diff(starts, prepend=-1) != np.append(0, lengths[:-1]))
    if 2 * len(begins) >= len(starts):
        return starts, lengths
    return starts[begins], np.add.reduceat(lengths, begins, dtype=np.int64)
