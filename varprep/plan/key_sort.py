"""Orders of whole numbers, several times faster than `argsort` and the same on every processor."""

import numpy as np

from varprep.base.arrays import Ints


def stable_order(keys: Ints) -> Ints:
    """The order that sorts keys from 0 up, of up to 64 bits, and keeps equal ones as they stand.

    Sorting numbers is many times faster than `argsort`, so each key's leading bits are sorted with its index attached.
    What the other bits leave out of order is nearly sorted, which a merge sort finishes in one pass.
    """
    index_bits = len(keys).bit_length()
    dropped = max(int(keys.max(initial=0)).bit_length() + index_bits - 63, 0)
    order: Ints = (keys >> keys.dtype.type(dropped) if dropped else keys).astype(np.int64)
    order <<= index_bits
    order |= np.arange(len(keys))
    order.sort()
    order &= (1 << index_bits) - 1
    if dropped and ((nearly := keys[order])[1:] < nearly[:-1]).any():
        return order[np.argsort(nearly, kind="stable")]
    return order


def random_order(keys: Ints, rng: np.random.Generator) -> Ints:
    """An order that sorts `keys`, with equal ones shuffled well enough for runs of some thousands."""
    return stable_order(keys.astype(np.int64) << 16 | rng.integers(0, 1 << 16, len(keys), dtype=np.uint16))
