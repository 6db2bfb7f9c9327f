"""A batch's provenance, checked before anything is looked up by it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Bools, Ints, run_sums
from varprep.model.contents import PlacedPieces
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import DTYPES, Pieces
from varprep.store import provenance
from varprep.store.segment_column import ImpossibleSegments
from varprep.verification.problems import UnreadableError, require

_CHECK = "provenance"
_BY_ROW = {"row": np.dtype("int64"), "epoch": np.dtype("int32"), "width": np.dtype("int32")}


def read_placement(table: pa.RecordBatch, first_row: int, rows: int, split: str, manifest: Manifest) -> PlacedPieces:
    """The pieces of the `rows` rows from `first_row` on. Each lies within its example and has a known origin."""
    types = _BY_ROW | DTYPES
    numbers = table.select([name for name in table.schema.names if name in types])
    for name, column in zip(numbers.schema.names, numbers.columns, strict=True):
        if column.type != pa.from_numpy_dtype(types[name]) or column.null_count:
            raise UnreadableError(_CHECK, f"the provenance column {name} is not {types[name]} throughout")
    if not len(table) or not rows:
        raise UnreadableError(_CHECK, "a batch or its provenance is empty")
    try:
        row = arrow.numbers(table["row"]) - first_row
        _check_rows(row, rows, several=bool(manifest.rows and manifest.rows.packed))
        placed = provenance.from_arrow(table, manifest)
    except ImpossibleSegments as error:
        fault = "the provenance gives a piece segments that can't be its own"
        rows_of_pieces = arrow.numbers(provenance.only_pieces(table, manifest)["row"])
        raise UnreadableError(_CHECK, fault, int(rows_of_pieces[error.piece]) - first_row) from None
    except KeyError as error:
        raise UnreadableError(_CHECK, f"the provenance lacks a column ({error})") from None
    for name, by_row in {"epoch": placed.epochs, **({"width": placed.widths} if manifest.rows else {})}.items():
        require(arrow.numbers(table[name]) != by_row[row], _CHECK, lambda _: "its pieces differ in epoch or width", row)
    if split != TRAIN or not manifest.run:
        require(placed.epochs != 0, "epochs", lambda _: "it belongs to a later epoch, and this split is not a run")
    row = np.repeat(np.arange(rows), placed.counts)
    for fault, bad in _impossible(placed.pieces, manifest):
        if bad.any():
            raise UnreadableError(_CHECK, f"the provenance gives a piece {fault}", int(row[bad.argmax()]))
    if split != TRAIN and manifest.rows and manifest.rows.source_ids:
        mixed = (np.diff(placed.pieces.source) != 0) & (np.diff(row) == 0)
        require(mixed, "sources", lambda _: "it is a validation row with several sources", row)
    return placed


def _check_rows(row: Ints, rows: int, *, several: bool) -> None:
    before = np.append(-1, row[:-1])
    follows = (row == before + 1) | ((row == before) & (row >= 0) & several)
    require(~follows, _CHECK, lambda _: "the provenance has another row in its place", np.minimum(before + 1, rows - 1))
    if row[-1] + 1 != rows:
        fault = f"a batch has {rows:,} rows, and its provenance {row[-1] + 1:,}"
        raise UnreadableError(_CHECK, fault, min(rows - 1, int(row[-1]) + 1))


def _impossible(pieces: Pieces, manifest: Manifest) -> Iterator[tuple[str, Bools]]:
    numbers = pieces.example | pieces.copy | pieces.line | pieces.packed_piece
    yield "a negative number", (numbers | pieces.offset | pieces.prompt | pieces.context | pieces.window_start) < 0
    yield "an input that the manifest doesn't list", (pieces.file < 0) | (pieces.file >= len(manifest.inputs))
    sources = np.array([entry.source for entry in manifest.inputs])
    yield "a source that the manifest doesn't list", (pieces.source < 0) | (pieces.source >= len(manifest.sources))
    shares_files = np.array([source.shares_files for source in manifest.sources])
    yield "another source than its input's", (pieces.source != sources[pieces.file]) & ~shares_files[pieces.source]
    if manifest.rows and manifest.rows.aligns_differ:
        yield "an impossible alignment", (pieces.align < 1) | (pieces.align % manifest.rows.align != 0)
    sequences = pieces.sequences
    shortest = sequences.by_example(sequences.lengths, np.minimum)
    yield "parts that exceed its length", (pieces.length < 1) | (pieces.prompt > shortest)
    if not sequences.are_single:
        yield "another prompt than its sides share", sequences.by_example(sequences.shared, np.maximum) != pieces.prompt
    listed = pieces.listed_segments()
    end = pieces.offset.astype(np.int64) + pieces.length + run_sums(listed.gap, listed.counts)
    yield "tokens outside its example", np.maximum(end, pieces.window_stop) > pieces.full_length
    if manifest.has_windows:
        segments = pieces.segments
        before = segments.repeated(pieces.window_start - pieces.offset) - segments.offsets
        context = run_sums(np.clip(before, 0, segments.length), segments.counts)
        is_beyond = pieces.is_window & (pieces.window_start >= pieces.window_stop)
        yield "a window that trains other tokens than its own", (context != pieces.context) | is_beyond
