"""The table of pieces: where each one's tokens lie, and where it came from."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from varprep.base import hashes, large, large_tables
from varprep.base.arrays import Bools, Ints, ends_of, ramps, run_sums, span_indexes, starts_of, total
from varprep.base.frozen import frozen
from varprep.base.large_array import as_large_array, is_long
from varprep.model.ledger import Count
from varprep.model.segments import SEGMENT_DTYPES, Role, Segments
from varprep.model.sequences import Sequences

Span = tuple[Ints | int, Ints | int]
"""A start and a stop within each of some pieces."""
WINDOW_COLUMNS = ("context", "window_start", "window_stop")


def _column(dtype: str, default: int = 0) -> Any:
    return dataclasses.field(metadata={"dtype": np.dtype(dtype), "default": default})


@frozen
class Pieces:
    """One array entry for each piece. A column of one value is a broadcast view and takes no memory.

    A piece is an example, or what a cut or a split has left of one. Most are one segment of text, which the columns
    describe in full. Only the others list their `segments`.

    The table may be larger than memory. Its methods allow for that, and so does NumPy on its columns:

        long = pieces.filter(pieces.length > 100)
        by_length = long.sort(long.source, -long.length)
        for indexes, group in pieces.group_by(pieces.source, pieces.example): ...
    """

    length: Ints = _column("int32")
    """The number of its tokens. A pair's prompt counts once."""
    trained: Ints = _column("int32")
    """The number of its trained tokens. The first token of a piece is never trained."""
    offset: Ints = _column("int32")
    """Where its first token lies in the uncut example."""
    prompt: Ints = _column("int32")
    """The number of its tokens before the last answer."""
    context: Ints = _column("int32")
    """The number of its first tokens that it doesn't train, whatever their mask says, since another window does."""
    window_start: Ints = _column("int32")
    window_stop: Ints = _column("int32")
    """For one of a chat's windows, the span of the uncut example whose answers it trains. Otherwise both are 0."""
    plain: Ints = _column("int8", 1)
    """1 for plain text, which may be split, and 0 for every other kind."""
    label: Ints = _column("int8")
    """For a kind whose examples have a label, its number."""
    example_trained: Ints = _column("int32")
    """With `--loss-weights example`, the trained tokens in all the pieces of its example."""
    align: Ints = _column("int32")
    """Where phases differ in `--align`, that of its phase. Otherwise 0."""
    shared: Ints = _column("int32")
    """With `--share-prefixes`, how many leading tokens it reuses from earlier pieces of its row."""

    example: Ints = _column("int64")
    """The number of its example within its source."""
    sibling: Ints = _column("int32")
    """Its example's place among the examples of the same record, which have consecutive numbers."""
    source: Ints = _column("int32")
    """An index into `Manifest.sources`."""
    copy: Ints = _column("int32")
    """Which pass over its source drew it, from 0."""
    file: Ints = _column("int32")
    """An index into `Manifest.inputs`."""
    line: Ints = _column("int64")
    hash: Ints = _column("uint64")
    """A hash of the uncut example, by which other datasets know it."""
    full_length: Ints = _column("int32")
    """The length of its example before any cut."""
    packed_row: Ints = _column("int64")
    """In a run, the row that `pack` or `pad` gave it."""
    packed_piece: Ints = _column("int64")
    """In a run or a saved blend, its index in the table of pieces that the planner was given."""

    start: Ints = _column("int64")
    """The address of its first token in the split's `Tokens`."""
    first_segment: Ints = _column("int64")
    segment_count: Ints = _column("int32")
    """With `first_segment`, its entries in `segment_table`. 0 for one segment of text."""

    extras: pa.Table | None = None
    """The columns of `--keep`. Only examples have them."""
    segment_table: Mapping[str, Ints] | None = None
    """The columns of `Segments`. It never changes, so that `take` can share it and move no segment."""

    def __post_init__(self) -> None:
        if is_long(len(self)):
            for name in _DEFAULTS:
                object.__setattr__(self, name, as_large_array(getattr(self, name)))

    @classmethod
    def of(cls, length: Ints, extras: pa.Table | None = None, **columns: Ints | int) -> "Pieces":
        """Pieces of these lengths. A column may be one number; those left out take their default."""
        given = {**_DEFAULTS, **columns, "length": length}
        return cls(
            extras=extras,
            segment_table=None,
            **{name: _as_column(name, value, len(length)) for name, value in given.items()},
        )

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

    def chunks(self) -> Iterator[slice]:
        """Slices that cover the pieces in order, each with few enough pieces and segments for plain NumPy."""
        if not self.lists_segments:
            return large.chunks(len(self))
        ends = large.cumsum(large.compute(lambda count: count + 1, self.segment_count))
        return (pieces for pieces, _ in large.run_chunks(ends))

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
        filled: dict[str, Any] = {name: _as_column(name, value, len(self)) for name, value in columns.items()}
        return dataclasses.replace(self, **filled)

    def only(self, *names: str) -> "Pieces":
        """These columns, with the length, window and segments. The rest get defaults, so `take` has less to move."""
        columns = {name: getattr(self, name) for name in (*names, *WINDOW_COLUMNS, "first_segment", "segment_count")}
        return dataclasses.replace(Pieces.of(self.length, **columns), segment_table=self.segment_table)

    def with_extras(self, extras: pa.Table | None) -> "Pieces":
        return dataclasses.replace(self, extras=extras)

    def take(self, chosen: Ints | slice) -> "Pieces":
        """The pieces at these indexes. A slice gives views."""
        if isinstance(chosen, slice):
            extras = None if self.extras is None else self.extras[chosen]
            views = {name: getattr(self, name)[chosen] for name in _DEFAULTS}
            return Pieces(extras=extras, segment_table=self.segment_table, **views)
        extras = None if self.extras is None else large_tables.take(self.extras, chosen)
        if chosen.dtype == np.int32 and large.fits(8 * len(chosen)):
            chosen = chosen.astype(np.intp)  # or NumPy would do that for each column
        columns = {name: getattr(self, name) for name in _DEFAULTS}
        taken = {
            name: _as_column(name, column[0], len(chosen)) if large.is_uniform(column) else large.take(column, chosen)
            for name, column in columns.items()
        }
        taken["length"] = large.take(self.length, chosen)
        return Pieces(extras=extras, segment_table=self.segment_table, **taken)

    def filter(self, marks: Bools) -> "Pieces":
        """The marked pieces."""
        return self if marks.all() else self.take(large.where(np.asarray, marks))

    def sort(self, *keys: Ints) -> "Pieces":
        """In the stable order of these whole numbers: by the first key, then by the second, and so on."""
        return self.take(large.argsort(*keys))

    def group_by(self, *keys: Ints) -> Iterator[tuple[Ints, "Pieces"]]:
        """Sorted by the keys, a part at a time, with the part's indexes. Pieces with equal keys are in one part."""
        return ((indexes, self.take(indexes)) for indexes in large.groups(*keys)) if len(self) else iter(())

    def compute(self, function: Callable[["Pieces"], Ints]) -> Ints:
        """A new column. `function` is given a part of the table at a time, in order, and may use any of NumPy."""
        return as_large_array(large.concatenate(function(self[chunk]) for chunk in self.chunks()))

    def new_column(self, dtype: DTypeLike = np.int64) -> Ints:
        """A column of zeros, to be written to."""
        return as_large_array(large.zeros(len(self), dtype))

    def indexes(self) -> Ints:
        """0, 1, 2 and so on."""
        return as_large_array(large.arange(len(self)))

    def patch(self, chosen: Ints, changed: "Pieces") -> "Pieces":
        """These pieces, with those at `chosen` replaced. Columns that don't change are shared."""
        table, columns = self.segment_table, {}
        if changed.segment_table is not None and changed.segment_table is not table:
            both = Pieces.join([self.only(), changed.only()])
            table, columns["first_segment"] = both.segment_table, large.copy(both.first_segment[: len(self)])
            changed = changed.replace(first_segment=both.first_segment[len(self) :])
        for name in _DEFAULTS:
            values = columns.get(name, getattr(self, name))
            if large.total(np.not_equal, large.take(values, chosen), getattr(changed, name)):
                columns[name] = large.copy(values)
                large.put(columns[name], chosen, getattr(changed, name))
        return dataclasses.replace(self.replace(**columns), segment_table=table)

    def map(self, function: Callable[["Pieces"], "Pieces"]) -> "Pieces":
        """`function(self)`, a chunk at a time. If it gives every chunk back as it was, nothing is copied."""
        growing = None
        for chunk in self.chunks():
            changed = function(given := self[chunk])
            if growing is None and changed is not given:
                growing = GrowingPieces()
                if chunk.start:
                    growing.append(self[: chunk.start])
            if growing is not None:
                growing.append(changed)
        return self if growing is None else growing.finish()

    @property
    def is_window(self) -> Bools:
        return np.asarray(self.window_stop > 0)

    @property
    def is_one_of_several(self) -> Bools:
        """Whether other pieces may train the rest of each one's example, as for split text and windows."""
        return np.asarray(((self.plain != 0) & (self.length < self.full_length)) | self.is_window)

    @property
    def lists_segments(self) -> bool:
        """Whether any piece is more than one segment of text."""
        return self.segment_table is not None and _any(self.segment_count)

    def _may_have(self, column: str, usual: int) -> bool:
        """False if no segment has another value than the usual one in this column."""
        if self.segment_table is None:
            return False
        values = self.segment_table[column]
        return not (large.is_uniform(values) and values[0] == usual) and _any(self.segment_count)

    @property
    def has_images(self) -> bool:
        return self._may_have("image", 0) and any(self.only()[c].listed_segments().has_images for c in self.chunks())

    @property
    def image_tokens(self) -> Ints:
        """How many of each piece's tokens stand for images."""
        if not self._may_have("image", 0):
            return np.broadcast_to(np.int64(0), len(self))
        return self.only().compute(lambda p: run_sums(p.segments.length * (p.segments.image != 0), p.segments.counts))

    def image_hashes(self) -> Ints:
        """A hash of each piece's images, or 0. An example's `hash` is this plus the hash of its ids."""
        if not self._may_have("image", 0):
            return np.broadcast_to(np.uint64(0), len(self))
        return self.only().compute(lambda some: some.listed_segments().image_hashes())

    def listed_segments(self) -> Segments:
        """The segments that are listed, so none for a piece that is one segment of text."""
        counts, table = self.segment_count, self.segment_table
        if table is None or not _any(counts):
            return Segments.of(counts, np.zeros(0, np.int32))
        chosen = span_indexes(self.first_segment, counts)
        columns = {name: c[0] if large.is_uniform(c) else c[chosen] for name, c in table.items() if name != "length"}
        return Segments.of(counts, table["length"][chosen], **columns)

    @cached_property
    def segments(self) -> Segments:
        """The segments of every piece, in memory. Of a large table, ask a chunk at a time."""
        listed = self.listed_segments()
        if not len(listed):
            return Segments.whole(self.length)
        if not len(simple := np.flatnonzero(listed.counts == 0)):
            return listed
        places, added = listed.firsts[simple], Segments.whole(self.length[simple]).columns
        columns = {name: np.insert(values, places, added[name]) for name, values in listed.columns.items()}
        return Segments.of(np.maximum(listed.counts, 1), **columns)

    def with_segments(self, segments: Segments) -> "Pieces":
        """With these segments, which add up to each piece's length. A piece may have none if it is plain text."""
        counts, columns = segments.counts, segments.columns
        if (is_simple := segments.repeated(counts == 1) & (segments.role == Role.TEXT)).any():
            counts = run_sums(~is_simple, counts)
            columns = Segments.of(counts, **{name: values[~is_simple] for name, values in columns.items()}).columns
        if not counts.any():
            return dataclasses.replace(self.replace(first_segment=0, segment_count=0), segment_table=None)
        listed = self.replace(first_segment=starts_of(counts), segment_count=counts)
        return dataclasses.replace(listed, segment_table=columns)

    def without_roles(self) -> "Pieces":
        """As rows hold them: only where a piece was cut, forks or has an image, does it list any segment."""
        if not self.lists_segments:
            return self
        return self.map(lambda some: some.with_segments(some.segments.without_roles()))

    def keep(self, *spans: Span) -> "Pieces":
        """Only these spans of each piece, which are in rising order, and only whole images.

        `trained` is then out of date: call the kind's `recount`.
        """
        starts, stops = (
            np.stack([np.minimum(edge, self.length) for edge in edges], axis=1) for edges in zip(*spans, strict=True)
        )
        stops = np.maximum(starts, stops)
        if self._may_have("image", 0):
            starts, stops = self.segments.shrink_to_whole_images(starts, stops)
        prompt, context = (
            np.clip(first[:, None] - starts, 0, stops - starts).sum(axis=1) if _any(first) else 0
            for first in (self.prompt, self.context)
        )
        shorter = self.replace(length=(stops - starts).sum(axis=1), prompt=prompt, context=context)
        gap = skip = starts[:, 0]
        if len(spans) > 1 or self.lists_segments:
            segments, gap, skip = self.segments.keep(starts, stops)
            shorter = shorter.with_segments(segments)
        return shorter.replace(offset=self.offset + gap, start=self.start + skip)

    def without(self, *spans: Span) -> "Pieces":
        """The opposite of `keep`."""
        edges: list[Ints | int] = [0, *(edge for span in spans for edge in span), self.length]
        return self.keep(*zip(edges[0::2], edges[1::2], strict=True))

    def extended(self, lengths: Ints) -> "Pieces":
        """Longer, by the tokens that are stored right after each piece and follow it in its example."""
        if not self.lists_segments:
            return self.replace(length=lengths)
        grown = np.array(self.segments.length)
        grown[ends_of(self.segments.counts) - 1] += lengths - self.length
        return self.replace(length=lengths).with_segments(self.segments.replace(length=grown))

    def last_span(self) -> tuple[Ints, Ints]:
        """Where each piece's tokens start and stop in the uncut example, from its last gap on."""
        if not self._may_have("gap", 0):
            return self.offset, self.offset + self.length
        stretches = self.segments.merged_between_cuts()
        last = ends_of(stretches.counts) - 1
        start = (self.offset + stretches.offsets[last]).astype(np.int32)
        return start, start + stretches.length[last]

    @cached_property
    def sequences(self) -> Sequences:
        """What the model sees of these pieces. Of a large table, ask a chunk at a time."""
        return Sequences.of(self.segments) if self._may_have("parent", 1) else Sequences.single(self.length)

    @property
    def longest_sequence(self) -> Ints:
        """Each piece's length, or for a pair that of its longer side."""
        return self._over_sequences(np.maximum)

    @property
    def sequence_tokens(self) -> Ints:
        """The tokens of all of each piece's sequences, so with a pair's prompt twice."""
        return self._over_sequences(np.add)

    def _over_sequences(self, reduce: np.ufunc) -> Ints:
        if not self._may_have("parent", 1):
            return self.length
        return self.only().compute(lambda p: p.sequences.by_example(p.sequences.lengths, reduce).astype(np.int32))

    def fork_hashes(self) -> Ints:
        """A hash of how each piece's tokens divide into sequences."""
        sequences = self.sequences
        each = hashes.of_columns(ramps(sequences.counts), sequences.shared, sequences.own)
        return sequences.by_example(each)

    def cut_hashes(self) -> Ints:
        """A hash of which tokens of its example each piece holds, and of where it forks."""
        numbers = hashes.of_columns(self.offset, self.length) + self.context.astype(np.uint64)
        if self.lists_segments:
            listed = self.without_roles().listed_segments()
            each = hashes.of_columns(ramps(listed.counts), listed.length, listed.gap, listed.parent)
            numbers += run_sums(each.view(np.int64), listed.counts).view(np.uint64)
        return numbers

    def spans(self) -> tuple[Ints, Ints]:
        """The address and length of every stretch of stored tokens that makes up these pieces, in order."""
        if not self._may_have("skip", 0):
            return self.start, self.length

        def of(some: Pieces) -> tuple[Ints, Ints]:
            stretches = some.segments.merged_between_cuts()
            is_filled = stretches.length > 0
            return (stretches.repeated(some.start) + stretches.addresses)[is_filled], stretches.length[is_filled]

        starts, lengths = large.concatenate_all(of(self.only("start")[chunk]) for chunk in self.chunks())
        return starts, lengths

    def with_addresses_shifted(self, distance: int) -> "Pieces":
        """These pieces, once all the addresses of their tokens have risen by this much."""
        return self.replace(start=large.compute(lambda start: start + distance, self.start)) if distance else self

    def gathered_at(self, start: Ints) -> "Pieces":
        """These pieces, once their tokens have been gathered to these addresses."""
        return self.replace(start=start).with_skips(0)

    def with_skips(self, skip: Ints | int) -> "Pieces":
        """With this `skip` column in its `segment_table`."""
        if (table := self.segment_table) is None:
            return self
        skips = np.broadcast_to(np.int32(skip), len(table["skip"])) if isinstance(skip, int) else skip
        return dataclasses.replace(self, segment_table={**table, "skip": skips})

    def with_own_segments(self) -> "Pieces":
        """With a `segment_table` that lists just the segments of these pieces, in order."""
        return self if self.segment_table is None else Pieces.join([self, self[:0]])

    def __reduce__(self) -> tuple[Any, ...]:
        """A task takes along only its own segments, and one value of a column that has no other."""
        own = self.with_own_segments()
        columns = {name: getattr(own, name) for name in _DEFAULTS}
        short = {name: column[0] if large.is_uniform(column) else column for name, column in columns.items()}
        listed = own.listed_segments().columns if own.lists_segments else None
        return _unpickled, (len(self), short, own.extras, listed)


def _unpickled(count: int, columns: dict[str, Any], extras: pa.Table | None, table: dict[str, Ints] | None) -> Pieces:
    filled = {name: _as_column(name, value, count) for name, value in columns.items()}
    compact = table and Segments.of(filled["segment_count"], **table).columns
    return Pieces(extras=extras, segment_table=compact, **filled)


_FIELDS = [field for field in dataclasses.fields(Pieces) if field.metadata]
DTYPES = {field.name: field.metadata["dtype"] for field in _FIELDS}
_DEFAULTS = {field.name: field.metadata["default"] for field in _FIELDS}


class GrowingPieces:
    """A table that is built from front to back. Its large columns go to scratch files as they come."""

    def __init__(self) -> None:
        self._columns = {name: large.Growing() for name in _DEFAULTS}
        self._extras = large_tables.GrowingTable()
        self._segments = {name: large.Growing() for name in SEGMENT_DTYPES}
        self._latest: Pieces | None = None
        """The last table given. It is appended only when another follows, so a single table is never copied."""
        self._is_alone = True

    def append(self, pieces: Pieces) -> None:
        if self._latest is not None:
            self._is_alone = False
            self._add(self._latest)
        self._latest = pieces

    def _add(self, pieces: Pieces) -> None:
        pieces = pieces.replace(first_segment=self._add_segments(pieces))
        for name, column in self._columns.items():
            column.append(getattr(pieces, name))
        if pieces.extras is not None:
            self._extras.append(pieces.extras)

    def _add_segments(self, pieces: Pieces) -> Ints | int:
        """Gives where each piece's segments now begin."""
        if not pieces.lists_segments:
            return 0
        firsts = large.cumsum(pieces.segment_count, before=True)
        firsts += len(self._segments["length"])
        for chunk in pieces.chunks():
            for name, values in pieces.only()[chunk].listed_segments().columns.items():
                self._segments[name].append(values)
        return firsts

    def finish(self) -> Pieces:
        """The tables end to end, of which there was at least one. It can be called once."""
        latest, self._latest = self._latest, None
        assert latest is not None
        if self._is_alone:
            return latest
        self._add(latest)
        table = {name: c.finish() for name, c in self._segments.items()} if len(self._segments["length"]) else None
        columns = {name: column.finish() for name, column in self._columns.items()}
        return Pieces(extras=self._extras.finish(), segment_table=table, **columns)


def _as_column(name: str, value: Any, count: int) -> Ints:
    needs_cast = isinstance(value, np.ndarray) and value.ndim and value.dtype != DTYPES[name]
    array = large.copy(value, DTYPES[name]) if needs_cast else np.asarray(value, DTYPES[name])
    return array if array.ndim else np.ndarray((count,), array.dtype, array.tobytes(), strides=(0,))


def _any(column: Ints) -> bool:
    return bool(column[0] if large.is_uniform(column) else column.any())
