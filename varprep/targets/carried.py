"""What rows carry beside a target's own columns: loss weights, source ids, and the columns of `--token-column`."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import IGNORE, Ints
from varprep.errors import UsageError
from varprep.model.channels import WEIGHTS, Channel
from varprep.model.contents import Batch, PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.tokens import TokenArrays
from varprep.targets import advice
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import Cells

LOSS_WEIGHTS, SOURCE_IDS = "loss_weights", "source_ids"
NO_SOURCE = -1


def columns(manifest: Manifest) -> list[Channel]:
    """The columns that these rows, or these examples, carry."""
    if not (rows := manifest.rows):
        return list(manifest.extra_channels)
    weights, sources = Channel(LOSS_WEIGHTS, "float32"), Channel(SOURCE_IDS, "int32")
    return [*[weights] * bool(rows.loss_weights), *[sources] * rows.source_ids, *manifest.token_columns]


def names(manifest: Manifest) -> list[str]:
    return [column.name for column in columns(manifest)]


def rendering(target: Target, manifest: Manifest) -> Rendering:
    """The target's rendering, with those columns added. Raises `UsageError` if its trainer would ignore them."""
    own = target.rendering(manifest)
    if not (carried := columns(manifest)):
        return own
    _check(target, manifest, carried[0].name)
    return dataclasses.replace(
        own,
        render=functools.partial(_render, own),
        invert=functools.partial(_invert, own, manifest),
        token_columns=own.token_columns + sum(column.size or 1 for column in carried),
    )


def _check(target: Target, manifest: Manifest, name: str) -> None:
    rows = advice.rows_of(manifest)
    if manifest.is_preference and rows.loss_weights:
        raise UsageError("a preference loss compares whole answers, and weighs no token. Drop --loss-weights.")
    if manifest.is_preference and not rows.packed:
        raise UsageError(
            "padded preference data has no place for source_ids. Drop --source-ids: each row has one source, "
            "and `varprep.open` can select it."
        )
    if not target.carries_columns:
        origin = "this data's weights" if name == LOSS_WEIGHTS and manifest.has_weights else f"the column {name}"
        raise UsageError(f"{rows.target} would ignore {origin}. Use --target hf or trl.")


def _render(own: Rendering, batch: Batch, manifest: Manifest) -> Columns:
    found, rows, cells = own.render(batch, manifest), advice.rows_of(manifest), Cells.holding(batch, manifest)
    if rows.loss_weights:
        found[LOSS_WEIGHTS] = cells.column(_loss_weights(batch, cells, arrow.lists(found["labels"])[0]))
    if rows.source_ids:
        sources = np.repeat(batch.pieces.source, len(manifest.examples.sides))
        found[SOURCE_IDS] = cells.column(cells.repeat(sources, NO_SOURCE))
    for channel in manifest.token_columns:
        found[channel.name] = cells.column(cells.spread(batch.tokens.values(channel), 0, channel.dtype))
    return found


def _loss_weights(batch: Batch, cells: Cells, labels: Ints) -> Ints:
    manifest, is_trained = cells.manifest, labels != IGNORE
    by_example = advice.rows_of(manifest).loss_weights == "example"
    if not (by_example or manifest.has_weights):
        return np.asarray(is_trained, np.float32)
    weights = cells.spread(batch.tokens.values(WEIGHTS), 0, WEIGHTS.dtype) if manifest.has_weights else np.float32(1)
    if by_example:
        weights = weights / cells.repeat(batch.pieces.example_trained.astype(np.float32), 1)
    return np.asarray(weights * is_trained)


def _invert(own: Rendering, manifest: Manifest, record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    channels, cells = dict(own.invert(record, placed).channels), Cells.holding(placed, manifest)
    if manifest.has_weights:
        weights = cells.collect(record[LOSS_WEIGHTS])
        if advice.rows_of(manifest).loss_weights == "example":
            # The product may differ from the first weight in its last bit, but dividing it gives the same quotient.
            weights *= np.repeat(placed.pieces.example_trained.astype(np.float32), placed.pieces.length)
        channels[WEIGHTS.name] = weights
    return TokenArrays(channels | {c.name: cells.collect(record[c.name]) for c in manifest.token_columns})
