"""The record of a failed check: what is wrong, and where."""

import math
from collections.abc import Callable

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints
from varprep.base.frozen import frozen


@frozen
class Problem:
    check: str
    """One of the names that docs/reference/verify.md lists."""
    fault: str
    row: int | None = None
    """The row's number, counted through all splits."""
    shard: int | None = None
    """Its place among the shards of all splits. Given only where no row can be."""
    file: int | None = None
    """The record's place in `Manifest.inputs`."""
    line: int | None = None
    could_check: bool = True
    """False if the check couldn't run, so that nothing is known against the dataset."""


class UnreadableError(Exception):
    """A batch is so far from its declared form that no further check of it can run."""

    def __init__(self, check: str, fault: str, row: int = 0) -> None:
        super().__init__(check, fault, row)
        self.check, self.fault, self.row = check, fault, row


def first(bad: Bools) -> int | None:
    """The first bad entry. An entry that is a list is bad if any of it is."""
    return int(bad.argmax()) // math.prod(bad.shape[1:]) if bad.any() else None


def earliest(bad: Bools | Ints, rows: Ints) -> int | None:
    """Among the entries that a mask or an index chooses, the one in the lowest row."""
    chosen = large.where(np.asarray, bad) if bad.dtype == np.bool_ else bad
    return int(chosen[large.take(rows, chosen).argmin()]) if len(chosen) else None


def require(bad: Bools, check: str, fault: Callable[[int], str], rows: Ints | None = None) -> None:
    """Raise for the first bad entry. Entries are rows, unless `rows` gives the row of each."""
    if (index := first(bad)) is not None:
        raise UnreadableError(check, fault(index), index if rows is None else int(rows[index]))
