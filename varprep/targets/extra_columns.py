"""The columns beside a target's own: loss weights, source ids, those of `--token-column`, and images."""

from dataclasses import replace

from varprep.model.channels import WEIGHTS
from varprep.model.manifest import Manifest
from varprep.model.row_schema import MULTIMODAL, Column, ColumnRole, RowSchema

LOSS_WEIGHTS, SOURCE_IDS = "loss_weights", "source_ids"
_OF_IMAGES = (
    Column("image_ids", ColumnRole.IMAGE_IDS, dtype="int64"),
    Column("image_starts", ColumnRole.IMAGE_STARTS),
    Column("image_lengths", ColumnRole.IMAGE_LENGTHS),
)


def with_image_columns(schema: RowSchema, manifest: Manifest) -> RowSchema:
    """Each column of ids gets another name, and those that list its images, such as `chosen_image_ids`."""
    if not manifest.images:
        return schema
    added = []
    for view, columns in schema.views.items():
        prefix = columns[ColumnRole.IDS].name.removesuffix("ids").removesuffix("input_")
        added += [Column(prefix + column.name, column.role, view, column.dtype) for column in _OF_IMAGES]
    own = (replace(one, name=MULTIMODAL + one.name) if one.role is ColumnRole.IDS else one for one in schema.columns)
    return RowSchema((*own, *added), schema.pads)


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
