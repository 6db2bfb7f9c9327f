"""The columns of a dataset of examples, which is for no trainer yet."""

import functools

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import IGNORE
from varprep.model.contents import Batch, PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.tokens import TokenArrays
from varprep.targets import preference
from varprep.targets.base import Columns, Rendering


def rendering(manifest: Manifest) -> Rendering:
    invert = preference.read_parts if manifest.is_preference else functools.partial(_invert, manifest)
    numbers = sum(channel.size or 1 for channel in manifest.channels)
    return Rendering(_render, invert, numbers, pads=False)


def _render(batch: Batch, manifest: Manifest) -> Columns:
    lengths = batch.pieces.length
    if manifest.is_preference:
        columns = preference.render_parts(batch, manifest)
    else:
        columns = {"input_ids": arrow.ragged(batch.ids.astype(np.int32), lengths), "length": arrow.flat(lengths.copy())}
        if manifest.has_mask:
            columns["labels"] = arrow.ragged(batch.labels, lengths)
    for channel in manifest.extra_channels:
        columns[channel.name] = arrow.ragged(batch.tokens.values(channel), lengths)
    if batch.pieces.extras is not None:
        columns |= {name: arrow.fresh(batch.pieces.extras[name]) for name in manifest.kept_columns}
    return columns


def _invert(manifest: Manifest, record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    mask = arrow.lists(record["labels"])[0] != IGNORE if "labels" in record.schema.names else None
    extra = {channel.name: arrow.lists(record[channel.name])[0] for channel in manifest.extra_channels}
    return TokenArrays({**TokenArrays.of(arrow.lists(record["input_ids"])[0], mask).channels, **extra})
