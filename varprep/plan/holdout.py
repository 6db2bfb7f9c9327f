"""Choosing a validation set that shares nothing with what is left for training."""

import functools
from typing import NamedTuple

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, starts_of, total
from varprep.base.large_array import as_large_array
from varprep.base.seeds import generator
from varprep.errors import VarprepError


class Unsplittable(VarprepError):
    """All the examples are one group. The caller knows what joined them, and so the remedy."""


def connected_groups(hashes: Ints, *keys: Ints) -> Ints:
    """One number for all pieces that share their hash or any key, directly or through others: their lowest hash."""
    if not keys:
        return hashes
    hash_of, distinct = large.number_keys(hashes)[0], large.unique(hashes)
    links, lowest = [large.number_keys(key) for key in keys], large.arange(len(distinct))
    while True:
        lower = lowest
        for key_of, counts in links:
            of_key = large.least(large.take(lower, hash_of), key_of, len(counts))
            lower = large.least(large.take(of_key, key_of), hash_of, len(distinct))
        for some, part in large.each(lowest, large.copy(lower)):  # so that a long chain needs few rounds
            np.minimum.at(lower, some, part)
        lower = large.take(lower, lower)
        if not large.total(np.not_equal, lower, lowest):
            return as_large_array(large.take(distinct, large.take(lowest, hash_of)))
        lowest = lower


def largest_group(groups: Ints) -> tuple[int, int]:
    """The number of the group that has the most pieces, and how many those are."""
    sizes = large.number_keys(groups)[1]
    place = int(sizes.argmax())
    return int(large.unique(groups)[place]), int(sizes[place])


def wanted_count(amount: float, count: int) -> int:
    return round(amount * count) if amount < 1 else int(amount)


def hold_out(
    groups: Ints, examples: Ints, sources: Ints, amount: float, seed: int, before: tuple[Bools, Bools] | None = None
) -> Bools:
    """Which pieces are held out: `amount` examples, or that fraction of them if it is below 1.

    Each piece comes with the hash of its group, a number for its uncut example, and its source. A group falls on one
    side, and each source gives the count nearest to its share that whole groups can make. The choice follows the
    hashes, so it doesn't depend on the order of the data.

    `before` says which pieces an earlier run held out, and which it trained. The first stay out, even beyond `amount`.
    The second stay in with their groups, even if too few others are left.
    """
    group_of, pieces = large.number_keys(large.compute(lambda some: _scramble(some, seed), groups))
    firsts = large.first_of_each(examples)
    sizes = large.bincount(large.take(group_of, firsts), len(pieces))
    count = total(sizes)
    wanted = wanted_count(amount, count)
    if wanted < 1:
        raise VarprepError(f"--validation {amount} of {count:,} examples holds out none. Raise it, or give a count.")
    if wanted >= count:
        raise VarprepError(f"--validation {amount:,} of {count:,} examples leaves none to train on. Lower it.")
    if len(sizes) == 1:
        raise Unsplittable(f"all {count:,} examples")
    strata = _strata(group_of, len(sizes), sources, firsts)
    if before is None:
        none = np.broadcast_to(False, len(sizes))
        return as_large_array(large.take(_choose_in_strata(sizes, strata, wanted, none, none), group_of))

    stays_out = large.compute(lambda held, trained: held & ~trained, *before)
    has_held, has_trained = (large.copy(large.bincount(group_of, len(sizes), marks), bool) for marks in before)
    # An earlier split by another rule may have parted a group.
    parted = large.total(lambda first: stays_out[first] & has_trained[group_of[first]], firsts)
    is_held = large.compute(lambda held, trained: held & ~trained, has_held, has_trained)
    chosen = _choose_in_strata(sizes, strata, wanted - parted, is_held, has_trained)
    return as_large_array(large.compute(lambda group, out: chosen[group] | out, group_of, stays_out))


def _strata(group_of: Ints, count: int, sources: Ints, firsts: Ints) -> list[Ints]:
    """The groups of each source. One that several sources have counts for the smallest of them."""
    if not large.is_uniform(sources):
        examples = large.bincount(large.take(sources, firsts), int(sources.max()) + 1)
        ranks = np.argsort(np.argsort(examples, kind="stable"))
        homes = large.least(large.take(ranks, sources), group_of, count)
        order = large.argsort(homes)
        ends = large.run_ends(large.take(homes, order))
        if len(ends) < count:  # or else no source could give a group and keep one
            return np.split(order, ends[:-1])
    return [large.arange(count)]


class _Stratum(NamedTuple):
    free: Ints
    """Its groups that are neither held out nor trained."""
    sizes: Ints
    """Of those."""
    lacking: float
    """The examples that it still has to give for its share."""
    has_held: bool
    has_trained: bool


def _choose_in_strata(sizes: Ints, strata: list[Ints], wanted: int, is_held: Bools, is_trained: Bools) -> Bools:
    """The groups that are held out already, and as many more as make `wanted` examples.

    Every stratum gives at least one group if the count allows, and keeps at least one for training.
    """
    chosen, rate, giving = large.copy(is_held), wanted / total(sizes), []
    for groups in strata:
        free = large.compute(lambda some: some[~is_held[some] & ~is_trained[some]], groups)
        held = large.total(lambda some: sizes[some] * is_held[some], groups)
        lacking = rate * large.total(sizes.__getitem__, groups) - held
        has_trained = large.total(is_trained.__getitem__, groups) > 0
        if len(free) > 1 or (len(free) and has_trained):
            giving.append(_Stratum(free, large.take(sizes, free), max(lacking, 1e-9), held > 0, has_trained))
    missing = wanted - large.total(np.extract, is_held, sizes)
    # The smallest go first, so that the largest can make up for what those lack and for their rounding.
    giving.sort(key=lambda stratum: total(stratum.sizes))
    bare = [place for place, stratum in enumerate(giving) if not stratum.has_held]
    sure = set(bare[-missing:] if missing > 0 else ())
    still_lacking = np.cumsum([stratum.lacking for stratum in giving][::-1])[::-1].tolist()
    for place, stratum in enumerate(giving):
        least = int(place in sure)
        sure.discard(place)
        share = max(min(round(missing * stratum.lacking / still_lacking[place]), missing - len(sure)), least)
        if not share:
            continue
        if stratum.has_trained and (share >= total(stratum.sizes) or len(stratum.free) == 1):
            taken = large.compute(functools.partial(np.greater_equal, share), stratum.sizes)
        else:
            taken = _choose(stratum.sizes, min(share, total(stratum.sizes) - 1))
        large.put(chosen, stratum.free, taken)
        missing -= large.total(np.extract, taken, stratum.sizes)
    return chosen


def earliest_copies(examples: Ints, copies: Ints) -> Bools:
    """Which pieces belong to the lowest copy that there is of their example."""
    example_of, counts = large.number_keys(examples)
    lowest = large.take(large.least(copies, example_of, len(counts)), example_of)
    return as_large_array(large.compute(np.equal, copies, lowest))


def _scramble(hashes: Ints, seed: int) -> Ints:
    """A random key for each hash. Every operation can be undone, so different hashes keep different keys."""
    salt, *factors = generator(seed, "holdout").integers(0, 2**64, 3, dtype=np.uint64)
    keys: Ints = hashes.astype(np.uint64) ^ salt
    for factor in factors:
        keys *= factor | np.uint64(1)
        keys ^= keys >> np.uint64(32)
    return keys


def _choose(sizes: Ints, wanted: int) -> Bools:
    """The first groups, with as little change as brings their sizes' sum to `wanted` or nearest to it."""
    chosen = large.compute(lambda ends: ends <= wanted, large.cumsum(sizes))
    missing = wanted - large.total(np.extract, chosen, sizes)
    spare = large.where(lambda taken, size: ~taken & (size == 1), chosen, sizes)
    if len(spare) >= missing:
        large.put(chosen, spare[:missing], True)
        return chosen
    kind_of, stock = large.number_keys(sizes)
    kinds, liked = large.unique(sizes), large.bincount(kind_of, len(stock), chosen)
    taken = _subset_sum(kinds.tolist(), stock.tolist(), liked.tolist(), wanted)
    by_size = large.argsort(kind_of)
    chosen[:] = False
    for size, first in zip(kinds.tolist(), starts_of(stock).tolist(), strict=True):
        large.put(chosen, by_size[first : first + taken[size]], True)
    return chosen


def _subset_sum(sizes: list[int], stock: list[int], liked: list[int], wanted: int) -> dict[int, int]:
    """How many groups to take of each of the rising sizes: some but not all, and near the `liked` numbers."""
    everything = sum(size * count for size, count in zip(sizes, stock, strict=True))
    limit = min(wanted + sizes[-1], everything - 1)
    # Bit n of reachable[i] says that the groups of the first i sizes can make n.
    reachable = [1]
    for size, count in zip(sizes, stock, strict=True):
        sums, bundle = reachable[-1], 1
        while count:
            sums |= sums << min(bundle, count) * size
            count, bundle = count - min(bundle, count), 2 * bundle
        reachable.append(sums & (2 << limit) - 1)
    goal = _nearest(_bits(reachable.pop() >> 1, limit), wanted - 1) + 1
    taken = {}
    for size, count, like in zip(sizes[::-1], stock[::-1], liked[::-1], strict=True):
        taken[size] = _nearest(_bits(reachable.pop(), limit + 1)[goal::-size][: count + 1], like)
        goal -= taken[size] * size
    return taken


def _bits(number: int, count: int) -> Ints:
    return np.unpackbits(np.frombuffer(number.to_bytes(count // 8 + 1, "little"), np.uint8), bitorder="little")


def _nearest(allowed: Ints, place: int) -> int:
    places = np.flatnonzero(allowed)
    return int(places[np.abs(places - place).argmin()])
