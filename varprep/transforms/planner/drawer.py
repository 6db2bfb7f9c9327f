"""Finds how much to take of each source's queue, so that all have their shares of some tokens or rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from varprep.base import words
from varprep.base.arrays import total
from varprep.errors import VarprepError
from varprep.model.manifest import TRAIN, RowShape, RowsManifest
from varprep.plan.memory import require_scratch
from varprep.plan.mixing import Amounts, Quotas, boundary
from varprep.plan.steps import MOST_EPOCHS
from varprep.targets import TARGETS
from varprep.transforms.packing import pack_pieces
from varprep.transforms.planner.choosing import Choice, QueueTable
from varprep.transforms.planner.overlapping import OverlapPlan, drawing_order, plan_overlap
from varprep.transforms.planner.pool import PiecePool
from varprep.transforms.planner.queues import SourceQueue
from varprep.transforms.planner.row_layout import Drawn, RowLayout
from varprep.transforms.row_fitting import with_example_totals

_ENTRY_BYTES = 160
_LARGE_SHARE = 0.0025
"""A text that would be more than this share of all that is drawn is cut, so that its source gets no more or less."""
_SPARE_ROWS, _TRIES = 0.001, 6
"""The search for as much as fills the rows ends when only this share of them is left over, or after so many tries."""
_LENGTH_TOLERANCE = 0.002
"""Overlapping sources are planned again if the draw comes out longer or shorter than assumed, by more than this."""


class Drawer:
    """Draws by the quotas. Lengths are those of a draw's flexible part, and `longest` is about the most to expect.

    A source's passes may overlap by `window` rows.
    """

    def __init__(
        self, pool: PiecePool, quotas: Quotas, longest: float, seed: int, *, shuffle: bool = True, window: int = 0
    ) -> None:
        self._pool, self._quotas, self._longest = pool, quotas, longest
        self._seed, self._shuffle, self._window, self._shape = seed, shuffle, window, pool.manifest.rows
        self._overlap = OverlapPlan({}, quotas, [])

    def of_length(self, length: float) -> Drawn:
        return self._drawn(lambda: self._without_padding(self._choice(length)), length)

    def of_tokens(self, wanted: int) -> Drawn:
        """The shortest blend that has so many tokens."""
        is_length = self._pool.by == "tokens" and not self._quotas.fixed.any()
        return self._drawn(lambda: self._without_padding(self._holding(wanted)), wanted if is_length else None)

    def of_rows(self, wanted: int, shape: RowShape) -> Drawn:
        """As much as fits in so many rows. It may fit in fewer, and then has at least one piece for each."""
        if shape.strategy == "concat":
            return self._drawn(lambda: self._holding_exactly(wanted * shape.width))
        return self._drawn(lambda: self._filling(wanted) if shape.packed else self._of_entries(wanted), rows=wanted)

    def _drawn(self, choose: Callable[[], Choice], length: float | None = None, rows: int | None = None) -> Drawn:
        """`length` is that which the choice will have, if it is known. `rows` are those that it must fit in."""
        overlapping = drawing_order(self._pool, self._quotas)
        choice = choose() if len(overlapping) < 2 else self._with_overlap(overlapping, choose, length, rows)
        if not choice.counts.any():
            raise VarprepError("a blend that short holds no example. Raise --tokens.")
        return self._layout.drawn(choice)

    def _with_overlap(
        self, sources: list[int], choose: Callable[[], Choice], length: float | None, rows: int | None
    ) -> Choice:
        """Their queues are planned for a length, and may change it. So this repeats until the two agree."""
        if length is None:
            self._use(OverlapPlan({}, self._quotas, []))
            length = self._length_of(choose())
        queues = list(map(self._queue, sources))
        for _ in range(_TRIES):
            self._plan_for(length, queues)
            try:
                choice = choose()
            except _TooFewRows as error:
                return self._searching_with_overlap(queues, choose, length, error.rows)
            assumed, length = length, self._length_of(choice)
            half_an_entry = 0.5 / max(total(choice.counts), 1)
            if abs(length - assumed) <= length * max(_LENGTH_TOLERANCE, half_an_entry):
                break
        else:
            if rows:
                return self._searching_with_overlap(queues, choose, length, rows)
        return dataclasses.replace(choice, amounts=self._quotas.at(length))

    def _plan_for(self, length: float, queues: list[SourceQueue]) -> None:
        _check_size(self._pool, amounts := self._quotas.at(length))
        self._use(plan_overlap(self._pool, queues, self._quotas, length, self._longest_whole(amounts)))

    def _searching_with_overlap(
        self, queues: list[SourceQueue], choose: Callable[[], Choice], guess: float, rows: int
    ) -> Choice:
        """Where the settled sources are nearly all, the others can't make up the length. So each try plans all anew."""
        low, high, length, step = 0.0, math.inf, guess, _LENGTH_TOLERANCE * guess
        while high - low > _LENGTH_TOLERANCE * guess:
            self._plan_for(length, queues)
            low, high = (length, high) if self._layout.row_count(self._choice(length)) <= rows else (low, length)
            step *= 2
            length = low + step if high == math.inf else max(high - step, (low + high) / 2)
        self._plan_for(low, queues)
        choice = self._choice(low)
        is_packed = self._shape is not None and self._shape.packed
        if not is_packed or total(choice.counts) < rows or self._layout.row_count(choice) > rows:
            choice = choose()
        return dataclasses.replace(choice, amounts=self._quotas.at(self._length_of(choice)))

    def _length_of(self, choice: Choice) -> float:
        return total(self._table.sizes(choice)[self._quotas.rates > 0])

    def _use(self, overlap: OverlapPlan) -> None:
        """From now on. The queues are made anew when they are next needed."""
        self._overlap = overlap
        for name in ("_table", "_layout"):
            self.__dict__.pop(name, None)

    @cached_property
    def _table(self) -> QueueTable:
        amounts, entries = self._overlap.quotas.at(self._longest), {}
        _check_size(self._pool, amounts)
        for source in np.flatnonzero(amounts > 0).tolist():
            queue = self._overlap.queues.get(source) or self._queue(source)
            entries[source] = queue.beginning(float(amounts[source]))
        return QueueTable(self._pool, entries)

    @cached_property
    def _layout(self) -> RowLayout:
        return RowLayout(self._pool, self._table, self._seed, shuffle=self._shuffle, window=self._window)

    def _queue(self, source: int) -> SourceQueue:
        pool, own = self._pool, self._pool.pieces_of(source)
        seed = self._seed if self._shuffle and not pool.is_sorted(source) else None
        groups = None if pool.prefixes is None else pool.prefixes.tree.groups[own]
        sizes, entries_of = pool.piece_sizes[own], functools.partial(pool.entries_of, source)
        return SourceQueue(source, own.start, sizes, entries_of, pool.counts_of(source), seed, groups=groups)

    def _longest_whole(self, amounts: Amounts) -> float | None:
        """Texts are cut only where no rows are packed from whole pieces."""
        can_cut = self._pool.by != "examples" and (self._shape is None or self._shape.strategy == "concat")
        return _LARGE_SHARE * float(amounts.sum()) if can_cut else None

    def _choice(self, length: float, entries: int | None = None) -> Choice:
        quotas = self._overlap.quotas
        amounts = quotas.at(length)
        if (longest_whole := self._longest_whole(amounts)) is None:
            return self._table.choice(amounts, quotas.rates > 0, None, entries)
        by_source = np.full(len(amounts), longest_whole)
        by_source[self._overlap.settled] = 0  # their amounts say exactly what they take
        return self._table.choice(amounts, quotas.rates > 0, by_source)

    def _reaching(self, holds: Callable[[Choice], bool]) -> tuple[float, float]:
        """The last length for which something doesn't hold yet, and the first for which it does."""
        while not holds(self._choice(self._longest)):
            self._longest *= 1.5
            self._use(self._overlap)
        return boundary(lambda length: holds(self._choice(length)), self._longest)

    def _holding(self, tokens: int) -> Choice:
        return self._choice(self._reaching(lambda choice: self._table.tokens(choice) >= tokens)[1])

    def _holding_exactly(self, tokens: int) -> Choice:
        choice = self._holding(tokens)  # which may make the table anew
        return self._table.trimmed(choice, tokens, self._overlap.quotas.rates > 0)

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
            raise _TooFewRows(wanted)
        return choice

    def _filling(self, wanted: int) -> Choice:
        """A search between a choice that fits in the rows and one that doesn't."""
        length = self._reaching(lambda choice: self._layout.fewest_rows(choice) > wanted)[0]
        best, low, high, fixed = None, 0.0, math.inf, self._overlap.quotas.fixed.sum()
        for tried in range(4 * _TRIES):
            choice = self._choice(length)
            rows = self._layout.row_count(choice)
            if rows <= wanted:
                best, low = choice, length
                self._layout.keep_rows_of(choice)
                if high == math.inf or rows >= wanted * (1 - _SPARE_ROWS) or tried >= _TRIES:
                    break
            else:
                high = length
            aim = wanted * (1 - _SPARE_ROWS / 2 * (1 + tried))
            guess = (length + fixed) * aim / max(rows, 1) - fixed
            length = guess if low < guess < high else (low + high) / 2
        if best is None:
            raise _TooFewRows(wanted)
        return best if total(best.counts) >= wanted else self._of_entries(wanted)


def in_rows(drawn: Drawn, pool: PiecePool) -> Drawn:
    """With `concat`, the drawn text cut into rows. Other rows are made already, and a blend of examples has none."""
    manifest = pool.manifest
    if drawn.rows is not None or not isinstance(manifest, RowsManifest):
        return drawn
    pieces, packing, _ = pack_pieces(drawn.pieces, pool.contents.train.tokens, manifest, 0, TRAIN)
    if manifest.rows.loss_weights == "example":
        pieces = with_example_totals(pieces, only_whole=True)
    return dataclasses.replace(drawn, pieces=pieces, rows=packing.rows)


def _check_size(pool: PiecePool, amounts: Amounts) -> None:
    passes = pool.sizes.passes(amounts)
    remedy = "Set a length with --tokens or --steps, or bring the weights closer to the sources' sizes."
    if passes[most := int(passes.argmax())] > 1.1 * MOST_EPOCHS:
        raise VarprepError(
            f"this would pass over {pool.manifest.sources[most].name} about {passes[most]:,.0f} times, and the limit "
            f"is {MOST_EPOCHS:,}. {remedy}"
        )
    entries = int(passes @ pool.sizes.pieces)
    require_scratch(entries * _ENTRY_BYTES, f"a blend of {words.counted(entries, 'example')}", remedy)


class _TooFewRows(VarprepError):
    def __init__(self, rows: int) -> None:
        super().__init__(
            f"the sources whose amounts are in passes don't fit in {words.counted(rows, 'row')}. "
            "Lower their passes, or ask for a longer run."
        )
        self.rows = rows
