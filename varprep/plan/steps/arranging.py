"""Which rows share a step and which rank gets each: rows move a little, and none is added or lost."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, run_sums, starts_of
from varprep.base.seeds import generator
from varprep.plan.key_sort import stable_order
from varprep.plan.rows import Rows
from varprep.plan.steps.balance import deal_to_ranks
from varprep.plan.steps.request import RunRequest

_BLOCK_PIECES = 1 << 17
_BUCKET_STEPS = 4096
"""Steps whose rows are sorted into buckets together. It bounds memory, and one step a bucket at most has leftovers."""


AttentionCosts = Callable[[Rows], Ints]
"""The cost of each of a few rows."""


def arrange(
    rows: Rows, epochs: Ints, lengths: Ints, request: RunRequest, attention: AttentionCosts | None = None
) -> None:
    """Bucket and balance a shuffled run, changing `rows` and `epochs` in place.

    By default a row costs the sum of its squared lengths.
    """
    size = request.step_rows
    regroups = size > 1 and (len(request.buckets) > 1 or request.balance_steps > 1)
    deals = request.balance_steps > 0 and 1 < request.world_size < size
    if not regroups and not deals:
        return
    seams = _seams(epochs[::size], request)
    span = max(request.balance_steps, 1)
    windows = _windows(seams, span)
    groups = _windows(seams, span * -(-_BUCKET_STEPS // span)) if len(request.buckets) > 1 else windows
    sharing, dealing = generator(request.seed, "steps"), generator(request.seed, "ranks")
    for first, last in _blocks(groups, large.copy(rows.ends[size - 1 :: size])):
        start, stop = first * size, last * size
        block = rows.slice(start, stop)
        costs = attention(block) if attention else run_sums(lengths[block.order].astype(np.int64) ** 2, block.counts)
        moves = np.arange(len(block))
        if regroups:
            used = run_sums(lengths[block.order], block.counts)
            moves = _regroup(costs, used, epochs[start:stop], groups[first:last], windows[first:last], request, sharing)
        if deals:
            moves = moves[deal_to_ranks(costs[moves], request, dealing)]
        moved = block.take(moves)
        rows.ends[start:stop] += moved.ends - block.ends
        block.order[:] = moved.order
        epochs[start:stop] = epochs[start:stop][moves]


def step_widths(rows: Rows, lengths: Ints, request: RunRequest) -> Ints:
    """Each row's width: the narrowest bucket that holds every row of its step. There is one piece a row."""
    buckets = np.array(request.buckets, np.int32)
    steps = large.take(lengths, rows.order).reshape(-1, request.step_rows)
    widths = large.compute(lambda some: buckets[np.searchsorted(buckets, some.max(axis=1))], steps)
    return large.repeat(widths, np.broadcast_to(request.step_rows, len(widths)))


def _seams(step_epochs: Ints, request: RunRequest) -> Ints:
    """A rising number for each step. Rows never move between steps whose numbers differ."""
    seams = large.copy(step_epochs, np.int64)
    # The last step stays as it is, so that the run would still fall short of the tokens without it.
    seams[-1] += request.tokens is not None
    return seams


def _windows(seams: Ints, steps: int) -> Ints:
    """A rising number for each step, shared by up to `steps` of them between two seams."""
    firsts = starts_of(large.bincount(seams, int(seams[-1]) + 1))
    return large.cumsum(large.compute(lambda n, seam: (n - firsts[seam]) % steps == 0, large.arange(len(seams)), seams))


def _blocks(groups: Ints, step_ends: Ints) -> Iterator[tuple[int, int]]:
    """Stretches of steps, each of whole groups and not much over `_BLOCK_PIECES` unless a group is."""
    marks = np.searchsorted(step_ends, np.arange(0, step_ends[-1], _BLOCK_PIECES))
    return pairwise([*sorted(set(np.searchsorted(groups, groups[marks]).tolist())), len(groups)])


def _regroup(
    costs: Ints, used: Ints, epochs: Ints, groups: Ints, windows: Ints, request: RunRequest, rng: np.random.Generator
) -> Ints:
    """An order of the rows in which those of one bucket, and of like cost within a window, share a step."""
    size = request.step_rows
    moves = np.arange(len(costs))
    if len(request.buckets) > 1:
        # A bucket's leftovers fall into the next one's first step.
        buckets = np.searchsorted(request.buckets, used)
        moves = stable_order(np.repeat(groups, size) * len(request.buckets) + buckets)
    if request.balance_steps > 1:
        moves = moves[np.lexsort((costs[moves], np.repeat(windows, size)))]
    steps = moves.reshape(-1, size)
    # Training in length order causes loss spikes, so the steps are shuffled. Those that begin a new epoch stay last.
    reaches_on = epochs[steps].max(axis=1) > epochs[::size]
    return steps[np.lexsort((rng.random(len(steps)), reaches_on, groups))].ravel()
