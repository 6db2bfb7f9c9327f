"""Each full epoch of a run holds every piece once, and a piece is the same in all of them."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints
from varprep.model.manifest import RunShape
from varprep.verification.found import Visits
from varprep.verification.problems import Problem, first


class Epochs:
    """Takes a run's pieces in stored order. It holds a digest of each, and a mark for each in the open epochs."""

    def __init__(self, run: RunShape, pieces: int) -> None:
        self._run, self._pieces = run, pieces
        self._digests, self._known = large.zeros(pieces, np.uint64), large.zeros(pieces, bool)
        self._marks, self._closed = np.zeros(0, bool), 0
        """The marks of epoch `_closed` and those after it, end to end."""
        self._visited = 0

    def add(self, visits: Visits) -> Problem | None:
        def problem(index: int, fault: str) -> Problem:
            return Problem("epochs", fault.format(visits.epochs[index]), int(visits.rows[index]))

        pieces, places = visits.pieces, self._visited + np.arange(len(visits.pieces))
        self._visited += len(pieces)
        if (index := first(pieces >= self._pieces)) is not None:
            return problem(index, f"a piece is not among the {self._pieces:,} of an epoch")
        # Two epochs may share the steps around their seam, but never three.
        if (index := first((visits.epochs < 0) | (visits.epochs > places // self._pieces + 1))) is not None:
            return problem(index, "epoch {} can't have begun here")
        keys = (visits.epochs.astype(np.int64) - self._closed) * self._pieces + pieces
        if (missing := (int(keys.max()) // self._pieces + 1) * self._pieces - len(self._marks)) > 0:
            self._marks = large.concatenate([self._marks, large.zeros(missing, bool)])
        again = keys < 0 if keys.min() < 0 else self._marks[keys] | ~_is_first(keys)
        if (index := first(again)) is not None:
            return problem(index, "epoch {} holds one of its pieces a second time")
        if self._run.order == "keep" and (index := first(keys + self._closed * self._pieces != places)) is not None:
            return problem(index, "it is out of the order that the run promises to keep")
        self._marks[keys] = True

        new = np.flatnonzero(~self._known[pieces])
        new = new[_is_first(pieces[new])]
        self._digests[pieces[new]], self._known[pieces[new]] = visits.digests[new], True
        if (index := first(self._digests[pieces] != visits.digests)) is not None:
            return problem(index, "a piece of epoch {} has other ids, labels or origins than in another epoch")
        self._close(self._visited // self._pieces - self._closed)
        return None

    def _close(self, most: int) -> None:
        while most > 0 and len(self._marks) and self._marks[: self._pieces].all():
            self._marks, self._closed, most = self._marks[self._pieces :], self._closed + 1, most - 1

    def finish(self) -> Problem | None:
        if self._closed == self._run.full_epochs and len(self._marks) <= self._pieces:
            return None
        if self._closed > self._run.full_epochs:
            return Problem("epochs", f"the run has {self._closed:,} full epochs, not {self._run.full_epochs:,}")
        held = np.count_nonzero(self._marks[: self._pieces])
        return Problem("epochs", f"epoch {self._closed:,} holds {held:,} of the {self._pieces:,} pieces")


def _is_first(values: Ints) -> Bools:
    """Whether each value differs from all before it. Nearly always they all do, and a plain sort shows that."""
    if np.diff(np.sort(values)).all():
        return np.ones(len(values), bool)
    firsts = np.zeros(len(values), bool)
    firsts[np.unique(values, return_index=True)[1]] = True
    return firsts
