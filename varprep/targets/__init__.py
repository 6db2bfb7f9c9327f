"""The columns that each trainer reads. A new target is a module here, and its name in `TARGET_NAMES`."""

import importlib
import json

from varprep.base import words
from varprep.errors import UsageError
from varprep.model.manifest import Manifest, RowsManifest
from varprep.model.row_schema import Column, ColumnRole, RowSchema
from varprep.options.job import RENDERED
from varprep.options.stages import TARGET_NAMES
from varprep.targets import advice
from varprep.targets.extra_columns import LOSS_WEIGHTS, extra_columns, with_image_columns
from varprep.targets.target import Target

TARGETS: dict[str, Target] = {
    name: importlib.import_module(f"{__name__}.{name.replace('-', '_')}").TARGET for name in TARGET_NAMES
}


def row_schema(manifest: Manifest) -> RowSchema:
    """The columns of this dataset. Raises `UsageError` if its target can't take it."""
    kind, extra = manifest.example_kind, extra_columns(manifest)
    if not isinstance(manifest, RowsManifest):
        kept = [Column(name, ColumnRole.KEPT_COLUMN, dtype=dtype) for name, dtype in manifest.kept_columns.items()]
        return with_image_columns(RowSchema((*kind.example_columns, *extra, *kept), pads=False), manifest)
    target = TARGETS[manifest.rows.target]
    if manifest.has_trees and not target.takes_trees:
        others = words.either(name for name, other in TARGETS.items() if other.takes_trees)
        raise UsageError(
            f"{target.trainer} has no mask for rows that share prefixes, so examples would attend to each other. "
            f"Use --target {others}, or drop --share-prefixes."
        )
    if not target.takes(kind):
        others = words.either(name for name, other in TARGETS.items() if _would_take(other, manifest))
        raise UsageError(f"{target.trainer} takes no rows of {kind.noun}. Use --target {others}.")
    own = target.schema(manifest)
    if extra:
        _check_extra_column(extra[0].name, target, manifest)
    if manifest.images and (not target.takes_images or any(view.is_borrowed for view in own.views)):
        others = "hf" if kind.compares_rows else words.either(n for n, other in TARGETS.items() if other.takes_images)
        raise UsageError(f"{target.trainer} would train on these rows without their images. Use --target {others}.")
    return with_image_columns(RowSchema((*own.columns, *extra), own.pads), manifest)


def _would_take(target: Target, manifest: RowsManifest) -> bool:
    try:
        return target.takes(manifest.example_kind) and bool(target.schema(manifest))
    except UsageError:
        return False


def _check_extra_column(name: str, target: Target, manifest: RowsManifest) -> None:
    rows, kind = manifest.rows, manifest.example_kind
    if rows.loss_weights and not kind.has_token_loss:
        raise UsageError(f"the loss on {kind.noun} weighs no single token. Drop --loss-weights.")
    if not rows.packed and not kind.has_token_loss:
        raise UsageError(
            f"padded {kind.noun} have no place for source_ids. Drop --source-ids: each row has one source, "
            "and `varprep.open` can select it."
        )
    if not target.takes_extra_columns:
        origin = "this data's weights" if name == LOSS_WEIGHTS and manifest.has_weights else f"the column {name}"
        others = words.either(flag for flag, other in TARGETS.items() if other.takes_extra_columns)
        raise UsageError(f"{rows.target} would ignore {origin}. Use --target {others}.")


def trainer_settings(manifest: Manifest) -> list[str]:
    """How to train on a dataset, in full, for its card."""
    if not isinstance(manifest, RowsManifest) or advice.is_for_another_architecture(manifest):
        return []
    if len(advice.step_sizes(manifest)) > 1:
        return advice.own_loop(manifest, "FOLDER")
    rows = manifest.rows
    is_special = (
        manifest.images
        or rows.loss_weights
        or rows.share_prefixes
        or manifest.sides_in_row > 1
        or manifest.changes_step_size
    )
    if advice.takes_one_call(manifest) and (is_special or manifest.layout != RENDERED):
        return advice.one_call(manifest, "FOLDER")  # a trainer's own settings would not be enough
    settings = TARGETS[rows.target].settings(manifest)
    if manifest.layout != RENDERED and any("FOLDER" in line and "varprep" not in line for line in settings):
        return [
            "# first make the FOLDER that the trainer reads: varprep convert IN --layout rendered -o FOLDER",
            *settings,
        ]
    return settings


def short_settings(manifest: Manifest, folder: str) -> list[str]:
    """How to train on a dataset, for the summary: the one call, where there is one."""
    settings = trainer_settings(manifest)
    if not isinstance(manifest, RowsManifest):
        return settings
    quoted = json.dumps(folder, ensure_ascii=False)
    if settings and len(advice.step_sizes(manifest)) > 1:
        return advice.own_loop(manifest, quoted)
    return advice.one_call(manifest, quoted) if settings and advice.takes_one_call(manifest) else settings
