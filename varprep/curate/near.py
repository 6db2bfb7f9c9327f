"""Near copies. MinHash proposes pairs, and each pair's exact similarity decides."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base import files
from varprep.base.arrays import Bools, Ints, starts_of
from varprep.base.seeds import generator
from varprep.curate.exact import in_shared_bucket
from varprep.curate.examples import Examples, Pairs, first_of_run, identities, is_new, sorted_unique
from varprep.curate.scan import Batch, Scanned, Scanner, read_column
from varprep.curate.shingles import Shingler, find_boilerplate
from varprep.curate.spelling import Spelling

_HASHES = 128
_RECALL = 0.93
"""The chance that a pair right at the threshold is proposed. It rises steeply above."""
_ROUNDS = 4
_NO_KEY = 0


@dataclass(frozen=True)
class _Signer:
    """Gives each example a key for each band of its MinHash signature. Similar examples are likely to share one."""

    shingler: Shingler
    threshold: float

    @cached_property
    def rows(self) -> int:
        """The hashes in a band: as many as `_RECALL` allows, so that few unlike pairs are proposed."""
        return max(rows for rows in range(1, 17) if 1 - (1 - self.threshold**rows) ** (_HASHES // rows) >= _RECALL)

    @property
    def bands(self) -> int:
        return _HASHES // self.rows

    @cached_property
    def _factors(self) -> Ints:
        """Multiplying by an odd number permutes the shingles' hashes."""
        return np.asarray(generator(0, "minhash").integers(0, 2**64, (self.bands, self.rows, 2), np.uint64) | 1)

    def __call__(self, batch: Batch) -> Ints:
        shingles, counts = self.shingler.telling(batch)
        keys, filled = np.full((len(counts), self.bands), _NO_KEY, np.uint64), counts > 0
        if len(shingles):
            starts = starts_of(counts)[filled]
            for band, factors in enumerate(self._factors):
                least = np.minimum.reduceat(factors[:, :1].astype(np.uint32) * shingles, starts, axis=1)
                keys[filled, band] = (least * factors[:, 1:]).sum(axis=0) | np.uint64(1)
        return keys


def near_copies(
    examples: Examples, exact: Pairs, threshold: float, spelling: Spelling, scanner: Scanner
) -> tuple[Pairs, int]:
    """The near copies among the examples that aren't `exact` ones, and how many shingles were boilerplate."""
    chosen, repeats, firsts = _without_blend_copies(examples, exact.later)
    boilerplate = find_boilerplate(examples, chosen, spelling, scanner)
    found = _near_copies(examples, chosen, threshold, Shingler(spelling, boilerplate), scanner)
    # A blend's repeats of an example go where it goes.
    found, follows = found.take(np.argsort(found.later)), np.isin(firsts, found.later)
    followed = found.take(np.searchsorted(found.later, firsts[follows]))
    return Pairs.join([found, Pairs(repeats[follows], followed.earlier, followed.similarity)]), len(boilerplate)


def _without_blend_copies(examples: Examples, gone: Ints) -> tuple[Ints, Ints, Ints]:
    """The examples that aren't `gone`, each record once. Then a blend's other copies, and the first copy of each."""
    is_left = np.ones(len(examples), bool)
    is_left[gone] = False
    left = np.flatnonzero(is_left)
    if not examples.firsts.copy.any():
        return left, left[:0], left[:0]
    _, places, records = np.unique(identities(examples.firsts)[left], return_index=True, return_inverse=True)
    firsts = left[places][records]
    return left[firsts == left], left[firsts != left], firsts[firsts != left]


def _near_copies(examples: Examples, chosen: Ints, threshold: float, shingler: Shingler, scanner: Scanner) -> Pairs:
    """Those of the `chosen` examples that are similar to an earlier one that stays, each with that one.

    So a chain of small changes never links two examples that have little in common.
    """
    signer = _Signer(shingler, threshold)
    signed = list(scanner.scan("signing", signer, examples, chosen))
    tried, is_dropped = np.zeros(0, np.int64), np.zeros(len(chosen), bool)
    similar = dropped = Pairs(tried, tried, np.zeros(0, np.float32))
    # An example is compared with the first of each of its buckets. If that one goes, another round finds the next.
    for _ in range(_ROUNDS):
        proposed = np.setdiff1d(_proposals(signed, signer.bands, is_dropped), tried, assume_unique=True)
        tried = np.append(tried, proposed)
        later, earlier = np.divmod(proposed, len(chosen))
        # With `--train-on each`, a chat's examples begin alike, and each trains another answer.
        apart = _records(examples, chosen[later]) != _records(examples, chosen[earlier])
        later, earlier = later[apart], earlier[apart]
        measured = scanner.each("measuring", shingler.similarity, np.float64, examples, chosen[later], chosen[earlier])
        if not (wanted := measured >= threshold).any():
            break
        similar = Pairs.join([similar, Pairs(later, earlier, measured.astype(np.float32)).take(wanted)])
        dropped = _keep_firsts(similar, len(chosen))
        is_dropped[:] = False
        is_dropped[dropped.later] = True
        if not is_dropped[tried % len(chosen)].any():
            break
    return Pairs(chosen[dropped.later], chosen[dropped.earlier], dropped.similarity)


def _records(examples: Examples, chosen: Ints) -> Ints:
    firsts = examples.firsts.take(chosen)
    return np.asarray(identities(firsts) - firsts.sibling)


def _proposals(signed: list[Scanned], bands: int, left_out: Bools) -> Ints:
    """Each example with the first that shares a key with it, as `later * count + earlier`. One band is held."""
    count, sizes = len(left_out), [files.size(part.path) or 0 for part in signed]
    place_mask = np.uint64((1 << count.bit_length()) - 1)
    pairs, keys = np.zeros(0, np.int64), np.empty(count, np.uint64)
    for band in range(bands):
        used = 0
        for part, size in zip(signed, sizes, strict=True):
            column = read_column(part.path, len(part.chosen), bands, band, size)
            some = (column & ~place_mask | part.chosen.astype(np.uint64))[(column != _NO_KEY) & ~left_out[part.chosen]]
            keys[used : used + len(some)] = some
            used += len(some)
        keys[:used].sort()
        shared = keys[:used][in_shared_bucket(keys[:used], place_mask)]
        places, new = (shared & place_mask).astype(np.int64), is_new(shared & ~place_mask)
        pairs = sorted_unique(np.append(pairs, (places * count + first_of_run(places, new))[~new]))
    return pairs


def _keep_firsts(similar: Pairs, count: int) -> Pairs:
    """What going through the examples in order would drop: each one that is similar to an earlier one that was kept."""
    waiting, dropped = similar.take(np.lexsort((similar.earlier, similar.later))), []
    is_dropped, is_open = np.zeros(count, bool), np.zeros(count, bool)
    while len(waiting.later):
        is_open[waiting.later] = True
        decided = waiting.take(~is_open[waiting.earlier])
        is_open[waiting.later] = False
        dropped.append(decided.take(is_new(decided.later)))
        is_dropped[decided.later] = True
        waiting = waiting.take(~is_dropped[waiting.later] & ~is_dropped[waiting.earlier])
    return Pairs.join(dropped)
