"""What near copies are judged by: an example's set of shingles, which are its runs of five words."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, run_sums
from varprep.base.seeds import generator
from varprep.curate.examples import Examples, has_prompt
from varprep.curate.scan import Batch, Scanner
from varprep.curate.sorting import is_among, is_new, sorted_unique
from varprep.curate.spelling import Spelling
from varprep.curate.words import Words

_WORDS = 5
_SAMPLE, _SAMPLE_TOKENS = 2000, 2**22
_FEWEST = 50
_MIXER = np.uint64(0xD6E8FEB86659FD93)
_TABLE_BITS = 18


@dataclass(frozen=True)
class Shingler:
    spelling: Spelling
    boilerplate: Ints
    """The shingles that so many examples share that they are ignored, sorted."""

    def all(self, batch: Batch) -> tuple[Ints, Ints]:
        """The 32-bit hash of every shingle, example after example, and how many each example has."""
        words = Words.of_batch(batch, self.spelling)
        starts, stops, counts = words.sequences(_WORDS)
        hashes = words.hashes(starts, stops)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MIXER
        return (hashes >> np.uint64(32)).astype(np.uint32), counts

    def telling(self, batch: Batch) -> tuple[Ints, Ints]:
        """The shingles of `all`, without the boilerplate."""
        shingles, counts = self.all(batch)
        if not len(self.boilerplate):
            return shingles, counts
        kept = ~self.is_boilerplate(shingles)
        return shingles[kept], run_sums(kept, counts)

    def sets(self, batch: Batch) -> Ints:
        """Each example's distinct shingles, sorted, with the example's place in the high 32 bits."""
        shingles, counts = self.all(batch)
        return sorted_unique(np.repeat(np.arange(len(counts), dtype=np.int64) << 32, counts) | shingles)

    def similarity(self, one: Batch, other: Batch) -> Ints:
        """The Jaccard similarity of each pair of examples, with the boilerplate or without it: whichever is less."""
        both = np.concatenate([self.sets(one), self.sets(other)])
        both.sort(kind="stable")  # which merges the two sorted halves
        pairs, is_shared, count = both >> 32, ~is_new(both), len(one.lengths)
        similarity = _jaccard(pairs, is_shared, count)
        if len(self.boilerplate):
            telling = ~self.is_boilerplate(both.astype(np.uint32))
            similarity = np.minimum(similarity, _jaccard(pairs[telling], is_shared[telling], count))
        return similarity

    def is_boilerplate(self, shingles: Ints) -> Bools:
        found: Bools = self._may_be_boilerplate.take(shingles >> np.uint32(32 - _TABLE_BITS))
        found[found] = is_among(shingles[found], self.boilerplate)
        return found

    @cached_property
    def _may_be_boilerplate(self) -> Bools:
        table = np.zeros(1 << _TABLE_BITS, bool)
        table[self.boilerplate >> np.uint32(32 - _TABLE_BITS)] = True
        return table


def _jaccard(pairs: Ints, is_shared: Bools, count: int) -> Ints:
    sizes = np.diff(np.searchsorted(pairs, np.arange(count + 1)))
    shared = run_sums(is_shared, sizes)
    return np.asarray(shared / np.maximum(sizes - shared, 1))


def find_boilerplate(examples: Examples, chosen: Ints, spelling: Spelling, scanner: Scanner) -> Ints:
    """The shingles of templates and system prompts, found in a sample of each source.

    Those are in nearly all of its examples, or in the prompts of many. Text that is trained must be in nearly all,
    or a large family of near copies would pass for boilerplate.
    """
    shingler, found = Shingler(spelling, np.zeros(0, np.uint32)), [np.zeros(0, np.uint32)]
    prompts, sources = examples.prompts(), large.take(examples.firsts.source, chosen)

    def frequent(texts: Examples, sample: Ints, least: float) -> Ints:
        parts = [part.load() for part in scanner.scan("sampling", shingler.sets, texts, sample)]
        shingles, counts = np.unique(np.concatenate([found[0], *parts]).astype(np.uint32), return_counts=True)
        return np.asarray(shingles[counts >= least])

    for source in range(int(sources.max()) + 1):
        own = large.where(np.equal, sources, np.broadcast_to(source, len(sources)))
        sample = chosen[own[generator(0, "boilerplate").choice(len(own), min(len(own), _SAMPLE), replace=False)]]
        sample = sample[: max(_FEWEST, int(np.searchsorted(np.cumsum(examples.lengths[sample]), _SAMPLE_TOKENS)))]
        found.append(frequent(examples, sample, max(5, 0.9 * len(sample))))
        many = min(max(2, len(sample)), np.clip(len(sample) / 4, 5, 20))
        found.append(frequent(prompts, sample[has_prompt(examples.firsts.take(sample))], many))
    return sorted_unique(np.concatenate(found))
