"""What near copies are judged by: an example's set of shingles, which are its runs of five words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, starts_of
from varprep.curate.example_text import SHARED, TextReader
from varprep.curate.scan import ScannedTokens
from varprep.curate.words import windows

_WORDS = 5
_MIXER = np.uint64(0xD6E8FEB86659FD93)


@dataclass(frozen=True)
class Shingler:
    reader: TextReader

    def shingles(self, batch: ScannedTokens) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For some examples at a time: the 32-bit hash of every shingle, the examples' places, and how many each has.

        A shingle has the symbols that follow its words, and an example's first one also those before them.
        """
        for words, first in self.reader.words(batch, without=SHARED):
            firsts, stops, counts = windows(words.firsts, words.counts, _WORDS)
            starts, filled = words.starts.take(firsts), np.flatnonzero(counts)
            starts[starts_of(counts)[filled]] = words.text_spans[0][filled]
            hashes = words.hashes(starts, words.starts.take(stops))
            hashes ^= hashes >> np.uint64(32)
            hashes *= _MIXER
            yield (hashes >> np.uint64(32)).astype(np.uint32), filled + first, counts[filled]

    def similarity(self, one: ScannedTokens, other: ScannedTokens) -> Ints:
        """The Jaccard similarity of each pair of examples."""
        # One number holds the pair, the shingle and the side, so that a sort brings the two sides together.
        both = large.concatenate(
            np.repeat(pairs << 33 | side, counts) | shingles.astype(np.int64) << 1
            for side, batch in enumerate((one, other))
            for shingles, pairs, counts in self.shingles(batch)
        )
        both.sort()
        count = len(one.lengths)
        shared, either = np.zeros(count), np.bincount(both[:1] >> 33, minlength=count)
        for before, entry in large.each(both[:-1], both[1:]):
            change, pairs = before ^ entry, entry >> 33
            shared += np.bincount(pairs[change == 1], minlength=count)
            either += np.bincount(pairs[change > 1], minlength=count)
        return np.asarray(shared / np.maximum(either, 1))
