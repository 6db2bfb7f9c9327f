"""What near copies are judged by: an example's set of shingles, which are its runs of five words."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ends_of, ramps, run_sums, span_indexes, starts_of
from varprep.base.frozen import frozen
from varprep.curate.example_text import TextReader, runs_of
from varprep.curate.hashed_words import windows
from varprep.curate.scan import ScannedTokens
from varprep.curate.sorted_arrays import is_new
from varprep.model.segments import Trait, has_trait

_WORDS = 5
_LONG_ANSWER = 30
"""In shared shingles, like the next two. Fewer may be one label or one stock reply, given to unlike prompts."""
_SENTENCE = 4
_LONG_MESSAGES = 100
_FEW_WORDS = 2
_MIXER = np.uint64(0xD6E8FEB86659FD93)

_Sides = tuple[ScannedTokens, ScannedTokens]


class _Overlap(NamedTuple):
    """For each pair of examples: how many shingles both have, and how many either has."""

    shared: Ints
    either: Ints

    @property
    def similarity(self) -> Ints:
        return np.asarray(self.shared / np.maximum(self.either, 1))

    def is_at_least(self, threshold: float) -> Bools:
        """Also where neither has a word."""
        return np.asarray((self.similarity >= threshold) | (self.either == 0))


@frozen
class Shingler:
    reader: TextReader

    def of_messages(self, batch: ScannedTokens) -> Iterator[tuple[Ints, Ints, Ints]]:
        """The shingles of all but the template, the tools and the system prompt."""
        return self._shingles(batch, has_trait(self.reader.roles(batch), Trait.BOILERPLATE))

    def _shingles(self, batch: ScannedTokens, is_out: Bools, size: int = _WORDS) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For some examples at a time: the 32-bit hash of every shingle, the examples' places, and how many each has.

        A shingle has the symbols that follow its words, and an example's first one also those before them.
        """
        for words, first in self.reader.words(batch, is_out):
            firsts, stops, counts = windows(words.firsts, words.counts, size)
            starts, filled = words.starts.take(firsts), np.flatnonzero(counts)
            starts[starts_of(counts)[filled]] = words.text_spans[0][filled]
            hashes = words.hashes(starts, words.starts.take(stops))
            hashes ^= hashes >> np.uint64(32)
            hashes *= _MIXER
            yield (hashes >> np.uint64(32)).astype(np.uint32), filled + first, counts[filled]

    def similarity(self, one: ScannedTokens, other: ScannedTokens) -> Ints:
        """The Jaccard similarity of the messages of each pair of examples."""
        batches = one, other
        return self._overlap(
            batches, [has_trait(self.reader.roles(batch), Trait.BOILERPLATE) for batch in batches]
        ).similarity

    def teach_the_same(self, one: ScannedTokens, other: ScannedTokens) -> Bools:
        """Which pairs of similar examples are near copies, and not two tasks around one long rubric or document.

        The last answers tell, and those of each branch must overlap. Long ones that are mostly the same show that what
        differs before them doesn't matter. Short ones show no such thing, so then only a word or two may differ. That
        includes the system prompt, which may hold the task, unless the messages are long and the answer is no label.
        """
        batches, count = (one, other), len(one.lengths)
        roles = [self.reader.roles(batch) for batch in batches]
        answers = [_last_answers(batch, own) for batch, own in zip(batches, roles, strict=True)]
        shared, are_alike = np.full(count, np.inf), np.ones(count, bool)
        for branch in range(1, max(own.max() for own in answers) + 1):
            overlap = self._overlap(batches, [own != branch for own in answers])
            np.minimum(shared, overlap.shared, out=shared, where=overlap.either > 0)
            are_alike &= overlap.is_at_least(1 / 2)
        are_copies = are_alike & (shared >= _LONG_ANSWER)
        if (is_open := ~are_copies & (shared > 0)).any():
            outside_messages = [has_trait(own, Trait.BOILERPLATE) for own in roles]
            is_open &= self._changed_words(batches, outside_messages) <= _FEW_WORDS
            if is_open.any():
                are_long = (self._overlap(batches, outside_messages).shared >= _LONG_MESSAGES) & (shared >= _SENTENCE)
                changed = self._changed_words(batches, [has_trait(own, Trait.WORDLESS) for own in roles])
                are_copies |= is_open & (are_long | (changed <= _FEW_WORDS))
        # Plain text has no answer to judge by.
        is_text = [run_sums(own > 0, batch.lengths) == 0 for batch, own in zip(batches, answers, strict=True)]
        return np.asarray(are_copies | is_text[0] | is_text[1])

    def ask_the_same(self, threshold: float, one: ScannedTokens, other: ScannedTokens) -> Bools:
        """Which pairs of similar prompts are so with their system prompts too, and in the user's last message."""
        batches = one, other
        roles = [self.reader.roles(batch) for batch in batches]
        whole = self._overlap(batches, [has_trait(own, Trait.WORDLESS) for own in roles])
        last = [
            _last_runs(has_trait(own, Trait.REQUEST), batch.lengths) for batch, own in zip(batches, roles, strict=True)
        ]
        return whole.is_at_least(threshold) & self._overlap(batches, [~own for own in last]).is_at_least(threshold)

    def _sorted(self, batches: _Sides, left_out: list[Bools], size: int) -> Ints:
        """A number for each shingle that holds its pair, its hash and its side, so that the two sides lie together."""
        both = large.concatenate(
            np.repeat(pairs << 33 | side, counts) | shingles.astype(np.int64) << 1
            for side, batch in enumerate(batches)
            for shingles, pairs, counts in self._shingles(batch, left_out[side], size)
        )
        both.sort()
        return both

    def _overlap(self, batches: _Sides, left_out: list[Bools]) -> _Overlap:
        both, count = self._sorted(batches, left_out, _WORDS), len(batches[0].lengths)
        shared, either = np.zeros(count), np.bincount(both[:1] >> 33, minlength=count)
        for before, entry in large.each(both[:-1], both[1:]):
            change, pairs = before ^ entry, entry >> 33
            shared += np.bincount(pairs[change == 1], minlength=count)
            either += np.bincount(pairs[change > 1], minlength=count)
        return _Overlap(shared, either)

    def _changed_words(self, batches: _Sides, left_out: list[Bools]) -> Ints:
        """For each pair, the most words that one side has beyond those of the other, in whatever order."""
        both, count = self._sorted(batches, left_out, 1), len(batches[0].lengths)
        if not len(both):
            return np.zeros(count)
        firsts = np.flatnonzero(is_new(both >> 1))
        surplus, pairs = np.add.reduceat((both & 1) * 2 - 1, firsts), both[firsts] >> 33
        return np.asarray(
            np.max([np.bincount(pairs, np.maximum(sign * surplus, 0), count) for sign in (1, -1)], axis=0)
        )


def _last_runs(marks: Bools, lengths: Ints) -> Bools:
    """Only the last run of marked tokens in each stretch of these lengths."""
    starts, sizes, owners = runs_of(marks, lengths)
    is_last, found = np.diff(owners, append=len(lengths)) > 0, np.zeros(len(marks), bool)
    found[span_indexes(starts[is_last], sizes[is_last])] = True
    return found


def _last_answers(batch: ScannedTokens, roles: Ints) -> Ints:
    """For each token in the last answer of a branch, which of its example's branches that is, from 1. Otherwise 0."""
    ends = np.union1d(ends_of(batch.lengths), batch.forks[batch.forks > 0])
    lengths = np.diff(ends, prepend=0)
    numbers = ramps(np.bincount(np.searchsorted(ends_of(batch.lengths), ends))) + 1
    return np.asarray(np.repeat(numbers, lengths) * _last_runs(has_trait(roles, Trait.OUTPUT), lengths))
