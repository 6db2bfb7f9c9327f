"""Arrays with an entry for every piece, which may not fit in memory.

An array above a size lies in a scratch file that has no name, and is mapped. The system pages it in and out, and
deletes it with its last view. Each function here gives what its NumPy namesake gives, a chunk at a time, so the result
never depends on where an array lies. Plain NumPy is fine on a slice, and for work in place such as `sort` or `+=`.
"""

import bisect
import contextlib
import contextvars
import functools
import itertools
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from varprep.base.frozen import frozen

Array = NDArray[Any]

CHUNK = 1 << 18
SMALLEST_FILE = 1 << 20  # bytes
_FEW_TO_SORT = 2000  # from here on, sorting numbers is faster than NumPy's stable `argsort`
_SHARE = 64  # a command holds some dozens of arrays at once


@frozen
class _Place:
    folder: Callable[[], str]
    memory: int


_IN_MEMORY = _Place(tempfile.gettempdir, 2**62)
"""Outside a command, all arrays stay in memory."""
_place = contextvars.ContextVar("place", default=_IN_MEMORY)


@contextlib.contextmanager
def stored_in(folder: Callable[[], str], memory: int) -> Iterator[None]:
    """Within this block, arrays that are large beside `memory` bytes go to this local folder."""
    token = _place.set(_Place(folder, memory))
    try:
        yield
    finally:
        _place.reset(token)


def fits(size: int) -> bool:
    """Whether an array of this many bytes stays in memory."""
    return size <= max(_place.get().memory // _SHARE, SMALLEST_FILE)


def scratch_file() -> IO[bytes]:
    folder = _place.get().folder()
    os.makedirs(folder, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


def free_space() -> int | None:
    """The bytes that are left for scratch files. None outside a command, where there are none."""
    if _place.get() is _IN_MEMORY:
        return None
    folder = _place.get().folder()
    os.makedirs(folder, exist_ok=True)
    return shutil.disk_usage(folder).free


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Close a scratch file, and memory-map all that was written to it."""
    with file:
        file.flush()
        return mmap.mmap(file.fileno(), 0)


def chunks(count: int) -> Iterator[slice]:
    """Slices that cover `count` entries in order. There is at least one, and only one if the entries are few."""
    size = max(count, 1) if fits(8 * count) else CHUNK
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))


def run_chunks(ends: Array) -> Iterator[tuple[slice, slice]]:
    """For runs that end at `ends`: a few whole runs at a time, and the entries that they cover."""
    first = low = 0
    is_small = not len(ends) or fits(8 * max(len(ends), int(ends[-1])))
    while True:
        within = len(ends) if is_small else int(np.searchsorted(ends[first : first + CHUNK], low + CHUNK, "right"))
        stop = min(first + max(within, 1), len(ends))
        high = int(ends[stop - 1]) if stop else 0
        yield slice(first, stop), slice(low, high)
        if stop == len(ends):
            return
        first, low = stop, high


def is_uniform(values: Array) -> bool:
    """Whether this is one value broadcast, which takes no memory."""
    return len(values) > 0 and values.strides == (0,)


class Growing:
    """An array that is built from front to back. The first part gives its type."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._file: IO[bytes] | None = None
        self._count, self._is_uniform = 0, True

    def __len__(self) -> int:
        return self._count

    def append(self, part: Array) -> None:
        """Add `part` at the end. The caller must not change it afterwards."""
        if not self._count:
            self._dtype, self._parts = part.dtype, []
        elif not len(part):
            return
        self._parts.append(part)
        self._count += len(part)
        self._is_uniform &= not len(part) or (is_uniform(part) and part[0] == self._parts[0][0])
        if self._is_uniform and len(self._parts) > 1:
            self._parts = [np.broadcast_to(part[0], self._count)]
        if not self._is_uniform and (self._file or not fits(self._count * self._dtype.itemsize)):
            self._file = self._file or scratch_file()
            for held in self._parts:
                for chunk in chunks(len(held)):
                    self._file.write(np.ascontiguousarray(held[chunk], self._dtype).data)
            self._parts = []

    def finish(self) -> Array:
        """The parts end to end, of which there was at least one. It can be called once."""
        parts, self._parts = self._parts, []
        if self._file:
            return np.frombuffer(map_file(self._file), self._dtype)
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, dtype=self._dtype)


def concatenate(parts: Iterable[Array]) -> Array:
    """At least one part. One alone may be given back as it is."""
    if isinstance(parts, list) and len(parts) == 1:
        return np.asarray(parts[0])
    growing = Growing()
    for part in parts:
        growing.append(part)
    return growing.finish()


def concatenate_all(parts: Iterable[tuple[Array, ...]]) -> list[Array]:
    """Several arrays at once. Each item has the next part of each."""
    results: list[Growing] = []
    for arrays in parts:
        results = results or [Growing() for _ in arrays]
        for result, array in zip(results, arrays, strict=True):
            result.append(array)
    return [result.finish() for result in results]


def zeros(count: int, dtype: DTypeLike = np.int64) -> Array:
    size = count * np.dtype(dtype).itemsize
    if fits(size):
        return np.zeros(count, dtype)
    # Written out, so that a full disk is an error here. Through the mapping it would kill the process.
    file, block = scratch_file(), memoryview(bytes(min(size, 8 * CHUNK)))
    for start in range(0, size, len(block)):
        file.write(block[: size - start])
    return np.frombuffer(map_file(file), dtype)


def empty(count: int, dtype: DTypeLike = np.int64) -> Array:
    return np.empty(count, dtype) if fits(count * np.dtype(dtype).itemsize) else zeros(count, dtype)


def arange(count: int, start: int = 0) -> Array:
    return concatenate(np.arange(start + chunk.start, start + chunk.stop) for chunk in chunks(count))


def each(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """The same chunk of each array. Anything that has a length and can be sliced will do, such as `Pieces`."""
    return (tuple(array[chunk] for array in arrays) for chunk in chunks(len(arrays[0])))


def compute(function: Callable[..., Array], *arrays: Any) -> Array:
    """`function(*arrays)`, for a function that treats each entry on its own. It may also leave entries out."""
    return concatenate(function(*parts) for parts in each(*arrays))


def total(function: Callable[..., Array], *arrays: Any) -> int:
    """The sum of what `compute` would give."""
    return sum(int(function(*parts).sum(dtype=np.int64)) for parts in each(*arrays))


def where(function: Callable[..., Array], *arrays: Any) -> Array:
    """The indexes at which what `compute` would give is true."""
    return concatenate(
        np.flatnonzero(function(*(array[chunk] for array in arrays))) + chunk.start for chunk in chunks(len(arrays[0]))
    )


def copy(values: Array, dtype: DTypeLike | None = None) -> Array:
    """A copy that can be written to."""
    return compute(lambda part: np.array(part, dtype), values)


def take(values: Array, indexes: Array) -> Array:
    """`values[indexes]`."""
    if fits(8 * len(indexes)):
        return np.asarray(values[indexes])
    return np.broadcast_to(values[0], len(indexes)) if is_uniform(values) else compute(values.__getitem__, indexes)


def put(target: Array, indexes: Array, values: Array | int) -> None:
    """`target[indexes] = values`."""
    for some, part in each(indexes, np.broadcast_to(values, len(indexes))):
        target[some] = part


def cumsum(values: Array, *, before: bool = False) -> Array:
    """The sum up to each entry, as int64. With `before`, the entry itself is left out."""
    sums, carried = Growing(), 0
    for chunk in chunks(len(values)):
        part = values[chunk]
        ends = np.cumsum(part, dtype=np.int64)
        if carried:
            ends += carried
        carried = int(ends[-1]) if len(ends) else carried
        if before:
            ends -= part
        sums.append(ends)
    return sums.finish()


def differences(ends: Array) -> Array:
    """The inverse of `cumsum`."""
    return concatenate(np.diff(ends[c], prepend=ends[c.start - 1] if c.start else 0) for c in chunks(len(ends)))


def repeat(values: Array, counts: Array) -> Array:
    def part(runs: slice, entries: slice) -> Array:
        is_long = runs.stop - runs.start == 1 and not fits(8 * (size := entries.stop - entries.start))
        return np.broadcast_to(values[runs.start], size) if is_long else np.repeat(values[runs], counts[runs])

    return concatenate(itertools.starmap(part, run_chunks(cumsum(counts))))


def tiled_range(count: int, times: int) -> Array:
    """A matrix of `times` rows, each of which is `arange(count)`."""
    numbers = arange(count * times)
    if times > 1:
        numbers %= count
    return numbers.reshape(times, count)


def bincount(values: Array, size: int, weights: Array | None = None) -> Array:
    """How often each number below `size` occurs, or the sum of its whole weights, as int64."""
    counts = zeros(size)
    for chunk in chunks(len(values)):
        np.add.at(counts, values[chunk], 1 if weights is None else weights[chunk].astype(np.int64))
    return counts


def argsort(*keys: Array) -> Array:
    """The stable order of whole numbers: by the first key, then by the second, and so on.

    Some bits of a key and an entry's place make one integer, and those are sorted in place, lowest bits first.
    """
    count, order = len(keys[0]), None
    if count < _FEW_TO_SORT or (fits(8 * count) and any(key.dtype.kind not in "iu" for key in keys)):
        return np.lexsort(keys[::-1]) if len(keys) > 1 else np.argsort(keys[0], kind="stable")
    bits = count.bit_length()
    for key in reversed(keys):
        lowest, most = (int(key[0]),) * 2 if is_uniform(key) else (int(key.min()), int(key.max()))
        for shift in range(0, (most - lowest).bit_length(), 64 - bits):
            order = _sorted_by_digit(key, order, lowest, shift, bits)
    return arange(count) if order is None else order


def _sorted_by_digit(key: Array, order: Array | None, lowest: int, shift: int, bits: int) -> Array:
    def tag(chunk: slice) -> Array:
        digits = (key[chunk] if order is None else key[order[chunk]]).astype(np.uint64) - np.uint64(lowest % 2**64)
        places = np.arange(chunk.start, chunk.stop, dtype=np.uint64)
        return np.asarray(digits >> np.uint64(shift) << np.uint64(bits) | places)

    tagged = concatenate(map(tag, chunks(len(key))))
    if not is_sorted(tagged):
        tagged.sort()
    result = tagged.view(np.int64)
    for chunk in chunks(len(key)):
        places = result[chunk] & (1 << bits) - 1
        result[chunk] = places if order is None else order[places]
    return result


def is_sorted(values: Array) -> bool:
    return all((earlier <= later).all() for earlier, later in each(values[:-1], values[1:]))


def run_ends(*keys: Array) -> Array:
    """Where each run of entries ends that are equal in all the keys."""
    count = len(keys[0])

    def ends(chunk: slice) -> Array:
        after = slice(chunk.start + 1, chunk.stop + 1)
        differs = functools.reduce(np.logical_or, (key[chunk] != key[after] for key in keys))
        return np.asarray(np.flatnonzero(differs) + after.start)

    last = np.full(min(count, 1), count)
    return concatenate(part for parts in (map(ends, chunks(max(count - 1, 0))), [last]) for part in parts)


def first_of_each(*keys: Array) -> Array:
    """Where each distinct key first occurs, in the order of the keys."""
    order = argsort(*keys)
    ends = run_ends(*(take(key, order) for key in keys))
    return concatenate([order[:1], take(order, ends[:-1])])


def number_keys(*keys: Array) -> tuple[Array, Array]:
    """For each entry the number of its key among the distinct ones, which rise, and how often each of those occurs."""
    order, numbers = argsort(*keys), zeros(len(keys[0]))
    counts = differences(run_ends(*(take(key, order) for key in keys)))
    put(numbers, order, repeat(arange(len(counts)), counts))
    return numbers, counts


def least(values: Array, numbers: Array, size: int) -> Array:
    """For each number below `size`, all of which occur, the least of its values."""
    lowest = copy(np.broadcast_to(values.max(initial=0), size))
    for some, part in each(numbers, values):
        np.minimum.at(lowest, some, part)
    return lowest


def unique(values: Array) -> Array:
    ordered = copy(values)
    ordered.sort()
    return compute(lambda ends: ordered[ends - 1], run_ends(ordered))


def isin(values: Array, among: Array) -> Array:
    """For numbers from 0 up. Most are ruled out by their low bits, before any is looked up."""
    if not len(among):
        return np.broadcast_to(False, len(values))
    known = unique(among)
    slots = 1 << min(len(known).bit_length() + 4, CHUNK.bit_length() + 5)  # at most 16 MB
    is_possible = np.zeros(slots, bool)
    for (some,) in each(known):
        is_possible[(some & some.dtype.type(slots - 1)).astype(np.intp)] = True

    def found(some: Array) -> Array:
        marks = is_possible[(some & some.dtype.type(slots - 1)).astype(np.intp)]
        marks[marks] = known[np.searchsorted(known[:-1], some[marks])] == some[marks]
        return np.asarray(marks)

    return compute(found, values)


def stretches_of_equals(values: Array) -> Iterator[slice]:
    """Slices of about a chunk that cover sorted values, and part no equal ones."""
    start = 0
    for chunk in chunks(len(values)):
        if chunk.stop > start:
            stop = bisect.bisect_right(values, values[chunk.stop - 1], chunk.stop)
            yield slice(start, stop)
            start = stop


def groups(*keys: Array) -> Iterator[Array]:
    """`argsort(*keys)` in parts of about a chunk. Entries with equal keys are in one part, however many they are."""
    order = argsort(*keys)
    for _, entries in run_chunks(run_ends(*(take(key, order) for key in keys))):
        yield order[entries]


def stretches(sizes: Array, limit: int, unit: int = 1) -> list[tuple[int, int]]:
    """Cut a sequence into stretches of about `limit` in size. Each has whole groups of `unit` items, at least one.

    Items that fill no group join the last stretch.
    """
    if not len(sizes):
        return []
    ends = cumsum(sizes)
    cuts = np.searchsorted(ends, np.arange(limit, ends[-1], limit), side="right") // unit * unit
    return list(itertools.pairwise(sorted({0, *cuts[cuts <= len(sizes) - unit].tolist(), len(sizes)})))
