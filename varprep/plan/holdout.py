"""Choosing a validation set that shares no text with what is left for training."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, starts_of, total
from varprep.base.seeds import generator
from varprep.errors import VarprepError


def hold_out(
    hashes: Ints, examples: Ints, amount: float, seed: int, before: tuple[Bools, Bools] | None = None
) -> Bools:
    """Which pieces are held out: `amount` examples, or that fraction of them if it is below 1.

    Each piece comes with the hash of its uncut example and a number for that example. All pieces with one hash, a
    group, fall on one side, and the count is the nearest that whole groups can make. The choice follows the hashes, so
    it doesn't depend on the order of the data.

    `before` says which pieces an earlier run held out, and which it trained. The first stay out, even beyond `amount`.
    The second stay in, even if too few others are left.
    """
    group_of, groups = large.numbered(large.compute(lambda some: _scramble(some, seed), hashes))
    sizes = large.bincount(large.take(group_of, large.first_of_each(examples)), len(groups))
    count = total(sizes)
    wanted = round(amount * count) if amount < 1 else int(amount)
    if wanted < 1:
        raise VarprepError(f"--validation {amount} of {count:,} examples holds out none. Raise it, or give a count.")
    if wanted >= count:
        raise VarprepError(f"--validation {amount:,} of {count:,} examples leaves none to train on. Lower it.")
    if len(groups) == 1:
        raise VarprepError(f"all {count:,} examples are the same, so none can be held out from training. Add data.")
    if before is None:
        chosen = _choose(sizes, wanted)
    else:
        was_held, was_trained = (large.bincount(group_of, len(groups), marks) for marks in before)
        chosen = large.compute(lambda held, trained: (held > 0) & (trained == 0), was_held, was_trained)
        is_free = large.where(lambda held, trained: held + trained == 0, was_held, was_trained)
        missing, free = wanted - large.total(np.extract, chosen, sizes), large.take(sizes, is_free)
        if missing > 0:
            has_choice = total(free) > missing and len(free) > 1
            large.put(
                chosen, is_free, _choose(free, missing) if has_choice else large.compute(lambda n: n <= missing, free)
            )
    return large.take(chosen, group_of)


def earliest_copies(examples: Ints, copies: Ints) -> Bools:
    """Which pieces belong to the lowest copy that there is of their example."""
    example_of, counts = large.numbered(examples)
    return large.compute(np.equal, copies, large.take(large.least(copies, example_of, len(counts)), example_of))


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
    kind_of, stock = large.numbered(sizes)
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
