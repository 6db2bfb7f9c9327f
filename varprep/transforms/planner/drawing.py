"""Takes from each source's queue until every source has its share, and puts what was taken in rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Ints, total
from varprep.base.seeds import generator
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.manifest import TRAIN
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Counts, Spans
from varprep.plan.memory import require_scratch
from varprep.plan.mixing import Amounts, Interleaving, Quotas, boundary, queue_entries
from varprep.plan.packing import by_longest, pack_ordered
from varprep.plan.rows import Rows
from varprep.plan.steps import MOST_EPOCHS
from varprep.plan.stretches import MOST_STRETCHES, StretchPacker, cut_points
from varprep.targets import TARGETS
from varprep.transforms.packing import packed
from varprep.transforms.planner.choosing import Choice, QueueTable, running_sums
from varprep.transforms.planner.pool import SIZE_COLUMNS, Pool
from varprep.transforms.planner.queues import Entries, SourceQueue
from varprep.transforms.rows import with_example_totals

_ENTRY_BYTES = 160
_LARGE_SHARE = 0.0025
"""A text that would be more than this share of all that is drawn is cut, so that its source gets no more or less."""
_SPARE_ROWS, _TRIES = 0.001, 6
"""The search for as much as fills the rows ends when only this share of them is left over, or after so many tries."""
_NARROWEST_WINDOW = 16  # rows
_SAME_STRETCHES = 0.02
"""A try that is shorter than an earlier one by no more than this share keeps its stretches."""
_SHARE_ROUNDING = 0.002


@dataclass(frozen=True)
class Drawn:
    pieces: Pieces
    """In the order in which they were drawn, or in that of their rows. Each one's `copy` is its pass."""
    amounts: Amounts
    """What each source was to give."""
    sizes: Ints
    """What it gave."""
    rows: Rows | None = None
    stretch_ends: Ints | None = None
    """If rows may be mixed within stretches, the number of pieces up to the end of each."""


class Drawer:
    """Draws from queues that are long enough for a blend whose flexible part is `longest`.

    With `window`, a source's passes may overlap by so many rows.
    """

    def __init__(
        self, pool: Pool, quotas: Quotas, longest: float, seed: int, *, shuffle: bool = True, window: int = 0
    ) -> None:
        self._pool, self._quotas, self._longest, self._seed, self._shuffle = pool, quotas, longest, seed, shuffle
        self._shape, self._window = pool.manifest.rows, max(window, _NARROWEST_WINDOW)
        self._cuts_text = pool.by != "examples" and (self._shape is None or self._shape.strategy == "concat")
        self._light, self._given_quotas = pool.pieces.only(*SIZE_COLUMNS), quotas
        self._apart: dict[int, Callable[[float], Entries]] = {}
        """How to make the queue of each source that overlaps, for an amount."""
        self._packer: tuple[StretchPacker, Choice] | None = None
        """With the choice that it was cut for."""

    def _forget_queues(self) -> None:
        self._packer = None
        for name in ("_table", "_room", "_room_sums"):
            self.__dict__.pop(name, None)

    @cached_property
    def _table(self) -> QueueTable:
        amounts, queues = self._quotas.at(self._longest), {}
        _check_size(self._pool, amounts)
        for source in np.flatnonzero(amounts > 0).tolist():
            if source in self._apart:
                queues[source] = self._apart[source](float(amounts[source]))
            else:
                queues[source] = self._queue(source, self._pool.counts_of(source)).beginning(float(amounts[source]))
        return QueueTable(self._pool, self._light, queues)

    def _queue(self, source: int, counts: Counts | None) -> SourceQueue:
        pool, own = self._pool, self._pool.pieces_of(source)
        seed = (self._seed, source) if self._shuffle and not pool.is_sorted(source) else None
        return SourceQueue(own.start, pool.pieces.length[own], pool.piece_sizes[own], counts, seed)

    @property
    def _pieces(self) -> Pieces:
        return self._table.entries.pieces(self._light)

    @cached_property
    def _room_is_length(self) -> bool:
        return row_costs.required_width(self._light, self._pool.manifest) is self._light.length

    @cached_property
    def _room(self) -> Ints:
        if self._room_is_length:
            return self._table.lengths
        return row_costs.required_width(self._pieces, self._pool.manifest)

    @cached_property
    def _room_sums(self) -> Ints:
        return self._table.token_sums if self._room_is_length else running_sums(self._room)

    def amounts(self, length: float) -> Drawn:
        """The blend whose flexible part has this length."""
        return self._drawn(lambda: self._without_padding(self._choice(length)), length)

    def tokens(self, wanted: int) -> Drawn:
        """The shortest blend that has so many tokens."""
        length = None
        if self._pool.by == "tokens" and not self._given_quotas.fixed.any():
            length = wanted
        return self._drawn(lambda: self._without_padding(self._holding(wanted)), length)

    def rows(self, wanted: int) -> Drawn:
        """As much as fits in so many rows. It may fit in fewer, and then has at least one piece for each."""
        shape = self._shape
        assert shape is not None
        if shape.strategy == "concat":
            return self._drawn(lambda: self._holding_exactly(wanted * shape.width))
        return self._drawn(lambda: self._filling(wanted) if shape.packed else self._of_entries(wanted))

    def _choice(self, length: float, entries: int | None = None) -> Choice:
        amounts, is_flexible = self._quotas.at(length), self._quotas.rates > 0
        if not self._cuts_text:
            return self._table.whole_entries(amounts, is_flexible, entries)
        longest_whole = np.full(len(amounts), _LARGE_SHARE * amounts.sum())
        longest_whole[list(self._apart)[:-1]] = 0  # their amounts say exactly what they take
        return self._table.with_cuts(amounts, is_flexible, longest_whole)

    def _reaching(self, holds: Callable[[Choice], bool]) -> tuple[float, float]:
        """The last length for which something doesn't hold yet, and the first for which it does."""
        while not holds(self._choice(self._longest)):
            self._longest *= 1.5
            self._forget_queues()
        return boundary(lambda length: holds(self._choice(length)), self._longest)

    def _holding(self, tokens: int) -> Choice:
        return self._choice(self._reaching(lambda choice: self._table.tokens(choice) >= tokens)[1])

    def _holding_exactly(self, tokens: int) -> Choice:
        choice = self._holding(tokens)  # which may make the queues anew
        return self._table.trimmed(choice, tokens, self._quotas.rates > 0)

    def _without_padding(self, choice: Choice) -> Choice:
        """Only whole rows, for a trainer that can't take padding."""
        shape, tokens = self._shape, self._table.tokens(choice)
        if shape is None or not TARGETS[shape.target].trains_on_padding or shape.strategy != "concat":
            return choice
        if tokens < shape.width or not tokens % shape.width:
            return choice
        return self._holding_exactly(tokens - tokens % shape.width)

    def _of_entries(self, wanted: int) -> Choice:
        choice = self._choice(self._reaching(lambda choice: total(choice.counts) > wanted)[0], wanted)
        if total(choice.counts) > wanted:
            raise _too_many_passes_given(wanted)
        return choice

    def _filling(self, wanted: int) -> Choice:
        """A search between a choice that fits in the rows and one that doesn't."""
        length = self._reaching(lambda choice: self._fewest_rows(choice) > wanted)[0]
        best, low, high = None, 0.0, math.inf
        for tried in range(4 * _TRIES):
            choice = self._choice(length)
            rows = self._row_count(choice) if choice.counts.any() else 0
            if rows <= wanted:
                best, low = (choice, self._packer), length
                if high == math.inf or rows >= wanted * (1 - _SPARE_ROWS) or tried >= _TRIES:
                    break
            else:
                high = length
            fixed = self._quotas.fixed.sum()
            guess = (length + fixed) * (wanted * (1 - _SPARE_ROWS / 2 * (1 + tried)) / max(rows, 1)) - fixed
            length = guess if low < guess < high else (low + high) / 2
        if best is None:
            raise _too_many_passes_given(wanted)
        choice, self._packer = best
        return choice if total(choice.counts) >= wanted else self._of_entries(wanted)

    def _fewest_rows(self, choice: Choice) -> float:
        """The rows that a choice would take if they were all full."""
        shape, pieces = self._shape, total(choice.counts)
        assert shape is not None
        if not shape.packed:
            return pieces
        room = total(self._table.sums.held(choice.counts, self._room_sums))
        return max(room / shape.width, pieces / (shape.max_per_row or shape.width))

    def _row_count(self, choice: Choice) -> int:
        shape = self._shape
        assert shape is not None
        if shape.strategy == "ordered":
            lengths = large.take(self._room, self._order(choice))
            return len(pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row).rows)
        return self._packer_for(choice).row_count(self._table.firsts + choice.counts)

    def _packer_for(self, choice: Choice) -> StretchPacker:
        """The stretches of an earlier try serve again if they are within this one, and it has no further pass."""
        shape, firsts = self._shape, self._table.firsts
        assert shape is not None
        if self._packer is not None:
            packer, first_try = self._packer
            is_close = 1 - _SAME_STRETCHES <= total(choice.counts) / total(first_try.counts) <= 1
            if is_close and packer.can_end_at(firsts + choice.counts):
                return packer
        cuts = [firsts, *(firsts + counts for counts in self._cuts(choice))]
        tokens = self._table.tokens(choice)
        self._packer = StretchPacker(self._room, cuts, tokens, shape.width, shape.max_per_row, self._seed), choice
        return self._packer[0]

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
        return [interleaving.counts_before(cut) for cut in cut_points(ends, self._window / self._fewest_rows(choice))]

    def _epoch_lengths(self, choice: Choice) -> tuple[float, float]:
        """The share of a choice that its first epoch is, and that each later one is. They end with a source's pass."""
        pool, sizes = self._pool, self._table.sizes(choice)
        first, later = pool.epoch_amounts(first=True), pool.epoch_amounts(first=False)
        leads = (self._quotas.rates > 0) & (sizes > 0) & (later > 0)
        source = int(np.where(leads, np.abs(pool.sizes.passes(later) - 1), np.inf).argmin())
        if not leads[source]:
            return 1, 1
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

    def _drawn(self, choose: Callable[[], Choice], length: float | None = None) -> Drawn:
        """`length` is that of the flexible part, if it is known."""
        choice = self._apart_where_sources_overlap(choose, length)
        if not choice.counts.any():
            raise VarprepError("a blend that short holds no example. Raise --tokens.")
        shape, rows, stretch_ends = self._shape, None, None
        if shape and shape.strategy == "best":
            rows, stretch_ends = self._packer_for(choice).rows(self._table.firsts + choice.counts)
            order, rows, self._packer = rows.order, Rows(large.arange(len(rows.order)), rows.ends), None
        else:
            order = self._order(choice)
        pieces = self._table.cut_entries(choice).pieces(self._pool.pieces, order)
        if shape and shape.strategy is None:
            rows = Rows.singles(len(pieces))
            if shape.buckets:
                stretch_ends = np.array([*map(total, self._cuts(choice)), len(pieces)])
        elif shape and shape.strategy == "ordered":
            rows = pack_ordered(large.take(self._room, order), shape.width, max_per_row=shape.max_per_row).rows
        elif rows is not None and stretch_ends is not None and self._pool.is_sorted_by_length:
            rows, stretch_ends = self._by_longest(rows, pieces, stretch_ends), None
        return Drawn(pieces, choice.amounts, self._table.sizes(choice), rows, stretch_ends)

    def _by_longest(self, rows: Rows, pieces: Pieces, stretch_ends: Ints) -> Rows:
        """The rows of each epoch in the order of their longest piece."""
        assert self._shape is not None and self._pool.manifest.sort is not None
        descending, epoch_ends = self._pool.manifest.sort.descending, stretch_ends[1::2]
        epoch = large.repeat(np.arange(len(epoch_ends)), np.diff(epoch_ends, prepend=0))
        per_epoch = -self._shape.width if descending else self._shape.width
        keys = large.compute(lambda length, number: length + number * per_epoch, pieces.longest_sequence, epoch)
        return by_longest(rows, keys, descending=descending)

    def _apart_where_sources_overlap(self, choose: Callable[[], Choice], length: float | None) -> Choice:
        """Where sources hold the same examples, each counts what those before it take as trained.

        That settles the amounts of all but the last. Its new queue may change the draw's length, and so their shares.
        """
        pool, quotas = self._pool, self._given_quotas
        sharing = sorted((s for s in pool.overlapping if quotas.at(1)[s] > 0), key=lambda s: pool.sizes.tokens[s])
        if len(sharing) < 2:
            return choose()
        flexible = [source for source in sharing if quotas.rates[source] > 0]
        if len(flexible) == np.count_nonzero(quotas.rates):  # one must be left to make up the length
            sharing.append(sharing.pop(sharing.index(flexible[-1])))
        if length is None:
            self._quotas, self._apart = quotas, {}
            self._forget_queues()
            length = self._flexible_length(choose())
        for _ in range(_TRIES):
            self._settle(sharing, quotas.at(length))
            choice = choose()
            planned, length = length, self._flexible_length(choice)
            if abs(length - planned) <= length * max(_SHARE_ROUNDING, 0.5 / max(total(choice.counts), 1)):
                break
        return dataclasses.replace(choice, amounts=quotas.at(length))

    def _flexible_length(self, choice: Choice) -> float:
        return total(self._table.sizes(choice)[self._given_quotas.rates > 0])

    def _settle(self, sharing: Sequence[int], amounts: Amounts) -> None:
        """Make the queues of these sources in turn, and fix what each but the last takes."""
        pool, taken, rounded_off = self._pool, list[Spans](), 0.0
        fixed, rates = self._given_quotas.fixed.copy(), self._given_quotas.rates.copy()
        _check_size(pool, amounts)
        whole_passes, hashed = 0, self._light.replace(hash=pool.pieces.hash, packed_piece=pool.pieces.packed_piece)
        if not (pool.manifest.is_weighted or pool.manifest.history):  # an epoch passes over each, whatever they share
            whole_passes = int(round(pool.sizes.passes(amounts)[sharing[0]], 9))
        for source in sharing:
            queue = self._queue(source, pool.counts_of(source, Spans.join(taken)))
            self._apart[source] = functools.partial(queue.beginning_apart, whole_passes)
            if source == sharing[-1]:
                break
            own, none = np.zeros(len(amounts)), np.zeros(len(amounts), bool)
            own[source] = max(amounts[source] + rounded_off if rates[source] else amounts[source], 1)
            alone = QueueTable(pool, self._light, {source: self._apart[source](float(own[source]))})
            longest_whole = _LARGE_SHARE * amounts.sum()
            choice = alone.with_cuts(own, none, longest_whole) if self._cuts_text else alone.whole_entries(own, none)
            fixed[source], rates[source] = alone.sizes(choice)[source], 0
            rounded_off += amounts[source] - fixed[source]
            entries = alone.cut_entries(choice)
            first = int(np.searchsorted(entries.copy, np.int32(whole_passes)))
            taken.append(pool.shared_spans(entries.take(slice(first, choice.counts[source])).pieces(hashed)))
        self._quotas = Quotas(fixed, rates)
        self._forget_queues()


def in_rows(drawn: Drawn, pool: Pool) -> Drawn:
    """With `concat`, the drawn text cut into rows."""
    if drawn.rows is not None:
        return drawn
    pieces, packing, _ = packed(drawn.pieces, pool.manifest, 0, TRAIN)
    if pool.manifest.rows and pool.manifest.rows.loss_weights == "example":
        pieces = with_example_totals(pieces, only_whole=True)
    return dataclasses.replace(drawn, pieces=pieces, rows=packing.rows)


def _check_size(pool: Pool, amounts: Amounts) -> None:
    passes = pool.sizes.passes(amounts)
    remedy = "Set a length with --tokens or --steps, or bring the weights closer to the sources' sizes."
    if passes[most := int(passes.argmax())] > 1.1 * MOST_EPOCHS:
        raise VarprepError(
            f"this would pass over {pool.manifest.sources[most].name} about {passes[most]:,.0f} times, and the limit "
            f"is {MOST_EPOCHS:,}. {remedy}"
        )
    entries = int(passes @ pool.sizes.pieces)
    require_scratch(entries * _ENTRY_BYTES, f"a blend of {words.counted(entries, 'example')}", remedy)


def _too_many_passes_given(rows: int) -> VarprepError:
    return VarprepError(
        f"the sources whose amounts are in passes don't fit in {words.counted(rows, 'row')}. "
        "Lower their passes, or ask for a longer run."
    )
