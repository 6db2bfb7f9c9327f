"""Token ids at rest, in memory or in scratch files, and the one gather that moves them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from varprep.base import files
from varprep.base.arrays import Bools, Ints, copy_spans, starts_of, total
from varprep.data import checked
from varprep.data.manifest import StoredFile
from varprep.errors import VarprepError

_MAPPED_FILES = 8192  # well under the 65,530 mappings that Linux allows a process


def id_type(vocab_size: int) -> str:
    """The narrowest type for a vocabulary. Shards always hold int32; pipes and scratch files hold this."""
    return "uint16" if vocab_size <= 2**16 else "int32"


@dataclass(frozen=True)
class TokenArrays:
    """A stretch of tokens in memory. With no mask, all are trained."""

    ids: Ints
    mask: Bools | None

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class TokenFiles:
    """A stretch of tokens in the raw files `stem`.ids and, if it has a mask, `stem`.mask."""

    stem: str
    count: int
    dtype: str
    has_mask: bool

    def __len__(self) -> int:
        return self.count


Segment = TokenArrays | TokenFiles


def write_segment(
    folder: str, name: str, parts: Iterable[TokenArrays], dtype: str, has_mask: bool
) -> tuple[TokenFiles, list[StoredFile]]:
    """Write `parts` end to end as one segment."""
    count = 0
    with contextlib.ExitStack() as stack:
        ids = stack.enter_context(checked.creating(folder, f"{name}.ids"))
        mask = stack.enter_context(checked.creating(folder, f"{name}.mask")) if has_mask else None
        for part in parts:
            count += len(part)
            if len(part):
                ids.write(np.ascontiguousarray(part.ids, dtype))
                if mask:
                    mask.write(np.ones(len(part), bool) if part.mask is None else part.mask)
    return TokenFiles(files.join(folder, name), count, dtype, has_mask), [ids.stored, *([mask.stored] if mask else [])]


class Tokens:
    """Segments under one range of addresses. A gap between segments keeps a span from running over their edge."""

    def __init__(self, segments: Sequence[Segment], dtype: str, has_mask: bool, bases: Ints | None = None) -> None:
        self.segments, self.dtype, self.has_mask = tuple(segments), dtype, has_mask
        sizes = np.array([len(segment) + 1 for segment in segments], np.int64)
        self.bases = starts_of(sizes) if bases is None else bases
        self.end = int(self.bases[-1] + sizes[-1]) if len(sizes) else 0
        self._mapped = functools.lru_cache(_MAPPED_FILES)(_map)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.segments, self.dtype, self.has_mask, self.bases)

    @property
    def token_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize + self.has_mask

    @property
    def filed_bytes(self) -> int:
        return self.token_bytes * sum(len(segment) for segment in self.segments if isinstance(segment, TokenFiles))

    @property
    def is_remote(self) -> bool:
        return any(isinstance(segment, TokenFiles) and files.is_url(segment.stem) for segment in self.segments)

    def without_masks(self) -> "Tokens":
        bare = [
            replace(s, mask=None) if isinstance(s, TokenArrays) else replace(s, has_mask=False) for s in self.segments
        ]
        return Tokens(bare, self.dtype, False, self.bases)

    def covering(self, starts: Ints) -> "Tokens":
        """Only the segments that hold these addresses, at the same addresses."""
        used = np.unique(self._segment_of(starts))
        return Tokens([self.segments[index] for index in used], self.dtype, self.has_mask, self.bases[used])

    def in_memory(self, starts: Ints, lengths: Ints) -> "Tokens":
        """The part of the store around these spans, read from front to back, at the same addresses."""
        segments, bases = [], []
        for index, _, low, high in self._by_segment(starts, lengths):
            segments.append(self._read(index, low, high, files.read))
            bases.append(self.bases[index] + low)
        return Tokens(segments, self.dtype, self.has_mask, np.array(bases, np.int64))

    def gather(self, starts: Ints, lengths: Ints) -> TokenArrays:
        """The tokens of these spans, end to end in new arrays."""
        ids = np.empty(total(lengths), self.dtype)
        mask = np.ones(len(ids), bool) if self.has_mask else None
        starts, lengths = _merged(starts, lengths)
        places = starts_of(lengths)
        for index, chosen, low, high in self._by_segment(starts, lengths):
            part = self._read(index, low, high, self._view)
            spans = starts[chosen] - (self.bases[index] + low), lengths[chosen]
            copy_spans(part.ids, *spans, ids, places[chosen])
            if mask is not None and part.mask is not None:
                copy_spans(part.mask, *spans, mask, places[chosen])
        return TokenArrays(ids, mask)

    def _segment_of(self, starts: Ints) -> Ints:
        return np.searchsorted(self.bases, starts, side="right") - 1

    def _by_segment(self, starts: Ints, lengths: Ints) -> Iterator[tuple[int, Ints, int, int]]:
        """Each segment that has spans: its index, theirs, and the stretch of it that they lie in."""
        # NumPy sorts 16-bit keys by radix.
        which = self._segment_of(starts).astype(np.uint16 if len(self.bases) <= 2**16 else np.int64)
        order, counts = np.argsort(which, kind="stable"), np.bincount(which)
        used = np.flatnonzero(counts)
        if not len(used):
            return
        firsts, sorted_starts = starts_of(counts[used]), starts[order]
        lows = np.minimum.reduceat(sorted_starts, firsts) - self.bases[used]
        highs = np.maximum.reduceat(sorted_starts + lengths[order], firsts) - self.bases[used]
        yield from zip(used.tolist(), np.split(order, firsts[1:]), lows.tolist(), highs.tolist(), strict=True)

    def _read(self, index: int, low: int, high: int, read: Any) -> TokenArrays:
        segment = self.segments[index]
        if isinstance(segment, TokenArrays):
            return TokenArrays(segment.ids[low:high], None if segment.mask is None else segment.mask[low:high])

        def column(suffix: str, dtype: Any) -> Any:
            path, size = segment.stem + suffix, np.dtype(dtype).itemsize
            with contextlib.suppress(FileNotFoundError):
                if len(data := read(path, low * size, high * size)) == (high - low) * size:
                    return np.frombuffer(data, dtype)
            raise VarprepError(f"{files.redact(path)} was removed or cut short while in use. Run the command again.")

        return TokenArrays(column(".ids", segment.dtype), column(".mask", bool) if segment.has_mask else None)

    def _view(self, path: str, start: int, stop: int) -> Any:
        return files.read(path, start, stop) if files.is_url(path) else self._mapped(path)[start:stop]


def _map(path: str) -> memoryview:
    # Unlike Python's mmap, Arrow's keeps no file descriptor open.
    with pa.memory_map(path) as mapped:
        return memoryview(mapped.read_buffer())


def _merged(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The same tokens in fewer spans, where many spans follow one another."""
    begins = np.flatnonzero(np.diff(starts, prepend=-1) != np.append(0, lengths[:-1]))
    if 2 * len(begins) >= len(starts):
        return starts, lengths
    return starts[begins], np.add.reduceat(lengths, begins, dtype=np.int64)
