"""Blending datasets so that each has its share of every stretch of the blend."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Ints, ends_of, total
from varprep.base.seeds import generator
from varprep.errors import VarprepError
from varprep.plan.memory import require_scratch

_ENTRY_BYTES = 64
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Blend:
    """Entry `i` is example `index[i]` of dataset `source[i]`, in that dataset's pass number `copy[i]`, from 0."""

    source: Ints
    index: Ints
    copy: Ints

    def places(self, firsts: Ints) -> Ints:
        """Each entry's place among all the examples, if each dataset's begin at `firsts`."""
        return large.compute(lambda source, index: firsts[source] + index, self.source, self.index)


class TooManyPassesError(VarprepError):
    """The blend takes more of a source than it may. Up to `tokens` it does not."""

    def __init__(self, source: int, tokens: int) -> None:
        super().__init__(f"input {source + 1} runs out after {tokens:,} tokens")
        self.source, self.tokens = source, tokens


@dataclass(frozen=True)
class Opening:
    """The first passes over a source that was trained before. They hold only some of it.

    A source's first `examples` entries are its examples. Any after those are parts of them, which only these hold.
    """

    examples: int
    passes: Sequence[Ints] = ()


def blend(
    sizes: list[Ints],
    lengths: list[Ints],
    weights: Sequence[float],
    *,
    tokens: int | None,
    seed: int,
    keep_order: Sequence[bool],
    openings: Sequence[Opening] | None = None,
    most_tokens: Sequence[float] | None = None,
) -> Blend:
    """The shortest blend that holds `tokens`, or without them every source's first pass.

    `sizes` is what each example counts towards its source's share, and `lengths` its tokens. A source is read in whole
    passes, each shuffled anew unless its order is kept. At no point is a source more than an example off its share.
    """
    openings = openings or [Opening(len(size)) for size in sizes]
    sources = []
    for number, (size, opening, weight) in enumerate(zip(sizes, openings, weights, strict=True)):
        if not (whole := total(size[: opening.examples])):
            raise VarprepError(
                f"input {number + 1} has nothing that counts towards its share. Leave it out, or change --by."
            )
        # Every source is read at a steady rate, along one clock. A period is the time of one whole pass.
        sources.append(_Source(size, opening, whole, whole * (max(weights) / weight), keep_order[number]))
    held = [total(length[: opening.examples]) for length, opening in zip(lengths, openings, strict=True)]
    latest = math.inf
    if most_tokens is not None:
        latest = min(s.period * (max(most, 0) / n + 2) for s, most, n in zip(sources, most_tokens, held, strict=True))

    if tokens is None:
        remedy = "Set its length with --tokens, or bring --weights closer to the inputs' sizes."
        time = max(source.period * source.first_pass for source in sources)
    else:
        remedy = "Lower --tokens."
        time = 1.01 * tokens / sum(count / source.period for count, source in zip(held, sources, strict=True))
    # A part of a pass can hold fewer tokens than its time suggests, so the estimate may have to grow.
    while True:
        found = _until(min(time, latest), sources, seed, remedy)
        if tokens is None and most_tokens is None:
            return found
        taken = large.take(large.concatenate(lengths), found.places(ends_of(np.array([0, *map(len, lengths)]))))
        ends = large.cumsum(taken)
        stop = len(ends) if tokens is None else int(np.searchsorted(ends, tokens)) + 1
        if most_tokens is not None:
            _check_limits(found.source[:stop], taken[:stop], most_tokens)
        if stop <= len(ends) and (tokens is not None or time <= latest):
            return Blend(found.source[:stop], found.index[:stop], found.copy[:stop])
        time, latest = time * (1 if tokens is None else 1.5), latest * 1.5


@dataclass(frozen=True)
class _Source:
    sizes: Ints
    opening: Opening
    whole: int
    """The size of one full pass over the source."""
    period: float
    keeps_order: bool

    @property
    def first_pass(self) -> float:
        """Its size, in whole passes."""
        return large.total(self.sizes.__getitem__, self.opening.passes[0]) / self.whole if self.opening.passes else 1


def _check_limits(sources: Ints, lengths: Ints, most_tokens: Sequence[float]) -> None:
    excesses = []
    for source, most in enumerate(most_tokens):
        entries = large.where(functools.partial(np.equal, source), sources)
        fitting = np.searchsorted(
            large.cumsum(large.take(lengths, entries)), math.floor(min(most * (1 + _ROUNDING), 2**62)), side="right"
        )
        excesses += [(int(entry), source) for entry in entries[fitting:][:1]]
    if excesses:
        entry, source = min(excesses)
        raise TooManyPassesError(source, total(lengths[:entry]))


def _until(time: float, sources: Sequence[_Source], seed: int, remedy: str) -> Blend:
    """Every example whose middle is read by `time`, in the order of those moments."""
    entries = sum(time / source.period * source.opening.examples for source in sources)
    entries = int(entries) if entries < 1e30 else 10**30
    require_scratch(entries * _ENTRY_BYTES, f"a blend of {entries:,} examples", remedy)

    def entries_of(number: int, source: _Source) -> Iterator[tuple[Ints, ...]]:
        rng = None if source.keeps_order else generator(seed, "mix", number)
        for index, copy, middles in _read(source, time / source.period, rng):
            # No moment is negative, so their bits are in their order.
            yield np.full(len(index), number, np.int32), index, copy, (middles * source.period).view(np.int64)

    *columns, moments = large.concatenate_all(part for each in enumerate(sources) for part in entries_of(*each))
    order = large.argsort(moments)
    return Blend(*(large.take(column, order) for column in columns))


def _read(
    source: _Source, passes: float, rng: np.random.Generator | None
) -> Iterator[tuple[Ints, Ints, NDArray[np.float64]]]:
    """In chunks: the examples of so many passes, the number of each one's pass, and where its middle lies in passes."""
    read, left = [], passes * (1 - _ROUNDING)
    for entries in source.opening.passes:
        if left > 0:
            read.append(entries if rng is None else large.copy(entries))
            if rng is not None:
                rng.shuffle(read[-1])
            left -= large.total(source.sizes.__getitem__, entries) / source.whole
    order = large.tiled_range(source.opening.examples, max(math.ceil(left), 0))
    if rng is not None:
        rng.permuted(order, axis=1, out=order)
    counts = np.append(np.array(list(map(len, read)), np.int64), np.full(len(order), source.opening.examples))
    pass_ends, entries_before, size_before = ends_of(counts), 0, 0
    for (index,) in itertools.chain.from_iterable(map(large.each, [*read, order.ravel()])):
        sizes = source.sizes[index]
        middles = (ends_of(sizes) + size_before - sizes / 2) / source.whole
        stop = int(np.searchsorted(middles, passes * (1 + _ROUNDING), side="right"))
        copy = np.searchsorted(pass_ends, np.arange(stop) + entries_before, side="right").astype(np.int32)
        yield index[:stop], copy, middles[:stop]
        if stop < len(index):
            return
        entries_before, size_before = entries_before + len(index), size_before + total(sizes)
