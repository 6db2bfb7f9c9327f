"""From patterns to examples: the only part of `best` whose cost grows with the examples."""

from itertools import chain

import numpy as np

from varprep.arrays import Ints, ends_of, ramps, starts_of, take_spans
from varprep.plan.packing.histogram import Histogram, Pattern
from varprep.seeds import generator

_BLOCK = 1 << 16
_FEW, _MANY = 1024, 1 << 21


def deal(lengths: Ints, histogram: Histogram, patterns: list[Pattern], seed: int) -> Ints:
    """Each example's row. Rows are numbered at random, and examples of one length take its places at random."""
    places = _places(histogram, patterns, generator(seed, "pack"))
    next_place = starts_of(histogram.counts)
    # NumPy's stable sort is a radix sort for keys of up to 16 bits.
    key_type = np.min_scalar_type(int(histogram.lengths[-1]))
    rows = np.empty(len(lengths), np.int64)
    # Blocks stay in the processor's cache, so the time for an example does not grow with their number.
    for start in range(0, len(lengths), _BLOCK):
        block = lengths[start : start + _BLOCK].astype(key_type)
        order = np.argsort(block, kind="stable")
        block = block[order]
        firsts = np.flatnonzero(np.concatenate([[True], block[1:] != block[:-1]]))
        counts = np.diff(firsts, append=len(block))
        kinds = np.searchsorted(histogram.lengths, block[firsts].astype(np.int64))
        rows[start : start + _BLOCK][order] = places[np.repeat(next_place[kinds], counts) + ramps(counts)]
        next_place[kinds] += counts
    return rows


def _places(histogram: Histogram, patterns: list[Pattern], random: np.random.Generator) -> Ints:
    """The row of every place in the patterns: those for the shortest length first, shuffled within each length."""
    repeats = np.array([pattern.rows for pattern in patterns])
    runs = np.fromiter(chain.from_iterable(chain.from_iterable(pattern.runs for pattern in patterns)), np.int64)
    by_length = np.argsort(runs[::2], kind="stable")
    owners = np.repeat(np.arange(len(patterns)), [len(pattern.runs) for pattern in patterns])
    owners = np.repeat(owners[by_length], runs[1::2][by_length])
    numbers = np.arange(repeats.sum(), dtype=np.min_scalar_type(repeats.sum()))
    _shuffle(numbers, random)
    places = take_spans(numbers, starts_of(repeats)[owners], repeats[owners])
    shared = histogram.counts > 1
    for end, count in zip(ends_of(histogram.counts)[shared].tolist(), histogram.counts[shared].tolist(), strict=True):
        _shuffle(places[end - count : end], random)
    return places


def _shuffle(values: Ints, random: np.random.Generator) -> None:
    """Shuffle in place. Swapping misses the cache at every step of a long array; sorting under random bits doesn't."""
    if len(values) < _FEW or values.itemsize > 4:
        random.shuffle(values)
        return
    if len(values) > _MANY:
        _shuffle_in_bands(values, random)
        return
    keys = random.bit_generator.random_raw(len(values))
    keys <<= np.uint64(32)
    keys |= values
    keys.sort()
    np.copyto(values, keys, casting="unsafe")


def _shuffle_in_bands(values: Ints, random: np.random.Generator) -> None:
    """Seen as a table, shuffle within bands of its columns. Each band draws evenly from the whole array.

    One sort of everything would take longer for each value the more there are, and twice their memory again.
    """
    lines = len(values) // _BLOCK
    table = values[: len(values) - len(values) % lines].reshape(lines, -1)
    step = max(1, _BLOCK // lines)
    for start in range(0, table.shape[1], step):
        band = table[:, start : start + step].flatten()
        _shuffle(band, random)
        table[:, start : start + step] = band.reshape(lines, -1)
    for place in range(table.size, len(values)):
        other = random.integers(place + 1)
        values[place], values[other] = values[other], values[place]
