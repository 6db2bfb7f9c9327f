"""Exact copies. A hash finds the candidates, and their tokens decide."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from varprep.base.arrays import Bools, Ints, ends_of, run_sums, starts_of
from varprep.curate.examples import Examples, Pairs, first_of_run, identities, is_new
from varprep.curate.scan import Batch, Scanner

_DIFFERENT, _SAME_IDS, _SAME = range(3)


def _content_hashes(examples: Examples, scanner: Scanner) -> Ints:
    """The hash of each example's ids. Only those that were cut are read."""
    firsts = examples.firsts
    cut = np.flatnonzero(examples.lengths != firsts.full_length)
    if not len(cut):
        return firsts.hash
    hashes = firsts.hash.copy()
    hashes[cut] = scanner.each("hashing", _hash_ids, np.uint64, examples, cut)
    return hashes


def exact_copies(examples: Examples, held_out: int, scanner: Scanner, *, ids_only: bool) -> Pairs:
    """The examples that repeat an earlier one, each with the first of its kind.

    The first `held_out` examples are validation. A later one repeats them if it has their ids, whatever it trains.
    """
    hashes = _content_hashes(examples, scanner)
    pending = _sharing_a_hash(hashes)
    copies, originals = [pending[:0]], [pending[:0]]
    # Each round compares the examples that share a hash with the first of them. Those that differ go on to the next.
    while len(pending):
        new = is_new(hashes[pending])
        later, first = pending[~new], first_of_run(pending, new)[~new]
        verdicts = np.full(len(later), _DIFFERENT, np.int8)
        alike = np.flatnonzero(examples.lengths[later] == examples.lengths[first])
        verdicts[alike] = scanner.each("comparing", _compare, np.int8, examples, later[alike], first[alike])
        same = (verdicts == _SAME) & _same_answers(examples, later, first)
        same |= (verdicts != _DIFFERENT) & (ids_only | ((first < held_out) & (later >= held_out)))
        unwanted = same & ~_is_blend_copy(examples, later, first)
        copies.append(later[unwanted])
        originals.append(first[unwanted])
        pending = later[~same]
    later = np.concatenate(copies)
    return Pairs(later, np.concatenate(originals), np.ones(len(later), np.float32))


def _is_blend_copy(examples: Examples, later: Ints, earlier: Ints) -> Bools:
    """Whether two examples are one record that `mix` repeated on purpose."""
    return np.asarray(identities(examples.firsts.take(later)) == identities(examples.firsts.take(earlier)))


def _sharing_a_hash(hashes: Ints) -> Ints:
    """The examples whose hash another may have too, ordered by hash and then by place."""
    place_mask = np.uint64((1 << len(hashes).bit_length()) - 1)
    # With the place in the hash's low bits, one plain sort does, in eight bytes an example.
    keys = hashes & ~place_mask
    keys |= np.arange(len(hashes), dtype=np.min_scalar_type(len(hashes)))
    keys.sort()
    shared = in_shared_bucket(keys, place_mask)
    places = (keys[shared] & place_mask).astype(np.int64)
    return np.asarray(places[np.argsort(hashes[places], kind="stable")])


def in_shared_bucket(keys: Ints, place_mask: np.uint64) -> Bools:
    """Whether each of these sorted keys equals a neighbour above the bits of `place_mask`."""
    shared = np.zeros(len(keys), bool)
    for start in range(0, len(keys), 2**20):
        some = keys[start : start + 2**20 + 1]
        equal = np.flatnonzero((some[1:] ^ some[:-1]) <= place_mask) + start
        shared[equal] = shared[equal + 1] = True
    return shared


def hash_spans(values: Ints, lengths: Ints) -> Ints:
    """The XXH3 of each run of `values`."""
    data, ends = np.ascontiguousarray(values).data, ends_of(lengths).tolist()
    spans: Iterator[Any] = map(data.__getitem__, map(slice, [0, *ends], ends))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, spans), np.uint64, len(lengths))


def _hash_ids(batch: Batch) -> Ints:
    return hash_spans(batch.tokens.ids.astype("<i4"), batch.lengths)


def _compare(one: Batch, other: Batch) -> Ints:
    verdicts = np.full(len(one.lengths), _SAME, np.int8)
    if one.tokens.mask is not None:
        differs = one.tokens.mask != other.tokens.mask
        differs[starts_of(one.lengths)] = False  # a first token is never trained
        verdicts[run_sums(differs, one.lengths) > 0] = _SAME_IDS
    verdicts[run_sums(one.tokens.ids != other.tokens.ids, one.lengths) > 0] = _DIFFERENT
    return verdicts


def _same_answers(examples: Examples, later: Ints, first: Ints) -> Bools:
    """Preference data has no mask: its pieces say where the answers lie, and which is good."""
    pieces = examples.firsts
    columns = (pieces.trained, pieces.tail, pieces.label) if examples.groups is None else ()
    return np.asarray(np.all([column[later] == column[first] for column in columns], axis=0))
