"""Blending datasets so that each has its share of every stretch of the blend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from varprep.base.arrays import Ints, ends_of, total
from varprep.base.seeds import generator
from varprep.errors import VarprepError
from varprep.plan.memory import require_memory

_ENTRY_BYTES = 64
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Blend:
    """Entry `i` is example `index[i]` of dataset `source[i]`, in that dataset's pass number `copy[i]`, from 0."""

    source: Ints
    index: Ints
    copy: Ints


def blend(
    sizes: list[Ints],
    lengths: list[Ints],
    weights: Sequence[float],
    *,
    tokens: int | None,
    seed: int,
    keep_order: Sequence[bool],
) -> Blend:
    """The shortest blend that holds `tokens`, or without them every source whole.

    `sizes` is what each example counts towards its source's share, and `lengths` its tokens. A source is read in whole
    passes, each shuffled anew unless its order is kept. At no point is a source more than an example off its share.
    """
    for number, size in enumerate(sizes, 1):
        if not total(size):
            raise VarprepError(
                f"input {number} has nothing that counts towards its share. Leave it out, or change --by."
            )
    # Every source is read at a steady rate, along one clock. A period is the time of one pass.
    periods = [total(size) * (max(weights) / weight) for size, weight in zip(sizes, weights, strict=True)]
    if tokens is None:
        remedy = "Set its length with --tokens, or bring --weights closer to the inputs' sizes."
        return _until(max(periods), sizes, periods, seed, keep_order, remedy)

    # A part of a pass can hold fewer tokens than its time suggests, so the estimate may have to grow.
    time = 1.01 * tokens / sum(total(length) / period for length, period in zip(lengths, periods, strict=True))
    while True:
        found = _until(time, sizes, periods, seed, keep_order, "Lower --tokens.")
        offsets = ends_of(np.array([0, *map(len, lengths)]))
        held = ends_of(np.concatenate(lengths)[offsets[found.source] + found.index])
        if len(held) and held[-1] >= tokens:
            stop = int(np.searchsorted(held, tokens)) + 1
            return Blend(found.source[:stop], found.index[:stop], found.copy[:stop])
        time *= 1.5


def _until(
    time: float, sizes: list[Ints], periods: list[float], seed: int, keep_order: Sequence[bool], remedy: str
) -> Blend:
    """Every example whose middle is read by `time`, in the order of those moments."""
    passes = [time / period for period in periods]
    entries = sum(share * len(size) for share, size in zip(passes, sizes, strict=True))
    entries = int(entries) if entries < 1e30 else 10**30
    require_memory(entries * _ENTRY_BYTES, f"a blend of {entries:,} examples", remedy)
    indexes, moments = [], []
    for source, size in enumerate(sizes):
        index, middles = _read(size, passes[source], None if keep_order[source] else generator(seed, "mix", source))
        indexes.append(index)
        moments.append(middles * periods[source])
    order = np.argsort(np.concatenate(moments), kind="stable")
    copies = [(np.arange(len(index)) // len(size)).astype(np.int32) for index, size in zip(indexes, sizes, strict=True)]
    sources = np.repeat(np.arange(len(sizes), dtype=np.int32), [len(index) for index in indexes])
    return Blend(sources[order], np.concatenate(indexes)[order], np.concatenate(copies)[order])


def _read(sizes: Ints, passes: float, rng: np.random.Generator | None) -> tuple[Ints, NDArray[np.float64]]:
    """The examples of so many passes, and where the middle of each lies, in passes."""
    order = np.tile(np.arange(len(sizes)), (math.ceil(passes * (1 - _ROUNDING)), 1))
    if rng is not None:
        rng.permuted(order, axis=1, out=order)
    index = order.ravel()
    counted = sizes[index]
    middles = (ends_of(counted) - counted / 2) / total(sizes)
    stop = np.searchsorted(middles, passes * (1 + _ROUNDING), side="right")
    return index[:stop], middles[:stop]
