"""The plan as Arrow: for each stored piece, its row and the place of its tokens.

It holds all that rendering needs, so a reader never opens the provenance.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow, digests, large
from varprep.base.arrays import Ints, run_sums, starts_of
from varprep.base.large import stretches
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch, PlacedPieces, RowSplit, Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest, Shard
from varprep.model.pieces import Pieces
from varprep.model.segments import Segments
from varprep.model.tokens import TokenArrays, Tokens
from varprep.plan.rows import Rows
from varprep.store import provenance, segment_column, shard_writer
from varprep.store.listed_files import damage_error, read_listed

_ORIGIN = ("example", "copy", "file", "line", "hash", "full_length", "offset", "packed_row", "packed_piece")
"""The columns that only the provenance has."""
_KEPT = "kept:"
_TOKEN_FILES = b"varprep.token_files"
_BATCH_PIECES = 2**17
_FILE_BITS = 32


def address(token_file: Ints, start: Ints) -> Ints:
    """While a plan is written, one number stands for a token file and a place in it."""
    return np.asarray((token_file.astype(np.int64) << _FILE_BITS) + start)


def _piece_columns(manifest: Manifest) -> list[str]:
    left_out = (*_ORIGIN, "trained") if manifest.example_kind.is_plain else _ORIGIN
    return [name for name in provenance.piece_columns(manifest) if name not in left_out]


def _token_files_digest(manifest: Manifest) -> bytes:
    """Ties a plan to the token files that it was made for, so that an edited manifest can't give it others."""
    return digests.of_values([(file.data.checksum, file.tokens) for file in manifest.token_files]).encode()


def to_arrow(batch: Batch, manifest: Manifest) -> pa.RecordBatch:
    pieces = batch.pieces
    columns = provenance.columns_of(batch, manifest, _piece_columns(manifest))
    places = {
        "token_file": (pieces.start >> _FILE_BITS).astype(np.int32),
        "start": (pieces.start & (1 << _FILE_BITS) - 1).astype(np.uint32),
    }
    columns |= {name: provenance.column_of(batch, values) for name, values in places.items()}
    fields = segment_column.with_images(segment_column.IN_TOKEN_FILE, manifest.images)
    columns[segment_column.NAME] = provenance.segments_of(batch, pieces.without_roles(), fields)
    if pieces.extras is not None:
        columns |= {_KEPT + name: arrow.fresh(pieces.extras[name]) for name in manifest.kept_columns}
    metadata = {_TOKEN_FILES: _token_files_digest(manifest)}
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns), metadata=metadata)


def from_arrow(plan: pa.RecordBatch, origin: pa.RecordBatch | None, manifest: Manifest, tokens: Tokens) -> PlacedPieces:
    """The pieces of a plan, at their addresses in `tokens`. Raises `ValueError` if one reaches outside its file.

    Without `origin`, which is their provenance, they have just the columns that rendering needs.
    """
    kept = pa.RecordBatch.from_arrays([plan[_KEPT + n] for n in manifest.kept_columns], list(manifest.kept_columns))
    names = _piece_columns(manifest)
    placed = provenance.from_arrow(plan, manifest, kept, names)
    pieces, entries = placed.pieces, provenance.only_pieces(plan, manifest)
    file, start = arrow.numbers(entries["token_file"]), arrow.numbers(entries["start"])
    sizes = np.diff(tokens.bases, append=tokens.end) - 1
    if file.min(initial=0) < 0 or file.max(initial=0) >= len(sizes) or start.dtype != np.uint32:
        raise ValueError("it points outside its token files")
    listed = pieces.listed_segments()
    start = pieces.start + start
    if (pieces.length < 0).any() or (start + pieces.length + run_sums(listed.skip, listed.counts) > sizes[file]).any():
        raise ValueError("it points outside its token files")
    pieces = pieces.replace(start=tokens.bases[file] + start)
    if origin is None:
        return dataclasses.replace(
            placed, pieces=pieces if "trained" in names else pieces.replace(trained=pieces.length - 1)
        )
    _require_alike(plan, origin, ("row", *names))
    placed = provenance.from_arrow(origin, manifest, kept)
    return dataclasses.replace(placed, pieces=_stored_as(placed.pieces, pieces))


def _stored_as(pieces: Pieces, planned: Pieces) -> Pieces:
    """The provenance's pieces at the plan's addresses. Stored tokens are passed over only where a cut left a gap."""
    pieces = pieces.gathered_at(planned.start)
    if not (planned.lists_segments or pieces.has_images):
        return pieces
    segments, stretches = pieces.segments, planned.segments.merged_between_cuts()
    gaps, skips = np.flatnonzero(segments.gap), np.flatnonzero(stretches.skip)
    places, skipped_at = starts_of(segments.length)[gaps], starts_of(stretches.length)[skips]
    if not (np.isin(skipped_at, places).all() and np.array_equal(pieces.sequences.own, planned.sequences.own)):
        raise ValueError("it differs from its provenance")
    if not np.array_equal(_images_of(segments), _images_of(planned.segments)):
        raise ValueError("it differs from its provenance")
    skip = np.zeros(len(segments), np.int32)
    np.add.at(skip, gaps[np.searchsorted(places, skipped_at)], stretches.skip[skips])
    return pieces.with_segments(segments.replace(skip=skip))


def _images_of(segments: Segments) -> Ints:
    images = np.flatnonzero(segments.image)
    return np.stack([segments.image[images], starts_of(segments.length)[images], segments.length[images]])


def _require_alike(plan: pa.RecordBatch, origin: pa.RecordBatch, names: Sequence[str]) -> None:
    if not all(plan[name].equals(origin[name]) for name in names):
        raise ValueError("it differs from its provenance")


def _require_token_files(plan: pa.RecordBatch, manifest: Manifest) -> None:
    if plan.schema.metadata[_TOKEN_FILES] != _token_files_digest(manifest):
        raise ValueError("it was made for other token files")


@contextlib.contextmanager
def _as_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, IndexError, TypeError) as error:
        cause = str(error) if str(error).startswith("it ") else "it lacks a column"
        raise damage_error(path, f"is no plan of this dataset: {cause}") from error


def beside_provenance(
    path: str, manifest: Manifest, tokens: Tokens, plans: Iterator[pa.RecordBatch], origins: Iterator[pa.RecordBatch]
) -> Iterator[tuple[PlacedPieces, pa.RecordBatch]]:
    """Each batch of the plan at `path`, and its provenance. They agree in every column that both have."""
    by_row = ("row", "epoch", "width") if manifest.rows else ("row", "epoch")
    with _as_damage(path):
        for plan, origin in zip(plans, origins, strict=True):
            _require_token_files(plan, manifest)
            _require_alike(plan, origin, (*by_row, *_piece_columns(manifest)))
            yield from_arrow(plan, origin, manifest, tokens), origin


def read(
    location: str, manifest: Manifest, shard: Shard, tokens: Tokens, *, with_provenance: bool = True
) -> Iterator[PlacedPieces]:
    """A shard of the plan, checked, a batch at a time."""
    file, rows = read_listed(location, shard.data), 0
    origins = read_listed(location, shard.provenance).batches() if with_provenance else itertools.repeat(None)
    with _as_damage(file.path):
        for table, origin in zip(file.batches(), origins, strict=with_provenance):
            _require_token_files(table, manifest)
            placed = from_arrow(table, origin, manifest, tokens)
            rows += len(placed.counts)
            yield placed
        if rows != shard.rows:
            raise ValueError("it has other rows than the manifest says")


def batches(split: Split, start: int, stop: int, unit: int = 1) -> Iterator[Batch]:
    """Rows `start` to `stop` without their tokens."""
    counts = split.rows.slice(start, stop).counts if isinstance(split, RowSplit) else split.counts[start:stop]
    for low, high in stretches(counts, _BATCH_PIECES, unit):
        yield split.part(start + low, start + high).whole(TokenArrays({}))


def unscheduled_pieces(split: Split) -> Split | None:
    """The pieces that a run of under one epoch leaves out, one to a row."""
    if (
        not isinstance(split, RowSplit)
        or not split.ledger.unscheduled
        or len(split.pieces) != split.ledger.kept.examples
    ):
        return None
    pieces = split.pieces.take(split.rows.left_out(len(split.pieces)))
    if pieces.count() != split.ledger.unscheduled:  # the run came from rendered rows, which don't keep them
        return None
    return RowSplit(pieces, split.tokens, Ledger(), Rows.singles(len(pieces)), pieces.length)


def _names(split: str, index: int, count: int) -> tuple[str, str]:
    return f"plan/{split}-{index:05d}-of-{count:05d}.arrows", shard_writer.shard_names(split, index, count)[1]


def _write(given: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    shard_writer.write_streams(
        ([to_arrow(b, manifest), provenance.to_arrow(b, manifest)] for b in given), sinks, "zstd"
    )


def _shard_cost(split: Split, manifest: Manifest) -> Ints:
    """A shard covers about as many tokens as a token file, and is small enough for a reader to hold."""
    return large.compute(lambda cells, counts: 2 * cells.astype(np.int64) + 256 * counts, split.cells, split.counts)


FORMAT = shard_writer.ShardFormat(_names, _write, _shard_cost, batches)
