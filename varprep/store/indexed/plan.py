"""The plan as Arrow: for each stored piece, its row and the place of its tokens.

It holds all that rendering needs, so a reader never opens the provenance.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow, digests, files, large
from varprep.base.arrays import Ints
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch, PlacedPieces, Split, stretches
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest, Shard
from varprep.model.tokens import TokenArrays, Tokens
from varprep.plan.rows import Rows
from varprep.store import folder, provenance, shards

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
    left_out = (*_ORIGIN, *["trained"] * (manifest.kind == "text"))
    return [name for name in provenance.piece_columns(manifest) if name not in left_out]


def _store_digest(manifest: Manifest) -> bytes:
    """Ties a plan to the token files that it was made for, so that an edited manifest can't give it others."""
    return digests.of_values([(file.data.checksum, file.tokens) for file in manifest.token_files]).encode()


def to_arrow(batch: Batch, manifest: Manifest) -> pa.RecordBatch:
    pieces = batch.pieces
    columns = provenance.columns_of(batch, manifest, _piece_columns(manifest))
    places = {
        "token_file": (pieces.start >> _FILE_BITS).astype(np.int32),
        "start": (pieces.start & (1 << _FILE_BITS) - 1).astype(np.uint32),
        "skip": pieces.skip,
        "tail_skip": pieces.tail_skip,
    }
    columns |= {name: provenance.column_of(batch, values) for name, values in places.items()}
    if pieces.extras is not None:
        columns |= {_KEPT + name: arrow.fresh(pieces.extras[name]) for name in manifest.kept_columns}
    metadata = {_TOKEN_FILES: _store_digest(manifest)}
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns), metadata=metadata)


def from_arrow(plan: pa.RecordBatch, origin: pa.RecordBatch | None, manifest: Manifest, tokens: Tokens) -> PlacedPieces:
    """The pieces of a plan, at their addresses in `tokens`. Raises `ValueError` if one reaches outside its file.

    Without `origin`, which is their provenance, they have just the columns that rendering needs.
    """
    kept = pa.RecordBatch.from_arrays([plan[_KEPT + n] for n in manifest.kept_columns], list(manifest.kept_columns))
    names = _piece_columns(manifest)
    if origin is not None:
        _require_alike(plan, origin, ("row", *names))
    placed = provenance.from_arrow(origin or plan, manifest, kept, None if origin else names)
    pieces, plan = placed.pieces, provenance.only_pieces(plan, manifest)
    if "trained" not in names and origin is None:
        pieces = pieces.replace(trained=pieces.length - 1)
    file, start, skip, tail_skip = (arrow.numbers(plan[name]) for name in ("token_file", "start", "skip", "tail_skip"))
    ends = np.diff(tokens.bases, append=tokens.end) - 1
    signed = (file, skip, tail_skip, pieces.head, pieces.tail, pieces.length - pieces.head - pieces.tail)
    if (
        any(column.min(initial=0) < 0 for column in signed)
        or file.max(initial=0) >= len(ends)
        or start.dtype != np.uint32
    ):
        raise ValueError("it points outside its token files")
    if (start.astype(np.int64) + pieces.length + skip + tail_skip > ends[file]).any():
        raise ValueError("it points outside its token files")
    skips = {name: values.copy() if values.any() else 0 for name, values in (("skip", skip), ("tail_skip", tail_skip))}
    return dataclasses.replace(placed, pieces=pieces.replace(start=tokens.bases[file] + start, **skips))


def _require_alike(plan: pa.RecordBatch, origin: pa.RecordBatch, names: Sequence[str]) -> None:
    if not all(plan[name].equals(origin[name]) for name in names):
        raise ValueError("it differs from its provenance")


def _require_store(plan: pa.RecordBatch, manifest: Manifest) -> None:
    if plan.schema.metadata[_TOKEN_FILES] != _store_digest(manifest):
        raise ValueError("it was made for other token files")


@contextlib.contextmanager
def _as_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, IndexError, TypeError) as error:
        cause = str(error) if str(error).startswith("it ") else "it lacks a column"
        raise folder.damaged(path, f"is no plan of this dataset: {cause}") from error


def beside_provenance(
    location: str, manifest: Manifest, shard: Shard, tokens: Tokens, origins: Iterator[pa.RecordBatch]
) -> Iterator[tuple[PlacedPieces, pa.RecordBatch]]:
    """Each batch of a shard as a reader sees it, and its provenance. They agree in every column that both have."""
    with _as_damage(files.join(location, shard.data.path)):
        for plan, origin in zip(folder.read_batches(location, shard.data, check=False), origins, strict=True):
            _require_store(plan, manifest)
            _require_alike(plan, origin, ("row", "epoch", *["width"] * bool(manifest.rows), *_piece_columns(manifest)))
            yield from_arrow(plan, None, manifest, tokens), origin


def read(location: str, manifest: Manifest, shard: Shard, tokens: Tokens, *, origin: bool = True) -> list[PlacedPieces]:
    return list(parts(location, manifest, shard, tokens, origin=origin))


def parts(
    location: str, manifest: Manifest, shard: Shard, tokens: Tokens, *, origin: bool = True
) -> Iterator[PlacedPieces]:
    """A shard of the plan, checked, a batch at a time. Without `origin`, its provenance is left unread."""
    path, plans, rows = files.join(location, shard.data.path), folder.read_batches(location, shard.data), 0
    origins = folder.read_batches(location, shard.provenance) if origin else itertools.repeat(None)
    with _as_damage(path):
        for table, its_origin in zip(plans, origins, strict=origin):
            _require_store(table, manifest)
            placed = from_arrow(table, its_origin, manifest, tokens)
            rows += len(placed.counts)
            yield placed
        if rows != shard.rows:
            raise ValueError("it has other rows than the manifest says")


def read_rows(location: str, manifest: Manifest, shard: Shard, tokens: Tokens, *, origin: bool = True) -> Split:
    """A shard of the plan as a split of its own."""
    placed = read(location, manifest, shard, tokens, origin=origin)
    first_row = placed[0].first_row
    return provenance.joined(placed, tokens, Ledger(), manifest).replace(first_row=first_row)


def batches(split: Split, start: int, stop: int, unit: int = 1) -> Iterator[Batch]:
    """Rows `start` to `stop` without their tokens."""
    counts = split.counts[start:stop] if split.rows is None else split.rows.slice(start, stop).counts
    for low, high in stretches(counts, _BATCH_PIECES, unit):
        yield split.part(start + low, start + high).whole(TokenArrays({}))


def unscheduled(split: Split) -> Split | None:
    """The pieces that a run of under one epoch leaves out, one to a row."""
    if split.rows is None or not split.ledger.unscheduled or len(split.pieces) != split.ledger.kept.examples:
        return None
    pieces = split.pieces.take(split.rows.left_out(len(split.pieces)))
    if pieces.count() != split.ledger.unscheduled:  # the run came from rendered rows, which don't keep them
        return None
    return Split(pieces, split.tokens, Ledger(), Rows.singles(len(pieces)), pieces.length)


def _names(split: str, index: int, count: int) -> tuple[str, str]:
    return f"plan/{split}-{index:05d}-of-{count:05d}.arrows", folder.shard_names(split, index, count)[1]


def _write(given: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    shards.write_streams(([to_arrow(b, manifest), provenance.to_arrow(b, manifest)] for b in given), sinks, "zstd")


def _weight(split: Split, manifest: Manifest) -> Ints:
    """A shard covers about as many tokens as a token file, and is small enough for a reader to hold."""
    return large.compute(lambda cells, counts: 2 * cells.astype(np.int64) + 256 * counts, split.cells, split.counts)


FORMAT = shards.ShardFormat(_names, _write, _weight, batches)
