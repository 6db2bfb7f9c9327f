"""Shuffling more tokens than fit in memory.

A random gather from a cold disk runs hundreds of times slower than from memory. So the tokens are first read in
order, one window at a time, and each window is written again in the order in which the output wants its pieces.
Every shard then reads one short stretch of each spill file.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from varprep.base import digests, files, large
from varprep.base.arrays import Ints, total
from varprep.base.frozen import frozen
from varprep.base.large import stretches
from varprep.model.contents import Split
from varprep.model.tokens import (
    GATHER_TOKENS,
    ScratchTokens,
    TokenArrays,
    Tokens,
    bytes_per_token,
    scaled_down,
    write_buffer,
)
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources

_LARGEST_WINDOW = 1 << 30


@frozen
class _Window:
    folder: str
    name: str
    tokens: Tokens
    starts: Ints
    lengths: Ints


def _rewrite(window: _Window) -> ScratchTokens:
    tokens = window.tokens

    def parts() -> Iterator[TokenArrays]:
        warm = tokens.in_memory(window.starts, window.lengths)
        for low, high in stretches(window.lengths, scaled_down(GATHER_TOKENS, tokens.channels)):
            yield warm.gather(window.starts[low:high], window.lengths[low:high])

    once(
        files.join(window.folder, f"{window.name}.json"),
        window.folder,
        lambda: (None, write_buffer(window.folder, window.name, parts(), tokens.channels)[1]),
    )
    return ScratchTokens(files.join(window.folder, window.name), total(window.lengths), tokens.channels)


def sequential(split: Split, resources: Resources, key: str) -> Split:
    """The same split, with its tokens where they can be gathered in stored order without a cold random read.

    `key` is a digest of the tokens and the plan.
    """
    tokens = split.tokens
    if tokens.bytes_in_files <= resources.memory and not tokens.is_remote:
        return split
    starts, lengths = split.stored(split.pieces.start), split.stored(split.pieces.length)
    if _is_nearly_in_order(starts, lengths):
        return split
    workers = 1 if resources.executor.is_cluster else resources.workers
    size = max(1, min(resources.memory // (4 * workers), _LARGEST_WINDOW) // bytes_per_token(tokens.channels))
    window = large.compute(lambda some: (some // size).astype(np.min_scalar_type(tokens.end // size)), starts)
    counts = large.bincount(window, tokens.end // size + 1)
    groups = np.split(large.argsort(window), np.cumsum(counts[counts > 0])[:-1])
    del starts, window
    places = split.replace(pieces=split.pieces.only("start"))

    def windows() -> Iterator[_Window]:
        for index, entries in enumerate(groups):
            spans = places.entry_pieces(entries).spans()
            yield _Window(resources.scratch, digests.of_values(key, size, index), tokens.covering(spans[0]), *spans)

    buffers = []
    results = resources.executor.map(_rewrite, windows(), ahead=2)
    with contextlib.closing(results), resources.progress("spilling", total(lengths), "token") as advance:
        for buffer in results:
            buffers.append(buffer)
            advance(len(buffer))
    spilled, addresses = Tokens(buffers, tokens.channels), large.zeros(len(lengths))
    for base, entries in zip(spilled.bases, groups, strict=True):
        within = large.cumsum(large.take(lengths, entries), before=True)
        within += base
        large.put(addresses, entries, within)
    return split.replace(tokens=spilled, addresses=addresses)


def _is_nearly_in_order(starts: Ints, lengths: Ints) -> bool:
    """Whether reading all that lies between the pieces of each short stretch would read little that isn't wanted."""

    def reach(some: Ints, sizes: Ints) -> Ints:
        firsts = np.arange(0, len(some), 256)
        return np.asarray(np.maximum.reduceat(some + sizes, firsts) - np.minimum.reduceat(some, firsts))

    return large.total(reach, starts, lengths) <= 4 * total(lengths)
