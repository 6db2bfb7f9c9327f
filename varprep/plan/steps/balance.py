"""Even work for the ranks. A step waits for its slowest rank, and attention costs the sum of squared lengths."""

import numpy as np
from numpy.typing import NDArray

from varprep.base.arrays import Ints
from varprep.plan.steps.request import RunRequest


def step_imbalance(costs: Ints, batch_size: int, world_size: int, grad_accum: int) -> NDArray[np.float64]:
    """For each step, the slowest rank's cost over the mean. `costs` has the rows of whole steps, in training order."""
    loads = costs.reshape(-1, grad_accum, world_size, batch_size).sum(axis=(1, 3), dtype=np.float64)
    mean = loads.mean(axis=1)
    ratios: NDArray[np.float64] = np.divide(loads.max(axis=1), mean, out=np.ones(len(loads)), where=mean > 0)
    return ratios


def deal_to_ranks(costs: Ints, request: RunRequest, rng: np.random.Generator) -> Ints:
    """An order of the rows that leaves each in its step and evens out the ranks.

    Rows are dealt from the dearest down, in rounds of one for each rank, the dearest to the rank that has the least.
    """
    ranks, size = request.world_size, request.step_rows
    falling = np.argsort(-costs.reshape(-1, size), axis=1, kind="stable") + np.arange(0, len(costs), size)[:, None]
    steps = np.arange(len(falling))[:, None]
    hands = np.empty((len(falling), ranks, size // ranks), np.int64)
    loads = np.zeros((len(falling), ranks), np.int64)
    for turn in range(size // ranks):
        dealt = falling[:, turn * ranks : (turn + 1) * ranks]
        takers = np.argsort(loads, axis=1, kind="stable")
        hands[steps, takers, turn] = dealt
        loads[steps, takers] += costs[dealt]
    # Otherwise rank 0 would always hold the dearest row, and hold it first.
    seats = rng.permuted(np.tile(np.arange(ranks), (len(falling), 1)), axis=1)
    hands = rng.permuted(hands[steps, seats], axis=2)
    return hands.reshape(-1, ranks, request.grad_accum, request.batch_size).swapaxes(1, 2).ravel()
