"""Random streams that depend on the seed and their purpose, and on nothing else."""

import hashlib

import numpy as np


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """The stream for one use of `seed`. It is hashed: with `seed + epoch`, seed 1 would replay seed 0's epochs."""
    key = ":".join([str(seed), purpose, *map(str, counters)]).encode()
    return np.random.Generator(np.random.PCG64(int.from_bytes(hashlib.sha256(key).digest()[:16], "little")))
