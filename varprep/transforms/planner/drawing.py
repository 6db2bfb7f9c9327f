"""Takes from each source's queue until every source has its share, and puts what was taken in rows."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Ints, ends_of, total
from varprep.base.seeds import generator
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.history import spans_of
from varprep.model.manifest import LENGTH
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Spans
from varprep.plan.memory import require_scratch
from varprep.plan.mixing import Amounts, Queues, Quotas, boundary, interleaving
from varprep.plan.packing import BestFit, by_longest, pack_ordered
from varprep.plan.rows import Rows
from varprep.plan.steps import MOST_EPOCHS
from varprep.transforms.packing import packed
from varprep.transforms.planner.pool import Pool
from varprep.transforms.planner.queues import Entries, queue
from varprep.transforms.rows import with_example_totals

_ENTRY_BYTES = 160
_LARGE_SHARE = 0.0025
"""A text that would be more than this share of all that is drawn is cut, so that its source gets no more or less."""
_SPARE_ROWS, _TRIES = 0.001, 6
"""The search for as much as fills the rows ends when only this share of them is left over, or after so many tries."""
_SHAPE = ("plain", "offset", "full_length", "trained", "prompt", "align")
"""The columns of a piece that decide its size in a row."""


@dataclass(frozen=True)
class Drawn:
    entries: Entries
    """In the order in which they were drawn."""
    pieces: Pieces
    amounts: Amounts
    """What each source was to give."""
    rows: Rows | None = None


@dataclass(frozen=True)
class _Choice:
    counts: Ints
    """How many entries of each queue are taken."""
    amounts: Amounts
    last_sizes: Ints | None = None
    """Where above 0, the size that the queue's last entry is cut down to."""


class Drawer:
    """The queues of all sources, long enough for a blend whose flexible part is `longest`."""

    def __init__(self, pool: Pool, quotas: Quotas, longest: float, seed: int, *, shuffle: bool = True) -> None:
        self._pool, self._quotas, self._longest, self._seed, self._shuffle = pool, quotas, longest, seed, shuffle
        self._shape = pool.manifest.rows
        self._cuts_text = self._shape is None or self._shape.strategy == "concat"
        self._light = pool.pieces.only(*_SHAPE)
        self._made: dict[int, Entries] = {}
        self._build()

    def _build(self) -> None:
        pool, amounts = self._pool, self._quotas.at(self._longest)
        _check_size(pool, amounts)
        taking = np.flatnonzero(amounts > 0).tolist()
        made = {s: self._made.get(s) or self._queue(s, float(amounts[s]), None) for s in taking}
        self._entries = Entries.join([made[source] for source in taking])
        sizes = np.zeros(len(amounts), np.int64)
        sizes[taking] = [len(made[source]) for source in taking]
        self._queues = Queues(np.append(0, ends_of(sizes)), _running(self._entries.size))
        for name in ("_pieces", "_tokens", "_room", "_room_sums"):
            self.__dict__.pop(name, None)
        self._fits: dict[bytes, BestFit] = {}

    def _queue(self, source: int, amount: float, also_trained: Spans | None) -> Entries:
        pool, own = self._pool, self._pool.pieces_of(source)
        rng = generator(self._seed, "mix", source) if self._shuffle and not pool.is_sorted(source) else None
        counts = pool.counts_of(source, also_trained)
        return queue(own.start, pool.pieces.length[own], pool.piece_sizes[own], counts, amount, rng)

    @cached_property
    def _pieces(self) -> Pieces:
        return self._entries.pieces(self._light)

    @cached_property
    def _tokens(self) -> Ints:
        return self._queues.sums if self._pool.by == "tokens" else _running(self._pieces.length)

    @cached_property
    def _room(self) -> Ints:
        return row_costs.required_width(self._pieces, self._pool.manifest)

    @cached_property
    def _room_sums(self) -> Ints:
        return _running(self._room)

    def amounts(self, length: float) -> Drawn:
        """The blend whose flexible part has this length."""
        return self._settled(lambda: self._choice(length))

    def tokens(self, wanted: int) -> Drawn:
        """The shortest blend that has so many tokens."""
        return self._settled(lambda: self._choice(self._reaching(lambda choice: self._held(choice) >= wanted)[1]))

    def rows(self, wanted: int) -> Drawn:
        """As much as fits in so many rows. It may fit in fewer, and then has at least one piece for each."""
        shape = self._shape
        assert shape is not None
        if shape.strategy == "concat":
            return self.tokens(wanted * shape.width + 2)  # the last full row would give a token to a row of one
        return self._settled(lambda: self._filling(wanted) if shape.packed else self._of_entries(wanted))

    def _choice(self, length: float, entries: int | None = None) -> _Choice:
        amounts = self._quotas.at(length)
        is_flexible = self._quotas.rates > 0
        if not self._cuts_text or self._pool.by == "examples":
            return _Choice(self._queues.apportion(amounts, is_flexible, entries), amounts)
        counts, rest, following = self._queues.within(amounts)
        parents = self._entries.parent[np.minimum(self._queues.edges[:-1] + counts, len(self._entries) - 1)]
        is_cut = (following > _LARGE_SHARE * amounts.sum()) & (self._pool.pieces.plain[parents] != 0)
        # One token alone has nothing to train, on either side of the cut.
        last_sizes = np.where(is_cut & (rest >= 2) & (rest <= following - 2), rest, 0).astype(np.int64)
        rounded = self._queues.apportion(amounts, is_flexible & (last_sizes == 0))
        return _Choice(np.where(last_sizes > 0, counts + 1, rounded), amounts, last_sizes)

    def _held(self, choice: _Choice) -> int:
        """The tokens of a choice."""
        tokens = total(self._queues.held(choice.counts, self._tokens))
        if choice.last_sizes is None:
            return tokens
        last = (self._queues.edges[:-1] + choice.counts - 1)[choice.last_sizes > 0]
        return tokens - total(self._entries.size[last]) + total(choice.last_sizes)

    def _reaching(self, holds: Callable[[_Choice], bool]) -> tuple[float, float]:
        """The last length for which something doesn't hold yet, and the first for which it does."""
        while not holds(self._choice(self._longest)):
            self._longest *= 1.5
            self._build()
        return boundary(lambda length: holds(self._choice(length)), self._longest)

    def _of_entries(self, wanted: int) -> _Choice:
        choice = self._choice(self._reaching(lambda choice: total(choice.counts) > wanted)[0], wanted)
        if total(choice.counts) > wanted:
            raise _too_many_passes_given(wanted)
        return choice

    def _filling(self, wanted: int) -> _Choice:
        """A search between a choice that fits in the rows and one that doesn't."""
        shape = self._shape
        assert shape is not None

        def exceeds(choice: _Choice) -> bool:
            too_many = total(choice.counts) > wanted * (shape.max_per_row or shape.width)
            return too_many or total(self._queues.held(choice.counts, self._room_sums)) > wanted * shape.width

        length = self._reaching(exceeds)[0]
        best, low, high = None, 0.0, math.inf
        for tried in range(4 * _TRIES):
            choice = self._choice(length)
            rows = self._row_count(choice) if choice.counts.any() else 0
            if rows <= wanted:
                best, low = choice, length
                if high == math.inf or rows >= wanted * (1 - _SPARE_ROWS) or tried >= _TRIES:
                    break
            else:
                high = length
            fixed = self._quotas.fixed.sum()
            guess = (length + fixed) * (wanted * (1 - _SPARE_ROWS / 2 * (1 + tried)) / max(rows, 1)) - fixed
            length = guess if low < guess < high else (low + high) / 2
        if best is None:
            raise _too_many_passes_given(wanted)
        return best if total(best.counts) >= wanted else self._of_entries(wanted)

    def _row_count(self, choice: _Choice) -> int:
        shape = self._shape
        assert shape is not None
        if shape.strategy == "ordered":
            lengths = large.take(self._room, self._order(choice))
            return len(pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row).rows)
        return self._best_fit(choice).rows

    def _best_fit(self, choice: _Choice) -> BestFit:
        assert self._shape is not None
        if (key := choice.counts.tobytes()) not in self._fits:
            edges = zip(self._queues.edges.tolist(), choice.counts.tolist(), strict=False)
            lengths = large.concatenate(self._room[first : first + count] for first, count in edges)
            self._fits[key] = BestFit(lengths, self._shape.width, self._shape.max_per_row)
        return self._fits[key]

    def _settled(self, choose: Callable[[], _Choice]) -> Drawn:
        choice = choose()
        if self._keep_apart(choice):
            choice = choose()
        return self._drawn(choice)

    def _keep_apart(self, choice: _Choice) -> bool:
        """Where sources hold the same examples, each counts what the smaller ones take as trained.

        That fixes the amounts of all but the largest. Gives whether any queue has changed.
        """
        pool, taken = self._pool, list[Spans]()
        sharing = sorted((s for s in pool.overlapping if choice.amounts[s] > 0), key=lambda s: pool.sizes.tokens[s])
        if len(sharing) < 2 or self._made:
            return False
        fixed, rates, longest = self._quotas.fixed.copy(), self._quotas.rates.copy(), self._quotas.at(self._longest)
        for source in sharing:
            self._made[source] = own = self._queue(source, 2 * float(longest[source]), Spans.join(taken))
            if source != sharing[-1] and (rates > 0).sum() > 1:
                fixed[source], rates[source] = choice.amounts[source], 0
            alone = Queues(np.array([0, len(own)]), _running(own.size))
            count = alone.apportion(choice.amounts[[source]], np.zeros(1, bool))[0]
            taken.append(spans_of(own.take(slice(count)).pieces(pool.pieces)))
        self._quotas = Quotas(fixed, rates)
        self._build()
        return True

    def _order(self, choice: _Choice) -> Ints:
        """The chosen entries, in the order in which they are drawn."""
        pool = self._pool
        if not pool.manifest.is_weighted and not self._shuffle:
            edges = zip(self._queues.edges.tolist(), choice.counts.tolist(), strict=False)
            return large.concatenate(large.arange(count, first) for first, count in edges)
        order = interleaving(self._queues, choice.counts, generator(self._seed, "interleave"))
        if pool.is_sorted_as_a_whole:
            places = large.take(pool.pieces.packed_piece, large.take(self._entries.parent, order))
            epochs = max(round(float(choice.amounts.sum() / pool.epoch_amounts(first=False).sum())), 1)
            epoch = large.compute(lambda n: n * epochs // len(order), large.arange(len(order)))
            order = large.take(order, large.argsort(epoch, places))
        return order

    def _drawn(self, choice: _Choice) -> Drawn:
        if not choice.counts.any():
            raise VarprepError("a blend that short holds no example. Raise --tokens.")
        order = self._order(choice)
        entries = self._cut_down(choice).take(order)
        drawn, shape = Drawn(entries, entries.pieces(self._pool.pieces), choice.amounts), self._shape
        if shape is None or shape.strategy == "concat":
            return drawn
        lengths, sort = large.take(self._room, order), self._pool.manifest.sort
        if shape.strategy is None:
            rows = Rows.singles(len(entries))
        elif shape.strategy == "ordered":
            rows = pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row).rows
        else:
            rows = self._best_fit(choice).in_turn(lengths, self._seed)
            if sort and sort.by == LENGTH:
                rows = by_longest(rows, drawn.pieces.longest_sequence, descending=sort.descending)
        return dataclasses.replace(drawn, rows=rows)

    def _cut_down(self, choice: _Choice) -> Entries:
        """All entries, with those cut that the choice takes a part of."""
        if choice.last_sizes is None or not choice.last_sizes.any():
            return self._entries
        last = (self._queues.edges[:-1] + choice.counts - 1)[choice.last_sizes > 0]
        spans, size = spans_of(self._pieces.take(last)), large.copy(self._entries.size)
        start, stop = large.copy(self._entries.start), large.copy(self._entries.stop)
        start[last], stop[last] = spans.start, spans.stop - (size[last] - choice.last_sizes[choice.last_sizes > 0])
        return dataclasses.replace(self._entries, start=start, stop=stop)


def in_rows(drawn: Drawn, pool: Pool, most: int | None = None) -> Drawn:
    """With `concat`, the drawn text cut into rows. What is beyond the last row is the end of each queue, and waits."""
    if drawn.rows is not None:
        return drawn
    pieces, packing, _ = packed(drawn.pieces, pool.manifest, 0, "train")
    rows = packing.rows.slice(0, min(len(packing.rows), most or len(packing.rows)))
    pieces = pieces[: len(rows.order)]
    if pool.manifest.rows and pool.manifest.rows.loss_weights == "example":
        pieces = with_example_totals(pieces, only_whole=True)
    return dataclasses.replace(drawn, pieces=pieces, rows=rows)


def _running(values: Ints) -> Ints:
    return large.concatenate([np.zeros(1, np.int64), large.cumsum(values)])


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
