"""One epoch's pieces, put together again as examples."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from varprep import files
from varprep.arrays import Bools, Ints, ramps, total
from varprep.inspection.verify import hashes
from varprep.inspection.verify.found import Found
from varprep.inspection.verify.problems import Problem

_MAPPED_FILES = 8192
_GROUP_PIECES = 1 << 16


@dataclass(frozen=True)
class Census:
    """The distinct examples of all splits. A blend's copies of an example count once, by the fullest."""

    examples: int
    full_tokens: int
    """Their tokens before any cut."""
    held_tokens: int
    incomplete: int
    hashed_tokens: int
    """Of the examples that have all their tokens, and so were compared with their hash."""


def check_examples(
    found: Found, train_rows: int, shard_ends: Ints, kept_at: Sequence[str]
) -> tuple[Census, list[Problem]]:
    """No token is held twice by one copy of an example, copies are alike, and split examples match their hashes."""
    pieces = found.pieces
    order = _sorted_by(pieces.source, pieces.example, pieces.copy, pieces.offset - pieces.head)
    earlier, later = order[:-1], order[1:]
    same = (pieces.example[earlier] == pieces.example[later]) & (pieces.source[earlier] == pieces.source[later])
    new_example, new_copy = np.append(True, ~same), np.append(True, ~same)
    earlier, later = earlier[same], later[same]

    def differ(*columns: Ints) -> Bools:
        return np.asarray(np.any([column[earlier] != column[later] for column in columns], axis=0))

    def last_of(bad: Bools) -> Ints:
        return np.asarray(np.where(found.rows[earlier] > found.rows[later], earlier, later)[bad])

    other_copy = differ(pieces.copy)
    new_copy[1:][same] = other_copy
    body_end = pieces.offset[earlier] + pieces.length[earlier] - pieces.head[earlier] - pieces.tail[earlier]
    twice = ~other_copy & ((body_end > pieces.offset[later]) | (pieces.head[later] > 0))
    apart = (found.rows[earlier] < train_rows) != (found.rows[later] < train_rows)
    unlike = differ(pieces.hash, pieces.full_length, pieces.file, pieces.line)
    problems = [
        *found.problems(last_of(apart), "examples", "an example is in both train and validation"),
        *found.problems(last_of(twice & ~apart), "examples", "one epoch holds the same tokens of an example twice"),
        *found.problems(last_of(unlike), "provenance", "two pieces of one example differ on its origin"),
        *(_check_copies(found) if other_copy.any() else ()),
    ]

    firsts = np.flatnonzero(new_copy)
    held, full = np.add.reduceat(pieces.length[order], firsts, dtype=np.int64), pieces.full_length[order[firsts]]
    sizes = np.diff(firsts, append=len(order))
    divided = np.flatnonzero((held == full) & (sizes > 1))
    if not problems and len(divided):
        problems = _check_divided(found, order, firsts[divided], sizes[divided], shard_ends, kept_at)
    examples = np.flatnonzero(new_example[firsts])
    held, full = np.maximum.reduceat(held, examples), full[examples]
    census = Census(len(full), total(full), total(held), int(np.count_nonzero(held < full)), total(full[held == full]))
    return census, problems


def _sorted_by(*keys: Ints) -> Ints:
    """The order by the first key, then the second. One packed key sorts many times faster, where it fits."""
    sizes = [int(key.max()) + 1 for key in keys]
    if math.prod(sizes) >= 2**63:
        return np.lexsort(keys[::-1])
    packed = np.zeros(len(keys[0]), np.int64)
    for key, size in zip(keys, sizes, strict=True):
        if size > 1:
            packed *= size
            packed += key
    return np.argsort(packed)


def _check_copies(found: Found) -> list[Problem]:
    pieces = found.pieces
    spans = hashes.of_columns(pieces.source, pieces.example, pieces.head, pieces.offset, pieces.length, pieces.tail)
    order = np.argsort(spans, kind="stable")
    earlier, later = order[:-1], order[1:]
    unlike = (found.ids[earlier] != found.ids[later]) | (found.masks[earlier] != found.masks[later])
    fault = "a piece has other ids or labels than its copy elsewhere in the blend"
    return found.problems(later[unlike & (spans[earlier] == spans[later])], "tokens", fault)


def _check_divided(
    found: Found, order: Ints, firsts: Ints, sizes: Ints, shard_ends: Ints, kept_at: Sequence[str]
) -> list[Problem]:
    pieces, chosen = found.pieces, order[np.repeat(firsts, sizes) + ramps(sizes)]
    if problems := found.problems(chosen[pieces.plain[chosen] == 0], "examples", "a supervised example is split"):
        return problems
    read = _reader(kept_at)
    spans = _spans(
        np.searchsorted(shard_ends, found.rows[chosen], side="right"), pieces.start[chosen], pieces.length[chosen]
    )
    digests, hasher = np.empty(len(sizes), np.uint64), xxhash.xxh3_64()
    for example, size in enumerate(sizes.tolist()):
        hasher.reset()
        for _ in range(size):
            hasher.update(read(*next(spans)))
        digests[example] = hasher.intdigest()
    wrong = digests != pieces.hash[order[firsts]]
    fault = "the pieces of a split example, of which this is the first stored, don't match its hash"
    return found.problems(chosen[np.repeat(wrong, sizes)], "tokens", fault)


def _spans(shards: Ints, starts: Ints, lengths: Ints) -> Iterator[tuple[int, int, int]]:
    stops = starts + 4 * lengths.astype(np.int64)
    for low in range(0, len(starts), _GROUP_PIECES):
        yield from zip(*(column[low : low + _GROUP_PIECES].tolist() for column in (shards, starts, stops)), strict=True)


def _reader(paths: Sequence[str]) -> Callable[[int, int, int], bytes | memoryview]:
    if files.is_url(paths[0]):
        return lambda shard, start, stop: files.read(paths[shard], start, stop)

    @functools.lru_cache(_MAPPED_FILES)
    def mapped(shard: int) -> memoryview:
        with pa.memory_map(paths[shard]) as file:
            return memoryview(file.read_buffer())

    return lambda shard, start, stop: mapped(shard)[start:stop]
