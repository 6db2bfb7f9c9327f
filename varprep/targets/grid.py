"""Where sequences lie in rows, and the arrays that follow from that alone."""

from functools import cached_property

import numpy as np

from varprep.base.arrays import (
    Ints,
    copy_spans,
    ends_of,
    ramps,
    round_up,
    run_sums,
    span_indexes,
    starts_of,
    take_spans,
    total,
)
from varprep.base.frozen import frozen
from varprep.model.sequences import Sequences

_LITTLE_PADDING = 0.02  # under this share, filling the padding cell by cell is quicker than filling all rows


@frozen
class Grid:
    """Rows of these `widths`, each holding `counts` sequences and then padding. Its arrays run through all the rows.

    With `--align`, each sequence is followed by a gap. A gap is padding, but positions and lengths count it in.
    """

    lengths: Ints
    counts: Ints
    widths: Ints
    align: Ints | int = 1
    shared: Ints | None = None
    """In trees, the tokens that each sequence shares with the one before it. `lengths` leaves those out."""

    @cached_property
    def _lengths_with_gaps(self) -> Ints:
        return round_up(self.lengths, self.align)

    @cached_property
    def padding(self) -> Ints:
        """What each row has left after its last sequence and that one's gap."""
        return np.asarray(self.widths - run_sums(self._lengths_with_gaps, self.counts))

    @cached_property
    def starts(self) -> Ints:
        """The first cell of each sequence."""
        return np.asarray(starts_of(self._lengths_with_gaps) + np.repeat(starts_of(self.padding), self.counts))

    @cached_property
    def parts(self) -> Ints:
        """Row after row, the length of each sequence with its gap, and then of the padding, which may be 0."""
        return np.insert(self._lengths_with_gaps.astype(np.int64), ends_of(self.counts), self.padding)

    @cached_property
    def _is_full(self) -> bool:
        return total(self.lengths) == total(self.widths)

    @cached_property
    def _filled_spans(self) -> tuple[Ints, Ints]:
        """The start and length of each stretch of tokens. Sequences with no padding between them are one stretch."""
        firsts = np.flatnonzero(self.starts != np.append(-1, (self.starts + self.lengths)[:-1]))
        return self.starts[firsts], np.add.reduceat(self.lengths, firsts, dtype=np.int64)

    def spread(self, values: Ints, padding: int, dtype: str) -> Ints:
        """A new array with a value for each token in its cell, and `padding` in the others."""
        if self._is_full:
            return values.astype(dtype)
        cells, (starts, lengths) = np.empty((total(self.widths), *values.shape[1:]), dtype), self._filled_spans
        if len(cells) - len(values) < _LITTLE_PADDING * len(cells):
            stops = np.append(0, starts + lengths)
            cells[span_indexes(stops, np.append(starts, len(cells)) - stops)] = padding
        else:
            cells.fill(padding)
        copy_spans(values, starts_of(lengths), lengths, cells, starts)
        return cells

    def collect(self, cells: Ints) -> Ints:
        """The inverse of `spread`. Where there is no padding, it gives `cells` itself."""
        return cells if self._is_full else take_spans(cells, *self._filled_spans)

    def repeat(self, values: Ints, padding: int) -> Ints:
        """A value for each sequence in all the cells of its tokens, and `padding` in the others."""
        edges = np.stack([self.starts, self.starts + self.lengths], axis=1).ravel()
        padding_and_values = np.full(len(edges) + 1, padding, values.dtype)
        padding_and_values[1::2] = values
        return np.repeat(padding_and_values, np.diff(edges, prepend=0, append=total(self.widths)))

    @cached_property
    def _first_positions(self) -> Ints:
        """One for each of `parts`."""
        if self.shared is None:
            return np.zeros(len(self.parts), np.int64)
        return np.insert(self.shared.astype(np.int64), ends_of(self.counts), 0)

    def positions(self) -> Ints:
        """Position ids, which restart for every sequence and for the padding."""
        ramp = np.arange((self._first_positions + self.parts).max(), dtype=np.int32)
        return take_spans(ramp, self._first_positions, self.parts)

    def subtree_ends(self) -> Ints:
        """Counted within each row."""
        ends = Sequences(self.counts + 1, self._first_positions, self.parts).subtree_ends()
        ends -= np.repeat(starts_of(self.widths).astype(np.int32), self.widths)
        return ends

    def sequence_numbers(self) -> Ints:
        """1 in a row's first sequence, 2 in its second, and so on; 0 in the padding."""
        if len(self.lengths) == len(self.counts) == np.count_nonzero(self.counts):  # as in padded rows
            runs = np.stack([self._lengths_with_gaps, self.widths - self._lengths_with_gaps], axis=1).ravel()
            return np.repeat(np.tile(np.array([1, 0], np.int32), len(self.counts)), runs)
        numbers = np.insert((ramps(self.counts) + 1).astype(np.int32), ends_of(self.counts), 0)
        return np.repeat(numbers, self.parts)
