"""Exact copies. A hash finds the candidates, and their tokens decide."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, run_sums, starts_of
from varprep.curate.identity import content_hashes
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.sorted_arrays import followers, hashes_with_places
from varprep.curate.whole_examples import CopyPairs, WholeExamples, identities

_DIFFERENT, _SAME_IDS, _SAME = range(3)


def exact_copies(examples: WholeExamples, held_out: int, scanner: Scanner, *, ids_only: bool) -> CopyPairs:
    """The examples that repeat an earlier one, each with the first of its kind.

    The first `held_out` examples are validation. A later one repeats them if it has their ids, whatever it trains.
    """
    hashes, count = content_hashes(examples, scanner), len(examples)

    def is_copy(later: Ints, first: Ints, verdicts: Ints) -> Bools:
        by_ids = ids_only | ((first < held_out) & (later >= held_out))
        return np.asarray(
            (verdicts == _SAME) & _same_answers(examples, later, first) | (verdicts != _DIFFERENT) & by_ids
        )

    def is_another_record(later: Ints, first: Ints) -> Bools:
        """Whether two equal examples come from different records. Those that `mix` repeated on purpose don't."""
        return np.asarray(identities(examples.firsts.take(later)) != identities(examples.firsts.take(first)))

    pending, found = large.arange(count), []
    # Each round compares the examples that share a hash with the first of them. Those that differ go on to the next.
    while len(pending):
        later, first = followers(
            large.compute(lambda some: hashes_with_places(hashes[some], some, count), pending), count
        )
        alike = large.where(lambda one, other: examples.lengths[one] == examples.lengths[other], later, first)
        sides, verdicts = (large.take(later, alike), large.take(first, alike)), large.zeros(len(later), np.int8)
        large.put(verdicts, alike, scanner.each("comparing", _compare, np.int8, examples, *sides))
        copies = large.compute(is_copy, later, first, verdicts)
        pairs = CopyPairs(later, first, np.broadcast_to(np.float32(1), len(later)))
        found.append(pairs.take(large.where(np.asarray, copies)).where(is_another_record))
        pending = large.compute(lambda some, gone: some[~gone], later, copies)
    return CopyPairs.join(found)


def _compare(one: ScannedTokens, other: ScannedTokens) -> Ints:
    verdicts = np.full(len(one.lengths), _SAME, np.int8)
    if one.tokens.mask is not None:
        differs = one.tokens.mask != other.tokens.mask
        differs[starts_of(one.lengths)] = False  # a first token is never trained
        verdicts[run_sums(differs, one.lengths) > 0] = _SAME_IDS
    verdicts[run_sums(one.tokens.ids != other.tokens.ids, one.lengths) > 0] = _DIFFERENT
    verdicts[one.images != other.images] = _DIFFERENT
    return verdicts


def _same_answers(examples: WholeExamples, later: Ints, first: Ints) -> Bools:
    """The pieces of preference data say where the answers lie, and which is good."""
    if examples.groups is not None:
        return np.ones(len(later), bool)
    one, other = examples.firsts.take(later), examples.firsts.take(first)
    return np.asarray(
        (one.trained == other.trained) & (one.label == other.label) & (one.fork_hashes() == other.fork_hashes())
    )
