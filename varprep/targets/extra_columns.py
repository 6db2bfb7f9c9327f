"""The columns beside a target's own: loss weights, source ids, and those of `--token-column`."""

from varprep.model.channels import WEIGHTS
from varprep.model.manifest import Manifest
from varprep.model.row_schema import Column, ColumnRole

LOSS_WEIGHTS, SOURCE_IDS = "loss_weights", "source_ids"


def extra_columns(manifest: Manifest) -> list[Column]:
    """Those that these rows, or these examples, have."""
    rows, columns = manifest.rows, []
    if rows and rows.loss_weights:
        columns.append(Column(LOSS_WEIGHTS, ColumnRole.LOSS_WEIGHTS, dtype=WEIGHTS.dtype))
    if rows and rows.source_ids:
        columns.append(Column(SOURCE_IDS, ColumnRole.SOURCE_IDS))
    for channel in manifest.token_columns if rows else manifest.extra_channels:
        role = ColumnRole.TOKEN_WEIGHTS if channel == WEIGHTS else ColumnRole.TOKEN_COLUMN
        columns.append(Column(channel.name, role, dtype=channel.dtype, size=channel.size))
    return columns
