"""Rows that share prefixes, read by one rule: a token's ancestor at some position is the last token that has it."""

import numpy as np

from varprep.base.arrays import Ints, ramps, total
from varprep.plan.key_sort import stable_order
from varprep.verification.checked_batch import CellLayout


class RowTrees:
    def __init__(self, layout: CellLayout) -> None:
        self._layout, self._count = layout, total(layout.widths)
        firsts = np.zeros(len(layout.boundaries), np.int64)
        firsts[np.searchsorted(layout.boundaries, layout.starts)] = layout.shared
        lengths = np.diff(layout.boundaries, append=self._count)
        self._positions = ramps(lengths) + np.repeat(firsts, lengths)
        self._by_position = stable_order(self._positions)
        self._keys = self._positions[self._by_position] * self._count + self._by_position

    def _ancestors(self, cells: Ints, positions: Ints) -> Ints:
        return np.asarray(self._by_position[np.searchsorted(self._keys, positions * self._count + cells, "right") - 1])

    def parents(self) -> Ints:
        """For each cell, the one before it in its sequence, or -1."""
        parents, forks = np.arange(self._count) - 1, self._layout.boundaries
        parents[forks] = np.where(self._positions[forks] > 0, self._ancestors(forks, self._positions[forks] - 1), -1)
        return parents

    def shared_cells(self) -> Ints:
        """The cells that hold the shared tokens of each sequence, end to end."""
        shared = np.asarray(self._layout.shared)
        return self._ancestors(np.repeat(self._layout.starts, shared), ramps(shared))
