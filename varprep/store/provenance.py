"""Provenance as Arrow: one entry for each stored piece, the same in a folder and in a pipe."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow, large
from varprep.base.arrays import Ints, run_sums, starts_of
from varprep.model.contents import Batch, PlacedPieces, RowSplit, Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest
from varprep.model.pieces import WINDOW_COLUMNS, GrowingPieces, Pieces
from varprep.model.tokens import Tokens
from varprep.plan.rows import Rows
from varprep.store import old_formats, segment_column
from varprep.store.listed_files import ListedFile, damage_error

_ALWAYS = ("example", "source", "copy", "file", "line", "hash", "full_length", "offset", "length", "trained")
_OF_SEGMENTS = ("length", "offset", "full_length", "prompt", "plain", "shared", *WINDOW_COLUMNS)
"""The columns that it takes to tell what a piece holds of its example, and where that lies in a row."""
_OFTEN_UNIFORM = ("source", "copy", "file", "offset", "plain")


def piece_columns(manifest: Manifest) -> tuple[str, ...]:
    is_blend = manifest.is_weighted and not manifest.is_undrawn
    return (*_ALWAYS, *manifest.piece_columns, *(("packed_row", "packed_piece") if manifest.run or is_blend else ()))


def columns_of(batch: Batch, manifest: Manifest, names: Sequence[str]) -> dict[str, pa.Array]:
    """Each piece's row, and these of its own columns."""
    by_row: dict[str, Ints] = {
        "row": batch.first_row + np.arange(len(batch), dtype=np.int64),
        "epoch": batch.epochs.astype(np.int32),
    }
    if manifest.rows:
        by_row["width"] = batch.widths.astype(np.int32)
    columns = {name: arrow.flat(np.repeat(values, np.maximum(batch.counts, 1))) for name, values in by_row.items()}
    return columns | {name: column_of(batch, getattr(batch.pieces, name)) for name in names}


def column_of(batch: Batch, values: Ints) -> pa.Array:
    """A value for each piece. A row that is all padding gets an entry of zeros, which its length tells from a piece."""
    empty = np.flatnonzero(batch.counts == 0)
    return arrow.flat(np.insert(values, starts_of(batch.counts)[empty], 0) if len(empty) else values)


def segments_of(batch: Batch, pieces: Pieces, fields: Sequence[str]) -> pa.Array:
    segments = pieces.listed_segments()
    return segment_column.to_arrow(segments, fields, arrow.numbers(column_of(batch, segments.counts)))


def with_segments(pieces: Pieces, entries: pa.RecordBatch, manifest: Manifest) -> Pieces:
    """The pieces of these entries of a provenance or a plan, with the segments that those list."""
    if manifest.format_version < 3:
        return old_formats.with_segments(pieces, entries)
    return segment_column.from_arrow(entries[segment_column.NAME], pieces, len(manifest.example_kind.sides))


def only_pieces(table: pa.RecordBatch, manifest: Manifest) -> pa.RecordBatch:
    """Without the entries of rows that are all padding. Only a run has such rows."""
    is_piece = arrow.numbers(table["length"]) != 0
    return table if not manifest.run or is_piece.all() else table.filter(arrow.flat(is_piece))


def to_arrow(batch: Batch, manifest: Manifest, may_have_images: bool = False) -> pa.RecordBatch:
    columns = columns_of(batch, manifest, piece_columns(manifest))
    fields = segment_column.with_images(segment_column.IN_EXAMPLE, may_have_images or manifest.images)
    columns[segment_column.NAME] = segments_of(batch, batch.pieces, fields)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def from_arrow(
    table: pa.RecordBatch, manifest: Manifest, data: pa.RecordBatch | None = None, names: Sequence[str] | None = None
) -> PlacedPieces:
    """The inverse of `to_arrow`. Kept columns are taken from `data`. Nothing in the result points into either."""
    columns: dict[str, Ints | int] = {"plain": int(manifest.example_kind.is_plain)}
    entries = only_pieces(table, manifest)
    for name in names or piece_columns(manifest):
        values = arrow.numbers(entries[name])
        is_uniform = name in _OFTEN_UNIFORM and len(values) and (values == values[0]).all()
        columns[name] = int(values[0]) if is_uniform else values.copy()
    extras = {} if data is None else {name: data[name] for name in manifest.kept_columns}
    copies = pa.Table.from_arrays([arrow.fresh(column) for column in extras.values()], list(extras)) if extras else None
    pieces = with_segments(Pieces.of(np.asarray(columns.pop("length")), copies, **columns), entries, manifest)
    rows = arrow.numbers(table["row"])
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    widths = arrow.numbers(table["width"])[firsts] if manifest.rows else pieces.length
    counts = np.diff(firsts, append=len(rows)) if manifest.rows else np.broadcast_to(1, len(rows))
    if len(entries) < len(table):
        counts = run_sums(arrow.numbers(table["length"]) != 0, counts)
    epochs = arrow.numbers(table["epoch"])[firsts] if manifest.rows else np.broadcast_to(0, len(rows))
    return PlacedPieces(pieces, int(rows[0]), counts, epochs, widths)


def read(file: ListedFile, manifest: Manifest, columns: Collection[str] | None = None) -> Iterator[PlacedPieces]:
    """A shard's provenance, a batch at a time. With `columns`, the other columns of `Pieces` may be left unread."""
    names = [name for name in piece_columns(manifest) if columns is None or name in (*columns, *_OF_SEGMENTS)]
    try:
        for table in file.batches(without=set(piece_columns(manifest)) - set(names)):
            yield from_arrow(table, manifest, names=names)
    except (ValueError, KeyError, IndexError) as error:
        raise damage_error(file.path, "is no provenance") from error


class GrowingPlaced:
    """The pieces and rows of a split, built from front to back."""

    def __init__(self, manifest: Manifest) -> None:
        self._pieces, self._first_row = GrowingPieces(), -1
        self._by_row = [large.Growing() for _ in range(3 if manifest.rows else 0)]

    def extend(self, parts: Iterable[PlacedPieces]) -> "GrowingPlaced":
        for part in parts:
            self._first_row = part.first_row if self._first_row < 0 else self._first_row
            self._pieces.append(part.pieces)
            for column, values in zip(self._by_row, (part.counts, part.epochs, part.widths), strict=False):
                column.append(values)
        return self

    def finish(self) -> PlacedPieces:
        pieces = self._pieces.finish()
        of_examples = [np.broadcast_to(1, len(pieces)), np.broadcast_to(0, len(pieces)), pieces.length]
        return PlacedPieces(pieces, self._first_row, *([column.finish() for column in self._by_row] or of_examples))


def concatenate(parts: Iterable[PlacedPieces], manifest: Manifest) -> PlacedPieces:
    """There must be at least one part."""
    return GrowingPlaced(manifest).extend(parts).finish()


def as_split(parts: Iterable[PlacedPieces], tokens: Tokens, manifest: Manifest) -> Split:
    """The split whose pieces are `parts`, which have their addresses in `tokens`. Its ledger is empty."""
    whole = concatenate(parts, manifest)
    if not manifest.rows:
        return Split(whole.pieces, tokens, Ledger(), first_row=whole.first_row)
    rows = Rows(large.arange(len(whole.pieces)), large.cumsum(whole.counts))
    return RowSplit(whole.pieces, tokens, Ledger(), rows, whole.widths, whole.epochs, first_row=whole.first_row)


def as_split_in_order(placed: PlacedPieces, tokens: Tokens, manifest: Manifest) -> Split:
    """The same for pieces that have no addresses yet, and whose tokens lie end to end in `tokens`."""
    split = as_split([placed], tokens, manifest)
    start = large.cumsum(split.pieces.length, before=True)
    # Each buffer begins one address later than its tokens alone would make it.
    firsts = np.searchsorted(start, tokens.bases[1:] - np.arange(1, len(tokens.bases))).tolist()
    for shift, (first, stop) in enumerate(itertools.pairwise([*firsts, len(start)]), 1):
        start[first:stop] += shift
    return split.replace(pieces=split.pieces.gathered_at(start))
