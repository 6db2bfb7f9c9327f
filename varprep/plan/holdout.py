"""Choosing a validation set that shares no text with what is left for training."""

import numpy as np

from varprep.base.arrays import Bools, Ints, ends_of, total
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
    keys, group_of = np.unique(_scramble(hashes, seed), return_inverse=True)
    sizes = np.bincount(group_of[np.unique(examples, return_index=True)[1]], minlength=len(keys))
    count = total(sizes)
    wanted = round(amount * count) if amount < 1 else int(amount)
    if wanted < 1:
        raise VarprepError(f"--validation {amount} of {count:,} examples holds out none. Raise it, or give a count.")
    if wanted >= count:
        raise VarprepError(f"--validation {amount:,} of {count:,} examples leaves none to train on. Lower it.")
    if len(keys) == 1:
        raise VarprepError(f"all {count:,} examples are the same, so none can be held out from training. Add data.")
    if before is None:
        chosen = _choose(sizes, wanted)
    else:
        chosen, is_free = np.zeros(len(keys), bool), np.ones(len(keys), bool)
        chosen[group_of[before[0]]] = True
        chosen[group_of[before[1]]] = False
        is_free[group_of[before[0] | before[1]]] = False
        missing, free = wanted - total(sizes[chosen]), sizes[is_free]
        if missing > 0:
            chosen[is_free] = _choose(free, missing) if total(free) > missing and len(free) > 1 else free <= missing
    held: Bools = chosen[group_of]
    return held


def earliest_copies(examples: Ints, copies: Ints) -> Bools:
    """Which pieces belong to the lowest copy that there is of their example."""
    distinct, example_of = np.unique(examples, return_inverse=True)
    lowest = np.full(len(distinct), copies.max(), copies.dtype)
    np.minimum.at(lowest, example_of, copies)
    chosen: Bools = copies == lowest[example_of]
    return chosen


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
    chosen: Bools = ends_of(sizes) <= wanted
    missing = wanted - total(sizes[chosen])
    spare = np.flatnonzero(~chosen & (sizes == 1))
    if len(spare) >= missing:
        chosen[spare[:missing]] = True
        return chosen
    kinds, stock = np.unique(sizes, return_counts=True)
    liked = np.bincount(np.searchsorted(kinds, sizes[chosen]), minlength=len(kinds))
    chosen[:] = False
    for size, taken in _subset_sum(kinds.tolist(), stock.tolist(), liked.tolist(), wanted).items():
        chosen[np.flatnonzero(sizes == size)[:taken]] = True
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
