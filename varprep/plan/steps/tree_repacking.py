"""Fresh companions for pieces whose rows share prefixes.

A row's pieces all lie in some subtree. Rows of the same subtree trade whole branches of it, so no prefix is lost.
"""

from collections.abc import Generator, Iterator

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, ends_of, run_lengths, run_sums, span_indexes, starts_of
from varprep.base.seeds import generator
from varprep.plan.key_sort import stable_order
from varprep.plan.packing.prefix_tree import PrefixTree, SortedPieces
from varprep.plan.packing.trees import pack_trees
from varprep.plan.rows import Rows
from varprep.plan.steps.repacking import Repacker
from varprep.plan.steps.request import RunRequest
from varprep.plan.steps.row_pools import RowPool, pools_of


def repack_trees(tree: PrefixTree, pools: Iterator[RowPool]) -> Generator[Rows, None, None]:
    """A `Repack` for rows of this tree's pieces."""
    return (_repack_pool(tree, pool) for pool in pools)


class TreeFit:
    """What `BestFit` is for rows that share no prefix: the number of rows first, and then the rows."""

    def __init__(self, tree: PrefixTree, of_tokens: int) -> None:
        self._tree, self._rows = tree, pack_trees(tree, of_tokens)
        self.rows = len(self._rows)

    def dealt(self, seed: int) -> Rows:
        """Shuffled and repacked once, so that pieces are near alike ones only where that saves tokens."""
        tree, request = self._tree, RunRequest(seed=int(generator(seed, "trees").integers(2**62)))
        parts = repack_trees(tree, pools_of(self._rows, tree.widths, tree.width, request, self.rows))
        order, counts = large.concatenate_all((part.order, part.counts) for part in parts)
        return Rows(order, large.cumsum(counts))


def _repack_pool(tree: PrefixTree, pool: RowPool) -> Rows:
    given, counts = pool.rows.order, pool.rows.counts
    homes = np.repeat(np.arange(len(counts)), counts)
    epochs = homes // (len(counts) // pool.epochs)
    by_rank = stable_order(epochs * len(tree.whole) + tree.ranks[given])
    pieces = tree.subset(given[by_rank])

    # From here on a piece is its place in `pieces`. `places` lists those row by row.
    places, firsts = stable_order(homes[by_rank]), starts_of(counts)
    subtrees, depths = _subtrees(pieces, tree.width, run_lengths(epochs), places[firsts], places[firsts + counts - 1])
    shared = pieces.shared_between(np.roll(places, 1), places)
    shared[firsts] = 0
    depth = np.repeat(depths, counts)
    branch_starts = np.flatnonzero(shared <= depth)
    branch_counts = np.diff(branch_starts, append=len(places))
    sizes = run_sums(pieces.widths[places] - np.maximum(shared, depth), branch_counts)
    branches = Rows(np.arange(len(sizes)), ends_of(run_sums(shared <= depth, counts)))

    # After `filter`, a row may fit only by sharing that the tree doesn't count. It stays as it is.
    free = np.flatnonzero(branches.sums(sizes) + depths <= tree.width)
    free = free[stable_order(subtrees[free])]
    if len(free) > 1:
        repacker = Repacker(sizes, tree.width, None, max(len(sizes) // pool.epochs, 1))
        groups, rng = np.unique(subtrees[free], return_inverse=True)[1], generator(pool.seed, "repack", pool.number)
        moved = repacker.repack_within(branches.take(free), groups, depths[free], rng)
        moving = span_indexes(branch_starts[moved.order], branch_counts[moved.order])
        homes[moving] = np.repeat(np.repeat(free, moved.counts), branch_counts[moved.order])
    order = places[stable_order(homes * len(places) + places)]
    return Rows(given[by_rank[order]], ends_of(np.bincount(homes, minlength=len(counts))))


def _subtrees(pieces: SortedPieces, width: int, epoch_sizes: Ints, firsts: Ints, lasts: Ints) -> tuple[Ints, Ints]:
    """For rows with these first and last pieces: a number for the smallest subtree of several rows, and its depth."""
    numbers, depths, before = np.zeros(len(firsts), np.int64), np.zeros(len(firsts), np.int64), 0
    for forks in pieces.levels(width, ends_of(epoch_sizes)):
        owners = np.searchsorted(forks.starts, firsts, "right") - 1
        is_inside = (owners >= 0) & (lasts < forks.stops[owners])
        numbers[is_inside], depths[is_inside] = before + owners[is_inside], forks.depths[owners[is_inside]]
        before += len(forks.starts)
    return numbers, depths
