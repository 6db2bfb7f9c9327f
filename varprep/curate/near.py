"""Near copies. MinHash proposes pairs, and each pair's exact similarity decides."""

from functools import cached_property, partial

import numpy as np

from varprep.base import files, large
from varprep.base.arrays import Bools, Ints, starts_of
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.curate.example_text import TextReader
from varprep.curate.identity import record_numbers
from varprep.curate.scan import ScannedTokens, Scanner, ScanResult, read_column
from varprep.curate.shingles import Shingler
from varprep.curate.sorted_arrays import followers, hashes_with_places, is_among, is_new, sorted_unique
from varprep.curate.whole_examples import CopyPairs, WholeExamples, identities

_HASHES = 128
_RECALL = 0.93
"""The chance that a pair right at the threshold is proposed. It rises steeply above."""
_ROUNDS = 4
_NO_KEY = 0


@frozen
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

    def __call__(self, batch: ScannedTokens) -> Ints:
        least = np.full((self.bands, self.rows, len(batch.lengths)), 2**32 - 1, np.uint32)
        has_words = np.zeros(len(batch.lengths), bool)
        for shingles, places, counts in self.shingler.of_messages(batch):
            if len(shingles):
                starts, factors = starts_of(counts), self._factors[:, :, :1].astype(np.uint32)
                found = [np.minimum.reduceat(band * shingles, starts, axis=1) for band in factors]
                least[:, :, places] = np.minimum(least[:, :, places], found)
                has_words[places] = True
        keys = ((least * self._factors[:, :, 1:]).sum(axis=1) + batch.images) | np.uint64(1)
        return np.where(has_words, keys, np.uint64(_NO_KEY)).T


def near_copies(
    examples: WholeExamples,
    exact: CopyPairs,
    threshold: float,
    reader: TextReader,
    scanner: Scanner,
    *,
    are_prompts: bool,
) -> CopyPairs:
    """The near copies among the examples that aren't `exact` ones."""
    left, repeats = _without_blend_copies(examples, exact.later)
    found = _near_copies(examples, left, _Signer(Shingler(reader), threshold), scanner, are_prompts=are_prompts)
    # A blend's repeats of an example go where it goes.
    found = found.take(large.argsort(found.later))
    repeats = repeats.where(lambda _, first: is_among(first, found.later))
    followed = found.take(large.compute(found.later.searchsorted, repeats.earlier))
    return CopyPairs.join([found, CopyPairs(repeats.later, followed.earlier, followed.similarity)])


def _without_blend_copies(examples: WholeExamples, gone: Ints) -> tuple[Ints, CopyPairs]:
    """The examples that aren't `gone`, each record once. Then a blend's other copies, each with the first."""
    is_gone = large.zeros(len(examples), bool)
    large.put(is_gone, gone, True)
    left = large.where(np.logical_not, is_gone)
    if not examples.firsts.copy.any():
        return left, CopyPairs(left[:0], left[:0], np.zeros(0, np.float32))
    records = large.compute(lambda some: identities(examples.firsts.take(some)), left)
    order = large.argsort(records)
    records, left = large.take(records, order), large.take(left, order)
    firsts = large.compute(lambda some: left[np.searchsorted(records, some)], records)
    repeats = CopyPairs(left, firsts, np.broadcast_to(np.float32(1), len(left))).where(np.not_equal)
    large.put(is_gone, repeats.later, True)
    return large.where(np.logical_not, is_gone), repeats


def _near_copies(
    examples: WholeExamples, chosen: Ints, signer: _Signer, scanner: Scanner, *, are_prompts: bool
) -> CopyPairs:
    """Those of the `chosen` examples that are similar to an earlier one that stays, each with that one.

    So a chain of small changes never links two examples that have little in common.
    """
    count, is_text = len(examples), examples.firsts.plain.all()
    confirm = partial(signer.shingler.ask_the_same, signer.threshold) if are_prompts else signer.shingler.teach_the_same
    signed = list(scanner.scan("signing", signer, examples, chosen))
    tried, is_dropped = np.zeros(0, np.int64), large.zeros(count, bool)
    similar = dropped = CopyPairs(tried, tried, np.zeros(0, np.float32))

    def is_wanted(pairs: Ints) -> Bools:
        """With `--train-on each` a chat's examples share a prefix, and each trains another answer."""
        later, earlier = (examples.firsts.take(some) for some in np.divmod(pairs, count))
        apart: Bools = (record_numbers(later) != record_numbers(earlier)) & (
            (later.label == earlier.label) | are_prompts
        )
        apart &= later.image_hashes() == earlier.image_hashes()
        return apart & ~is_among(pairs, tried)

    # An example is compared with the first of each of its buckets. If that one goes, another round finds the next.
    for _ in range(_ROUNDS):
        proposed = large.compute(
            lambda some: some[is_wanted(some)], _proposals(signed, chosen, signer.bands, is_dropped)
        )
        sides = large.compute(lambda some: some // count, proposed), large.compute(lambda some: some % count, proposed)
        measured = scanner.each("measuring", signer.shingler.similarity, np.float64, examples, *sides)
        places = large.where(lambda some: some >= signer.threshold, measured)
        close = CopyPairs(*sides, large.copy(measured, np.float32)).take(places)
        if not is_text:
            confirmed = scanner.each("confirming", confirm, bool, examples, close.later, close.earlier)
            close = close.take(large.where(np.asarray, confirmed))
        if not len(close):
            break
        similar = CopyPairs.join([similar, close])
        dropped, tried = _keep_firsts(similar, count), sorted_unique(large.concatenate([tried, proposed]))
        is_dropped[:] = False
        large.put(is_dropped, dropped.later, True)
        if not large.total(lambda some: is_dropped[some % count], tried):
            break
    return dropped


def _proposals(signed: list[ScanResult], chosen: Ints, bands: int, left_out: Bools) -> Ints:
    """Each example with the first that shares a key with it, as `later * count + earlier`, a band at a time."""
    count, sizes, pairs = len(left_out), [files.size(part.path) or 0 for part in signed], np.zeros(0, np.int64)

    def keys_of(part: ScanResult, size: int, band: int) -> Ints:
        places = chosen[part.chosen]
        keys = read_column(part.path, len(places), bands, band, size)
        return np.asarray(hashes_with_places(keys, places, count)[(keys != _NO_KEY) & ~left_out[places]])

    for band in range(bands):
        keys = large.concatenate(keys_of(part, size, band) for part, size in zip(signed, sizes, strict=True))
        found = large.compute(lambda later, earlier: later * count + earlier, *followers(keys, count))
        pairs = sorted_unique(large.concatenate([pairs, found]))
    return pairs


def _keep_firsts(similar: CopyPairs, count: int) -> CopyPairs:
    """What going through the examples in order would drop: each one that is similar to an earlier one that was kept."""
    waiting, dropped = similar.take(large.argsort(similar.later, similar.earlier)), []
    is_dropped, is_open = large.zeros(count, bool), large.zeros(count, bool)
    while len(waiting):
        large.put(is_open, waiting.later, True)
        decided = waiting.where(lambda _, earlier: ~is_open[earlier])
        large.put(is_open, waiting.later, False)
        dropped.append(decided.take(large.where(np.asarray, is_new(decided.later))))
        large.put(is_dropped, decided.later, True)
        waiting = waiting.where(lambda later, earlier: ~is_dropped[later] & ~is_dropped[earlier])
    return CopyPairs.join(dropped)
