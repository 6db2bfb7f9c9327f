"""Puts what was chosen from the queues in order and in rows, so that each source's passes follow one another."""

from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.model import row_costs
from varprep.model.manifest import RowShape
from varprep.model.pieces import Pieces
from varprep.plan.mixing import Amounts, Interleaving, queue_entries
from varprep.plan.packing import by_longest, pack_ordered
from varprep.plan.packing.prefix_tree import PrefixTree
from varprep.plan.rows import Rows
from varprep.plan.stretches import MOST_STRETCHES, StretchPacker, cut_points
from varprep.transforms.planner.choosing import Choice, QueueTable, running_sums
from varprep.transforms.planner.pool import PiecePool

_NARROWEST_WINDOW = 16  # rows
_SAME_STRETCHES = 0.02
"""A choice that is shorter than an earlier one by no more than this share keeps its stretches."""


@frozen
class Drawn:
    pieces: Pieces
    """In the order in which they were drawn, or in that of their rows. Each one's `copy` is its pass."""
    amounts: Amounts
    """What each source was to give."""
    sizes: Ints
    """What it gave."""
    rows: Rows | None = None
    """None for examples, and for text that is still to be cut into rows."""
    stretch_ends: Ints | None = None
    """If rows may be mixed within stretches, the number of pieces up to the end of each."""

    @property
    def filled_rows(self) -> Rows:
        """`rows`, for a caller that has had the pieces put in rows."""
        if self.rows is None:
            raise TypeError("these pieces are not in rows")
        return self.rows


class RowLayout:
    """Lays out any choice from one table of queues. A source's passes may overlap by `window` rows."""

    def __init__(self, pool: PiecePool, table: QueueTable, seed: int, *, shuffle: bool, window: int) -> None:
        self._pool, self._table, self._seed, self._shuffle = pool, table, seed, shuffle
        self._shape = pool.manifest.rows
        self._window = max(window, _NARROWEST_WINDOW)
        self._packing: tuple[StretchPacker, Choice] | None = None
        """The latest packer, and the choice that its stretches were cut for."""
        self._kept: tuple[Choice, tuple[StretchPacker, Choice] | None] | None = None

    @cached_property
    def _widths(self) -> Ints:
        """The positions that each entry takes in a row."""
        pieces, manifest = self._pool.sized_pieces, self._pool.manifest
        if row_costs.required_width(pieces, manifest) is pieces.length:
            return self._table.lengths
        return row_costs.required_width(self._table.entries.pieces(pieces), manifest)

    @cached_property
    def _tree(self) -> PrefixTree | None:
        """That of the entries, if the rows share prefixes."""
        prefixes = self._pool.prefixes
        return None if prefixes is None else prefixes.tree.take(self._table.entries.parent, self._widths)

    @cached_property
    def _width_sums(self) -> Ints:
        if self._tree is not None:
            return running_sums(self._tree.added_widths())
        return self._table.token_sums if self._widths is self._table.lengths else running_sums(self._widths)

    def fewest_rows(self, choice: Choice) -> float:
        """The rows that a choice would take if they were all full."""
        shape, pieces = self._shape, total(choice.counts)
        if shape is None or not shape.packed:
            return pieces
        positions = total(self._table.sums.held(choice.counts, self._width_sums))
        return max(positions / shape.width, pieces / (shape.max_per_row or shape.width))

    def row_count(self, choice: Choice) -> int:
        """The rows that `best` or `ordered` packs a choice into. An entry that is not packed counts as one."""
        shape = self._shape
        if shape is None or not shape.packed or not choice.counts.any():
            return total(choice.counts)
        if shape.strategy == "ordered":
            return len(self._packed_in_order(self._order(choice), shape))
        return self._packer(choice, shape).row_count(self._table.firsts + choice.counts)

    def keep_rows_of(self, choice: Choice) -> None:
        """`drawn` will give the rows that were just counted for this choice, whatever is counted in between."""
        self._kept = choice, self._packing

    def drawn(self, choice: Choice) -> Drawn:
        if self._kept and self._kept[0].counts is choice.counts:
            self._packing = self._kept[1]
        shape, rows, stretch_ends = self._shape, None, None
        if shape and shape.strategy == "best":
            packed, stretch_ends = self._packer(choice, shape).rows(self._table.firsts + choice.counts)
            order, rows = packed.order, Rows(large.arange(len(packed.order)), packed.ends)
        else:
            order = self._order(choice)
        self._packing = self._kept = None
        pieces = self._table.cut_entries(choice).pieces(self._pool.pieces, order, self._pool.recount)
        if shape and not shape.packed:
            rows = Rows.singles(len(pieces))
            if shape.buckets:
                stretch_ends = np.array([*map(total, self._cuts(choice)), len(pieces)])
        elif shape and shape.strategy == "ordered":
            rows = self._packed_in_order(order, shape)
        elif shape and rows is not None and stretch_ends is not None and self._pool.is_sorted_by_length:
            epoch_ends = stretch_ends[1::2]  # the filled-up rows between two epochs go with the later one
            rows, stretch_ends = self._by_longest(rows, pieces, epoch_ends, shape.width), None
        return Drawn(pieces, choice.amounts, self._table.sizes(choice), rows, stretch_ends)

    def _packed_in_order(self, order: Ints, shape: RowShape) -> Rows:
        if self._pool.prefixes is not None:
            return self._pool.prefixes.rows_in_order(large.take(self._table.entries.parent, order))
        return pack_ordered(large.take(self._widths, order), shape.width, max_per_row=shape.max_per_row).rows

    def _packer(self, choice: Choice, shape: RowShape) -> StretchPacker:
        firsts = self._table.firsts
        if self._packing is not None:
            packer, cut_for = self._packing
            is_close = 1 - _SAME_STRETCHES <= total(choice.counts) / total(cut_for.counts) <= 1
            if is_close and packer.can_end_at(firsts + choice.counts):
                return packer
        cuts, tokens = [firsts, *(firsts + counts for counts in self._cuts(choice))], self._table.tokens(choice)
        packer = StretchPacker(self._widths, cuts, tokens, shape.width, shape.max_per_row, self._seed, self._tree)
        self._packing = packer, choice
        return packer

    def _interleaving(self, choice: Choice) -> Interleaving:
        return Interleaving(self._table.sums, choice.counts, generator(self._seed, "interleave"))

    def _cuts(self, choice: Choice) -> list[Ints]:
        """How many entries of each queue lie before each cut between two stretches."""
        interleaving = self._interleaving(choice)
        if self._pool.is_sorted_by_length:  # each epoch is sorted as a whole
            first, later = self._epoch_lengths(choice)
            ends = np.arange(first, 1, max(later, 1 / MOST_STRETCHES))
        else:
            ends = interleaving.moments_before(self._table.pass_starts)
        return [interleaving.counts_before(cut) for cut in cut_points(ends, self._window / self.fewest_rows(choice))]

    def _epoch_lengths(self, choice: Choice) -> tuple[float, float]:
        """The share of a choice that its first epoch is, and that each later one is.

        They are measured on the source of which an epoch is nearest to one pass, so that they end with its passes.
        """
        pool, sizes = self._pool, self._table.sizes(choice)
        first, later = pool.epoch_amounts(first=True), pool.epoch_amounts(first=False)
        can_measure = (pool.quotas.rates > 0) & (sizes > 0) & (later > 0)
        if not can_measure.any():
            return 1, 1
        source = int(np.where(can_measure, np.abs(pool.sizes.passes(later) - 1), np.inf).argmin())
        return float(first[source] / sizes[source]), float(later[source] / sizes[source])

    def _order(self, choice: Choice) -> Ints:
        """The chosen entries, in the order in which they are drawn."""
        pool, firsts = self._pool, self._table.firsts
        if pool.is_sorted_as_a_whole:
            entries = queue_entries(firsts, firsts + choice.counts)
            places = large.take(pool.pieces.packed_piece, large.take(self._table.entries.parent, entries))
            epochs = self._interleaving(choice).periods(*self._epoch_lengths(choice))
            return large.take(entries, large.argsort(epochs, places))
        if not pool.manifest.is_weighted and not self._shuffle:
            return queue_entries(firsts, firsts + choice.counts)
        return self._interleaving(choice).order()

    def _by_longest(self, rows: Rows, pieces: Pieces, epoch_ends: Ints, width: int) -> Rows:
        """The rows of each epoch in the order of their longest piece."""
        sort = self._pool.manifest.sort
        assert sort is not None
        epochs = large.repeat(np.arange(len(epoch_ends)), np.diff(epoch_ends, prepend=0))
        per_epoch = -width if sort.descending else width
        keys = large.compute(lambda length, epoch: length + epoch * per_epoch, pieces.longest_sequence, epochs)
        return by_longest(rows, keys, descending=sort.descending)
