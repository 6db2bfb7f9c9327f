"""Assigns examples to the rows that the patterns describe. No other part of `best` grows with the examples."""

from itertools import chain

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, copy_spans, ends_of, span_indexes, starts_of
from varprep.base.seeds import generator
from varprep.plan.packing.histogram import Histogram, Pattern

_BLOCK = 1 << 16
_FEW, _MANY = 1024, 1 << 21
_NARROW = 2**32
"""Up to this many examples, a row's number fits in 32 bits."""


def deal(lengths: Ints, histogram: Histogram, patterns: list[Pattern], seed: int) -> Ints:
    """Each example's row. Rows are numbered at random, and examples of one length take its places at random."""
    rows = large.zeros(len(lengths))
    # The halves of the result serve as the two working arrays, so that nothing else grows with the examples.
    is_narrow = len(rows) <= _NARROW
    dealt, places = rows.view(np.uint32).reshape(2, -1) if is_narrow else (rows, large.zeros(len(rows)))
    _lay_out(histogram, patterns, generator(seed, "pack"), places, spare=dealt)
    _hand_out(lengths, histogram, places, dealt)
    for start in reversed(range(0, len(rows), _BLOCK)) if is_narrow else ():
        rows[start : start + _BLOCK] = dealt[start : start + _BLOCK].copy()
    return rows


def _hand_out(lengths: Ints, histogram: Histogram, places: Ints, rows: Ints) -> None:
    """Fill `rows` with the next of the `places` for each example's length."""
    next_place = starts_of(histogram.counts)
    # NumPy's stable sort is a radix sort for keys of up to 16 bits.
    key_type = np.min_scalar_type(int(histogram.lengths[-1]))
    # Blocks stay in the processor's cache, so the time for an example does not grow with their number.
    for start in range(0, len(lengths), _BLOCK):
        block = lengths[start : start + _BLOCK].astype(key_type)
        order = np.argsort(block, kind="stable")
        block = block[order]
        firsts = np.flatnonzero(np.concatenate([[True], block[1:] != block[:-1]]))
        counts = np.diff(firsts, append=len(block))
        kinds = np.searchsorted(histogram.lengths, block[firsts].astype(np.int64))
        rows[start : start + _BLOCK][order] = places[span_indexes(next_place[kinds], counts)]
        next_place[kinds] += counts


def _lay_out(
    histogram: Histogram, patterns: list[Pattern], random: np.random.Generator, places: Ints, *, spare: Ints
) -> None:
    """Fill `places` with the row of every place in the patterns, the shortest length's first."""
    repeats = np.array([pattern.rows for pattern in patterns])
    runs = np.fromiter(chain.from_iterable(chain.from_iterable(pattern.runs for pattern in patterns)), np.int64)
    by_length = np.argsort(runs[::2], kind="stable")
    owners = np.repeat(np.arange(len(patterns)), [len(pattern.runs) for pattern in patterns])
    owners = np.repeat(owners[by_length], runs[1::2][by_length])
    numbers = spare[: repeats.sum()]
    for start in range(0, len(numbers), _BLOCK):
        numbers[start : start + _BLOCK] = np.arange(start, min(start + _BLOCK, len(numbers)))
    _shuffle(numbers, random)
    copy_spans(numbers, starts_of(repeats)[owners], repeats[owners], places, starts_of(repeats[owners]))
    shared = histogram.counts > 1
    for end, count in zip(ends_of(histogram.counts)[shared].tolist(), histogram.counts[shared].tolist(), strict=True):
        _shuffle(places[end - count : end], random)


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
