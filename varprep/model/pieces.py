"""The table of pieces: where each one's tokens lie, and where it came from."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from varprep.base import large, large_tables
from varprep.base.arrays import Bools, Ints, total
from varprep.model.ledger import Count

TURNS = "_turns"
"""The column of `Pieces.extras` that lists where each assistant turn ends in the uncut example.

With `--train-on all` the labels don't show where an answer starts, so it lists those places too, negated.
"""

PLACE = ("start", "head", "skip", "tail", "tail_skip")
"""With `length`, the columns that say where a piece's tokens lie."""

_Item = TypeVar("_Item")


def _column(dtype: str, default: int = 0) -> Any:
    return dataclasses.field(metadata={"dtype": np.dtype(dtype), "default": default})


@dataclass(frozen=True)
class Pieces:
    """One array entry for each piece. A column of one value is a broadcast view and takes no memory.

    A piece is up to three spans of its uncut example: the `head` (a BOS that outlived a cut on the left), the body,
    which begins at `offset`, and the `tail` (a pair's rejected answer), which begins at `tail_offset`.
    """

    length: Ints = _column("int32")
    """The number of its tokens. A pair's prompt counts once."""
    trained: Ints = _column("int32")
    """The number of its trained tokens. The first token of a piece is never trained."""
    head: Ints = _column("int32")
    offset: Ints = _column("int32")
    tail: Ints = _column("int32")
    tail_offset: Ints = _column("int32")
    prompt: Ints = _column("int32")
    """The number of its tokens before the last answer."""
    plain: Ints = _column("int8", 1)
    """1 for text, which may be split; 0 for a supervised example."""
    label: Ints = _column("int8")
    example_trained: Ints = _column("int32")
    """With `--loss-weights example`, the trained tokens in all the pieces of its example."""
    align: Ints = _column("int32")
    """Where phases differ in `--align`, that of its phase. Otherwise 0."""

    example: Ints = _column("int64")
    sibling: Ints = _column("int32")
    """With `--train-on each`, how many examples of the same chat come before its own. They are numbered in a row."""
    source: Ints = _column("int32")
    copy: Ints = _column("int32")
    file: Ints = _column("int32")
    line: Ints = _column("int64")
    hash: Ints = _column("uint64")
    full_length: Ints = _column("int32")
    packed_row: Ints = _column("int64")
    """In a run, the row that `pack` or `pad` gave it."""
    packed_piece: Ints = _column("int64")
    """In a run or a saved blend, its place among the pieces that those were planned from."""

    start: Ints = _column("int64")
    """The address of its first token in the split's `Tokens`."""
    skip: Ints = _column("int32")
    """Stored tokens to pass over between head and body."""
    tail_skip: Ints = _column("int32")
    """Stored tokens to pass over between body and tail."""

    extras: pa.Table | None = None
    """Kept columns and `TURNS`. Only examples have them."""

    @classmethod
    def of(cls, length: Ints, extras: pa.Table | None = None, **columns: Ints | int) -> "Pieces":
        """Pieces of these lengths. A column may be one number; those left out take their default."""
        given = {**_DEFAULTS, **columns, "length": length}
        return cls(extras=extras, **{name: _filled(name, value, len(length)) for name, value in given.items()})

    @classmethod
    def join(cls, tables: Iterable["Pieces"]) -> "Pieces":
        """At least one table. They are drawn one at a time, so a generator's need not fit in memory together."""
        growing = GrowingPieces()
        for table in tables:
            growing.append(table)
        return growing.finish()

    def __len__(self) -> int:
        return len(self.length)

    def __getitem__(self, chunk: slice) -> "Pieces":
        """So that the functions of `large` take pieces as they take arrays."""
        return self if chunk == slice(0, len(self)) else self.take(chunk)

    def count(self, chosen: Bools | Ints | slice = slice(None)) -> Count:
        return sum(self.counts(chosen).values(), Count())

    def counts(self, chosen: Bools | Ints | slice = slice(None)) -> dict[int, Count]:
        """The count of the chosen pieces of each source that has any. An index may occur several times."""
        columns = self.source, self.length, self.trained
        if isinstance(chosen, slice):
            parts = large.each(*(column[chosen] for column in columns))
        elif chosen.dtype == np.bool_:
            parts = (tuple(column[marks] for column in some) for marks, *some in large.each(chosen, *columns))
        else:
            parts = (tuple(column[some] for column in columns) for (some,) in large.each(chosen))
        found: dict[int, Count] = {}
        for source, length, trained in (part for part in parts if len(part[0])):
            if large.is_uniform(self.source):
                sums = {int(source[0]): Count(len(length), total(length), total(trained))}
            else:
                table = np.stack([np.bincount(source, weights) for weights in (None, length, trained)], axis=1)
                sums = {number: Count(*row) for number, row in enumerate(table.astype(int).tolist()) if row[0]}
            found |= {number: found.get(number, Count()) + count for number, count in sums.items()}
        return found

    def replace(self, **columns: Ints | int) -> "Pieces":
        filled: dict[str, Any] = {name: _filled(name, value, len(self)) for name, value in columns.items()}
        return dataclasses.replace(self, **filled)

    def only(self, *names: str) -> "Pieces":
        """With the default in every other column but `length`, so that `take` has less to move."""
        return Pieces.of(self.length, **{name: getattr(self, name) for name in names})

    def with_extras(self, extras: pa.Table | None) -> "Pieces":
        return dataclasses.replace(self, extras=extras)

    def take(self, chosen: Ints | slice) -> "Pieces":
        """The pieces at these indexes. A slice gives views."""
        if isinstance(chosen, slice):
            extras = None if self.extras is None else self.extras[chosen]
            return Pieces(extras=extras, **{name: getattr(self, name)[chosen] for name in _DEFAULTS})
        extras = None if self.extras is None else large_tables.take(self.extras, chosen)
        if chosen.dtype == np.int32 and large.fits(8 * len(chosen)):
            chosen = chosen.astype(np.intp)  # or NumPy would do that for each column
        columns = {name: getattr(self, name) for name in _DEFAULTS if name != "length"}
        taken = {name: c[0] if large.is_uniform(c) else large.take(c, chosen) for name, c in columns.items()}
        return Pieces.of(large.take(self.length, chosen), extras, **taken)

    def patch(self, chosen: Ints, changed: "Pieces") -> "Pieces":
        """These pieces, with those at `chosen` replaced. Columns that don't change are shared."""
        columns = {}
        for name in _DEFAULTS:
            if not np.array_equal(getattr(self, name)[chosen], getattr(changed, name)):
                columns[name] = large.copy(getattr(self, name))
                columns[name][chosen] = getattr(changed, name)
        return self.replace(**columns)

    def changed_by(self, function: Callable[["Pieces"], "Pieces"]) -> "Pieces":
        """`function(self)`, a chunk at a time. If it gives every chunk back as it was, nothing is copied."""
        growing = None
        for chunk in large.chunks(len(self)):
            changed = function(given := self[chunk])
            if growing is None and changed is not given:
                growing = GrowingPieces()
                if chunk.start:
                    growing.append(self[: chunk.start])
            if growing is not None:
                growing.append(changed)
        return self if growing is None else growing.finish()

    @property
    def room(self) -> Ints:
        """The width that each piece needs: its length, or for a pair that of its longer side."""
        if not _any(self.tail):
            return self.length
        return large.compute(lambda some: np.maximum(some.length - some.tail, some.prompt + some.tail), self)

    def spans(self) -> tuple[Ints, Ints]:
        """The address and length of every stretch of stored tokens that makes up these pieces, in order."""
        if not (_any(self.skip) or _any(self.tail_skip)):
            return self.start, self.length
        starts, lengths = large.compute_all(Pieces._three_spans, self)
        return starts, lengths

    def _three_spans(self) -> tuple[Ints, Ints]:
        body, body_start = self.length - self.head - self.tail, self.start + self.head + self.skip
        starts = np.stack([self.start, body_start, body_start + body + self.tail_skip], axis=1).ravel()
        lengths = np.stack([self.head, body, self.tail], axis=1).ravel()
        return starts[lengths > 0], lengths[lengths > 0]

    def shifted(self, distance: int) -> "Pieces":
        """These pieces, once all the addresses of their tokens have risen by this much."""
        return self.replace(start=large.compute(lambda start: start + distance, self.start)) if distance else self

    def moved(self, start: Ints) -> "Pieces":
        """These pieces, once their tokens have been gathered to these addresses."""
        return self.replace(start=start, skip=0, tail_skip=0)


_FIELDS = [field for field in dataclasses.fields(Pieces) if field.metadata]
DTYPES = {field.name: field.metadata["dtype"] for field in _FIELDS}
_DEFAULTS = {field.name: field.metadata["default"] for field in _FIELDS}


class GrowingPieces:
    """A table that is built from front to back. Its large columns go to scratch files as they come."""

    def __init__(self) -> None:
        self._columns = {name: large.Growing() for name in _DEFAULTS}
        self._extras = large_tables.GrowingTable()
        self._latest: Pieces | None = None
        """The last table given. It is appended only when another follows, so a single table is never copied."""
        self._is_alone = True

    def append(self, pieces: Pieces) -> None:
        if self._latest is not None:
            self._is_alone = False
            self._add(self._latest)
        self._latest = pieces

    def _add(self, pieces: Pieces) -> None:
        for name, column in self._columns.items():
            column.append(getattr(pieces, name))
        if pieces.extras is not None:
            self._extras.append(pieces.extras)

    def finish(self) -> Pieces:
        """The tables end to end, of which there was at least one. It can be called once."""
        latest, self._latest = self._latest, None
        assert latest is not None
        if self._is_alone:
            return latest
        self._add(latest)
        return Pieces(extras=self._extras.finish(), **{name: c.finish() for name, c in self._columns.items()})


def drain(items: list[_Item]) -> Iterator[_Item]:
    """The items in order, each taken out of the list."""
    items.reverse()
    while items:
        yield items.pop()


def _filled(name: str, value: Any, count: int) -> Ints:
    needs_cast = isinstance(value, np.ndarray) and value.ndim and value.dtype != DTYPES[name]
    array = large.copy(value, DTYPES[name]) if needs_cast else np.asarray(value, DTYPES[name])
    return array if array.ndim else np.ndarray((count,), array.dtype, array.tobytes(), strides=(0,))


def _any(column: Ints) -> bool:
    return bool(column[0] if large.is_uniform(column) else column.any())
