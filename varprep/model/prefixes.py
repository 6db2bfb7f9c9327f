"""Finds the common prefixes of pieces, for `--share-prefixes`.

A piece may share its leading untrained tokens, except the one just before its first trained token. So every label
stays in a cell of its own piece, right after the cell that predicts it.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Ints, run_sums, starts_of
from varprep.model import row_costs
from varprep.model.contents import RowSplit
from varprep.model.kinds.example_kind import gather_batches
from varprep.model.manifest import RowsManifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import GATHER_TOKENS, TokenArrays, Tokens, scaled_down
from varprep.plan.packing.prefix_tree import PrefixTree
from varprep.plan.packing.trees import fill_in_order
from varprep.plan.rows import Rows

_FIRST_LOOK, _GROWTH = 16, 4
"""Two pieces are compared in stretches that grow, since most differ soon."""
_ENDED = 0
"""In place of the key of a token: the piece has no more."""


class Prefixes:
    """Compares the beginnings of some pieces. It holds a bounded number of their tokens at a time."""

    def __init__(self, pieces: Pieces, tokens: Tokens, manifest: RowsManifest, shortest: Ints | None = None) -> None:
        """`shortest` is the length that each piece may yet be cut to. No more of it can be shared."""
        self._pieces, self._tokens, self._manifest, self._shortest = pieces, tokens, manifest, shortest
        self._compared = tokens.with_channels((manifest.channels[0], *manifest.token_columns))

    @cached_property
    def _beginnings(self) -> Pieces:
        """What each piece has for the next to share: all but its last token, or the last of a pair's prompt."""

        def of(some: Pieces, reach: Ints) -> Pieces:
            return some.without_roles().keep((0, np.where(some.plain, 0, np.maximum(reach - 1, 0)))).only("start")

        pieces = self._pieces.only("start", "prompt", "plain")
        lengths = pieces.length if self._shortest is None else self._shortest
        reach = lengths if self._manifest.example_kind.has_token_loss else pieces.prompt
        return Pieces.join(of(pieces[chunk], reach[chunk]) for chunk in pieces.chunks())

    @cached_property
    def limits(self) -> Ints:
        """The most tokens that each piece can share with one before it."""
        kind = self._manifest.example_kind

        def of(pieces: Pieces) -> Ints:
            limits = np.zeros(len(pieces), np.int32)
            for chosen, some, held in gather_batches(pieces, pieces.plain == 0, self._tokens):
                trained = kind.trained_tokens(some, held.mask)
                limits[chosen] = _first_marked(trained, some.length) - 1
            return limits

        return self._pieces.compute(of) if kind.has_token_loss else self._beginnings.length

    def shared_with_previous(self, indexes: Ints) -> Ints:
        """What each of these pieces shares if it follows the one before it in a row."""

        def of(earlier: Ints, later: Ints) -> Ints:
            most = np.minimum(self._beginnings.length[earlier], self.limits[later])
            return self._common_lengths(earlier, later, np.zeros(len(later), np.int32), most)

        return large.concatenate([np.zeros(1, np.int32), large.compute(of, indexes[:-1], indexes[1:])])

    def shared_in(self, rows: Rows) -> Ints:
        """What each entry of these rows shares."""
        shared = self.shared_with_previous(rows.order)
        large.put(shared, large.compute(lambda ends: ends[ends < len(shared)], rows.ends), 0)
        return shared

    def attention_costs(self, rows: Rows) -> Ints:
        """For a few rows."""
        pieces = self._pieces.only().take(rows.order).replace(shared=self.shared_in(rows))
        return run_sums(row_costs.tree_attention(pieces), rows.counts)

    @cached_property
    def widths(self) -> Ints:
        return row_costs.required_width(self._pieces, self._manifest)

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree.of(*self._sort(), self.widths, self.limits, self._manifest.rows.width)

    def rows_in_order(self, indexes: Ints) -> Rows:
        """For `--strategy ordered`: rows of these pieces, by their places here."""
        widths, shared = large.take(self.widths, indexes), self.shared_with_previous(indexes)
        return fill_in_order(widths, shared, self._manifest.rows.width)

    def _sort(self) -> tuple[Ints, Ints]:
        """The order of the pieces by their tokens, and how many each then has in common with the one before it.

        It is a quicksort of all groups at once, where a group is pieces that have not differed yet. Equal pieces go by
        their origin, so the result doesn't depend on how the table is ordered.
        """
        pieces, count = self._pieces, len(self._pieces)
        order = large.argsort(self.limits, pieces.source, pieces.example, pieces.offset, pieces.copy)
        common, known = large.zeros(count, np.int32), large.zeros(count, np.int32)
        places, sizes = large.arange(count), np.array([count])
        while len(places):
            members, groups = large.take(order, places), large.repeat(large.arange(len(sizes)), sizes)
            middles = large.compute(lambda end, size: end - (size + 1) // 2, large.cumsum(sizes), sizes)
            pivots = large.take(large.take(members, middles), groups)
            found = large.concatenate_all(
                self._compare_with_pivots(*some) for some in large.each(members, pivots, known)
            )
            moves = large.argsort(groups, *found[1:])
            known, sides, keys = (large.take(column, moves) for column in found)
            large.put(order, places, large.take(members, moves))
            inner = large.where(np.equal, groups[:-1], groups[1:])
            between = large.compute(np.minimum, known[:-1], known[1:])
            large.put(common, large.take(places[1:], inner), large.take(between, inner))

            ends = large.run_ends(groups, sides, keys)
            sizes = large.differences(ends)
            last_keys = large.take(keys, large.compute(lambda end: end - 1, ends))
            is_open = large.compute(lambda size, key: (size > 1) & (key != _ENDED), sizes, last_keys)
            going_on = large.where(np.asarray, large.repeat(is_open, sizes))
            places, known = large.take(places, going_on), large.take(known, going_on)
            sizes = large.take(sizes, large.where(np.asarray, is_open))
        return order, common

    def _compare_with_pivots(self, members: Ints, pivots: Ints, known: Ints) -> tuple[Ints, Ints, Ints]:
        """How many tokens each member has in common with its pivot, and two keys that sort the members."""
        most = np.minimum(self._beginnings.length[members], self._beginnings.length[pivots])
        common = self._common_lengths(members, pivots, np.where(members == pivots, most, known), most)
        keys = self._keys(members, common)
        # Among those that come after the pivot, the sooner one differs from it, the later it comes.
        return common, np.where(keys > self._keys(pivots, common), np.int64(2**31) - common, common), keys

    def _keys(self, indexes: Ints, places: Ints) -> Ints:
        """A number for the token that each piece has at that place."""
        keys, having = (
            np.full(len(indexes), _ENDED, np.uint64),
            np.flatnonzero(places < self._beginnings.length[indexes]),
        )
        for part in self._batches(ones := np.ones(len(having), np.int32)):
            held = self._read(indexes[having[part]], places[having[part]], ones[part])
            own = held.ids.astype(np.uint64) + np.uint64(1)
            if columns := [held.values(channel) for channel in self._manifest.token_columns]:
                own = own << np.uint64(32) | hashes.of_values(columns, np.arange(len(own)), ones[part]) >> np.uint64(32)
            keys[having[part]] = own
        return keys

    def _common_lengths(self, left: Ints, right: Ints, known: Ints, most: Ints) -> Ints:
        """The length of the common prefix of two pieces, which is at least `known`, up to `most`."""
        common, look = known.astype(np.int32), _FIRST_LOOK
        undecided = np.flatnonzero(common < most)
        while len(undecided):
            lengths = np.minimum(most[undecided] - common[undecided], look)
            agreed = np.zeros(len(undecided), np.int32)
            for part in self._batches(lengths):
                some = undecided[part]
                one, other = (self._read(side[some], common[some], lengths[part]) for side in (left, right))
                differs = one.ids != other.ids
                for channel in self._manifest.token_columns:
                    differs |= (one.values(channel) != other.values(channel)).reshape(len(differs), -1).any(axis=1)
                agreed[part] = _first_marked(differs, lengths[part])
            common[undecided] += agreed
            undecided, look = undecided[(agreed == look) & (common[undecided] < most[undecided])], look * _GROWTH
        return common

    def _batches(self, lengths: Ints) -> Iterator[slice]:
        limit = scaled_down(GATHER_TOKENS // 8, self._compared.channels)
        return (slice(*edges) for edges in (large.stretches(lengths, limit) if len(lengths) else ()))

    def _read(self, indexes: Ints, starts: Ints, lengths: Ints) -> TokenArrays:
        if not self._beginnings.lists_segments:
            return self._compared.gather(self._beginnings.start[indexes] + starts, lengths)
        return self._compared.gather(*self._beginnings.take(indexes).keep((starts, starts + lengths)).spans())


def _first_marked(marks: Ints, lengths: Ints) -> Ints:
    """The place of the first mark in each run, or its length."""
    starts = starts_of(lengths)
    begins = marks.copy()
    begins[1:] &= ~marks[:-1]
    begins[starts] = marks[starts]
    places = np.append(np.flatnonzero(begins), len(marks))
    return np.asarray(np.minimum(places[np.searchsorted(places, starts)] - starts, lengths))


def with_shared(split: RowSplit, manifest: RowsManifest) -> RowSplit:
    """Once its rows are final: with a piece for every stored entry, which says what it shares with the one before."""
    if not manifest.has_trees:
        return split
    rows, pieces = split.rows, split.pieces
    if len(rows.order) == len(rows) and rows.counts.all():
        return split.replace(pieces=pieces.replace(shared=0))
    stored = pieces.take(rows.order).replace(shared=Prefixes(pieces, split.tokens, manifest).shared_in(rows))
    if len(left_out := rows.left_out(len(pieces))):
        stored = Pieces.join([stored, pieces.take(left_out).replace(shared=0)])
    result = split.replace(pieces=stored, rows=Rows(large.arange(len(rows.order)), rows.ends))
    if large.total(np.greater, result.row_sums(row_costs.filled_cells(stored, manifest)), split.cells):
        raise AssertionError("a row was planned with more sharing than its pieces have")
    return result
