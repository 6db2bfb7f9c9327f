"""Orders of small whole numbers, several times faster than `argsort` and the same on every processor."""

import numpy as np

from varprep.base.arrays import Ints


def stable_order(keys: Ints) -> Ints:
    """The order that sorts `keys`, none of which is negative, and keeps equal ones as they stand."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    tagged = keys.astype(np.int64) << bits
    tagged |= np.arange(len(keys))
    tagged.sort()
    tagged &= (1 << bits) - 1
    return tagged


def random_order(keys: Ints, rng: np.random.Generator) -> Ints:
    """An order that sorts `keys`, with equal ones shuffled well enough for runs of some thousands."""
    return stable_order(keys.astype(np.int64) << 16 | rng.integers(0, 1 << 16, len(keys), dtype=np.uint16))
