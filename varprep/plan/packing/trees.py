"""Packing for `--share-prefixes`, where what a piece takes of a row depends on its neighbours.

It works from the leaves up. The branches of a subtree that is too large for a row are packed into bundles, each of
which holds the subtree's prefix once. Those are the items of the subtree above, and the root's bundles are the rows.
"""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.base.seeds import generator
from varprep.plan.packing.best import BestFit
from varprep.plan.packing.prefix_tree import PrefixTree, SortedPieces
from varprep.plan.rows import Rows

_POOL_PIECES = 1 << 17
"""Pieces that are packed together. Each such pool may leave one row partly empty."""
_SEARCHED_ROWS = 64
"""A subtree of so many rows is worth the search of `best`. Smaller ones get best-fit-decreasing."""
_FULL_ENOUGH = 0.995
_FAILED_TRIES = 4


@dataclass(slots=True)
class _Bundle:
    """Pieces that will be in one row."""

    size: int
    pieces: list[int]


def pack_trees(tree: PrefixTree, of_tokens: int) -> Rows:
    """Rows of at least one piece. Alike rows still stand together.

    The pieces are a part of so many tokens, and get their share of the search that those would get.
    """
    by_rank = large.argsort(tree.ranks)
    order, counts = large.Growing(), large.Growing()
    for start in range(0, len(by_rank), _POOL_PIECES):
        pool = np.array(by_rank[start : start + _POOL_PIECES])
        bundles = _TreePacker(tree.subset(pool), tree.width, of_tokens, start).rows()
        order.append(pool[np.fromiter(itertools.chain.from_iterable(sorted(b.pieces) for b in bundles), np.int64)])
        counts.append(np.array([len(bundle.pieces) for bundle in bundles], np.int64))
    return Rows(order.finish(), large.cumsum(counts.finish()))


def fill_in_order(widths: Ints, shared: Ints, width: int) -> Rows:
    """One row after another. `shared` is what each piece saves if it follows the one before it in a row."""
    added, ends = large.cumsum(large.compute(np.subtract, widths, shared)), [0]
    while (first := ends[-1]) < len(widths):
        ends.append(int(np.searchsorted(added, added[first] - widths[first] + width, "right")))
    return Rows(large.arange(len(widths)), np.array(ends[1:], np.int64))


class _TreePacker:
    def __init__(self, pieces: SortedPieces, width: int, of_tokens: int, seed: int) -> None:
        self._pieces, self._width, self._seed = pieces, width, seed
        self._widths, self._shared = pieces.widths.tolist(), pieces.shared.tolist()
        own = int(pieces.size(np.array([0]), np.array([len(pieces)]))[0])
        self._tokens = max(of_tokens * own // total(pieces.widths), 1)

    def rows(self) -> list[_Bundle]:
        rng, full, below = generator(self._seed, "branches"), list[_Bundle](), dict[int, list[_Bundle]]()
        for level, forks in reversed(list(enumerate(self._pieces.levels(self._width)))):
            mixed = rng.permutation(len(forks.branch_starts))
            starts, stops = forks.branch_starts[mixed], forks.branch_stops[mixed]
            owners, items = np.searchsorted(forks.starts, starts, "right") - 1, defaultdict[int, list[_Bundle]](list)
            columns = owners, starts, stops, self._pieces.size(starts, stops)
            for owner, start, stop, size in zip(*(column.tolist() for column in columns), strict=True):
                items[owner] += [_Bundle(size, list(range(start, stop)))] if size <= self._width else below[start]
            below = {}
            for owner, (start, depth) in enumerate(zip(forks.starts.tolist(), forks.depths.tolist(), strict=True)):
                bundles = self._pack_subtree(items[owner], depth, is_root=level == 0)
                full += [bundle for bundle in bundles if bundle.size >= _FULL_ENOUGH * self._width]
                below[start] = [bundle for bundle in bundles if bundle.size < _FULL_ENOUGH * self._width]
        return self._take_apart(full + below[0], int(forks.depths[0]), most_unshared=math.inf)

    def _pack_subtree(self, items: list[_Bundle], depth: int, *, is_root: bool) -> list[_Bundle]:
        """The items of one subtree, which all begin with the same `depth` tokens, in few bundles."""
        is_large = sum(item.size - depth for item in items) > _SEARCHED_ROWS * (self._width - depth)
        bundles = self._without_emptiest(self._make_bundles(items, depth, is_searched=is_root or is_large), depth)
        return self._take_apart(bundles, depth, most_unshared=self._width) if is_root or is_large else bundles

    def _take_apart(self, bundles: list[_Bundle], depth: int, most_unshared: float) -> list[_Bundle]:
        """Large branches may leave more padding than they save. Then their pieces are better packed one by one.

        This tries the bundles that would take no more than `most_unshared` if they shared only `depth` tokens.
        """
        tried, kept, length = list[_Bundle](), list[_Bundle](), 0
        for bundle in bundles:
            unshared = sum(map(self._widths.__getitem__, bundle.pieces)) - depth * len(bundle.pieces)
            if depth + unshared <= most_unshared:
                tried.append(bundle)
                length += unshared
            else:
                kept.append(bundle)
        is_shared = length > sum(bundle.size - depth for bundle in tried)
        if not is_shared or length > (len(tried) - 1) * (self._width - depth):
            return bundles
        singles = [_Bundle(self._widths[piece], [piece]) for bundle in tried for piece in bundle.pieces]
        return kept + min(tried, self._make_bundles(singles, depth, is_searched=True), key=len)

    def _make_bundles(self, items: list[_Bundle], depth: int, *, is_searched: bool) -> list[_Bundle]:
        lengths, room = [item.size - depth for item in items], self._width - depth
        if items and is_searched:
            rows = BestFit(np.array(lengths), room, None, self._tokens).dealt(self._seed)
            order = rows.order.tolist()
            groups = [order[start:stop] for start, stop in itertools.pairwise([0, *rows.ends.tolist()])]
        else:
            groups = _best_fit(lengths, room)
        return [
            _Bundle(depth + sum(lengths[i] for i in group), [piece for i in group for piece in items[i].pieces])
            for group in groups
        ]

    def _without_emptiest(self, bundles: list[_Bundle], depth: int) -> list[_Bundle]:
        """Share out the emptiest bundles among the others. That repeats some prefixes, in place of padding."""
        free = sum(self._width - bundle.size for bundle in bundles)
        heap, kept = sorted((bundle.size, number) for number, bundle in enumerate(bundles)), list[_Bundle]()
        while free >= self._width - depth and len(kept) < _FAILED_TRIES and len(heap) > 1:
            emptiest = bundles[heapq.heappop(heap)[1]]
            free -= self._width - emptiest.size
            if added := self._share_out(emptiest, bundles, heap, depth):
                free -= added
            else:
                kept.append(emptiest)
        return kept + [bundles[number] for _, number in heap]

    def _share_out(self, given: _Bundle, bundles: list[_Bundle], heap: list[tuple[int, int]], depth: int) -> int:
        """Move all its pieces into the bundles of the heap, or none. Gives the positions that they take there."""
        waiting, grown = sorted(given.pieces), list[tuple[int, int, list[int]]]()
        while waiting and heap:
            size, number = heapq.heappop(heap)
            taken, passed = list[int](), list[int]()
            for piece in waiting:
                saved = self._shared[piece] if taken and taken[-1] == piece - 1 else depth
                if size + self._widths[piece] - saved <= self._width:
                    size += self._widths[piece] - saved
                    taken.append(piece)
                else:
                    passed.append(piece)
            grown.append((number, size, taken))
            waiting = passed
            if not taken:  # the other bundles have even less room
                break
        added = 0
        for number, size, taken in grown:
            bundle = bundles[number]
            if not waiting:
                added += size - bundle.size
                bundle.size = size
                bundle.pieces += taken
            heapq.heappush(heap, (bundle.size, number))
        return added


def _best_fit(lengths: list[int], room: int) -> list[list[int]]:
    """Best-fit-decreasing for a few lengths, where NumPy's overhead would outweigh the work."""
    groups, spaces = list[list[int]](), list[tuple[int, int]]()
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (place := bisect.bisect(spaces, (lengths[item], -1))) < len(spaces):
            free, group = spaces.pop(place)
        else:
            free, group = room, len(groups)
            groups.append([])
        groups[group].append(item)
        bisect.insort(spaces, (free - lengths[item], group))
    return groups
