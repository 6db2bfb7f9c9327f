"""One epoch's pieces, put together again as examples."""

import dataclasses
import math
import operator

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Bools, Ints, span_indexes, total
from varprep.base.frozen import frozen
from varprep.model.history import spans_of
from varprep.verification.found import Found
from varprep.verification.problems import Problem
from varprep.verification.split_examples import Rereader


@frozen
class Census:
    """The distinct examples of all splits. A blend's copies of an example count once, by the fullest."""

    examples: int
    full_tokens: int
    """Their tokens before any cut."""
    held_tokens: int
    incomplete: int
    hashed_tokens: int
    """Of the examples that have all their tokens, and so were compared with their hash."""

    def __add__(self, other: "Census") -> "Census":
        return Census(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))


def check_examples(
    found: Found, train_rows: int, rereader: Rereader, *, is_joined: bool
) -> tuple[Census, list[Problem]]:
    """A group of whole examples at a time. Each fault is reported once, at its first row."""
    if is_joined:  # its runs may number the examples of a source that has grown differently
        numbers = large.compute(
            lambda some: hashes.of_columns(some.example, some.file, some.line) >> np.uint64(2), found.pieces
        )
        found = dataclasses.replace(found, pieces=found.pieces.replace(example=numbers))
    pieces, census, problems = found.pieces, Census(0, 0, 0, 0, 0), dict[str, Problem]()
    has_counts = bool(pieces.example_trained.any())
    groups = [found] if large.fits(8 * len(found)) else map(found.take, large.groups(pieces.source, pieces.example))
    for group in groups:
        counted, new = _check_group(group, train_rows, rereader, has_counts)
        census += counted
        for problem in new:
            problems[problem.fault] = min(problems.get(problem.fault, problem), problem, key=lambda p: p.row or 0)
    return census, list(problems.values())


def _check_group(found: Found, train_rows: int, rereader: Rereader, has_counts: bool) -> tuple[Census, list[Problem]]:
    """No token is trained twice by one copy of an example, copies are alike, and split examples match their hashes."""
    pieces = found.pieces
    order = _sorted_by(pieces.source, pieces.example, pieces.copy, pieces.window_start, pieces.offset)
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
    trained = spans_of(pieces)
    twice = ~other_copy & (trained.stop[earlier] > trained.start[later])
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
    # Windows share tokens, so they don't add up to their chat. `--source` compares them with it.
    in_windows = pieces.is_window[order[firsts]]
    held, is_whole = np.minimum(held, full), (held == full) & ~in_windows
    if has_counts:
        # Only text is split, and all of a piece of text is trained but its first token.
        wrong = np.repeat(is_whole & (sizes > 1), sizes)
        wrong &= pieces.example_trained[order] != np.repeat(np.maximum(held - sizes, 1), sizes)
        problems += found.problems(order[wrong], "provenance", "a piece miscounts its example's trained tokens")
    divided = np.flatnonzero(is_whole & (sizes > 1))
    if not problems and len(divided):
        counts = sizes[divided]
        problems = _check_divided(found, order[span_indexes(firsts[divided], counts)], counts, rereader)
    examples = np.flatnonzero(new_example[firsts])
    held, full = np.maximum.reduceat(held, examples), full[examples]
    hashed = total(full[np.logical_or.reduceat(is_whole, examples)])
    census = Census(len(full), total(full), total(held), int(np.count_nonzero(held < full)), hashed)
    return census, problems


def in_both_splits(found: Found, digests: Ints, train_rows: int) -> int:
    """The validation examples that have one of the `digests` of train. There is one for each piece, or 0 for none."""
    first = int(np.searchsorted(found.rows, train_rows))
    if first == len(found):
        return 0
    known = large.unique(digests[first:])
    shared = large.compute(np.extract, large.isin(digests[:first], known), digests[:first])
    leaked = large.compute(
        lambda some, own, is_shared: hashes.of_columns(some.source, some.example)[is_shared & (own != 0)],
        found.pieces[first:],
        digests[first:],
        large.isin(digests[first:], shared),
    )
    return len(large.unique(leaked))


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
    spans = hashes.of_columns(pieces.source, pieces.example, pieces.cut_hashes(), pieces.example_trained)
    order = np.argsort(spans, kind="stable")
    earlier, later = order[:-1], order[1:]
    unlike = (found.ids[earlier] != found.ids[later]) | (found.masks[earlier] != found.masks[later])
    fault = "a piece has other ids, labels or values than its copy elsewhere in the blend"
    return found.problems(later[unlike & (spans[earlier] == spans[later])], "tokens", fault)


def _check_divided(found: Found, chosen: Ints, counts: Ints, rereader: Rereader) -> list[Problem]:
    """`chosen` lists the pieces of each example in turn."""
    if problems := found.problems(chosen[found.pieces.plain[chosen] == 0], "examples", "a supervised example is split"):
        return problems
    pieces = found.pieces.take(chosen)
    wrong = np.repeat(rereader.hashes(pieces, found.rows[chosen], counts), counts) != pieces.hash
    fault = "the pieces of a split example, of which this is the first stored, don't match its hash"
    return found.problems(chosen[wrong], "tokens", fault)
