"""Rows of `seq_len + 1` ids and nothing else, for trainers that shift a row themselves and train on all of it."""

from varprep.errors import UsageError
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice
from varprep.targets.base import Columns, Rendering
from varprep.targets.grid import Grid, row_reader


def _render(batch: Batch, manifest: Manifest) -> Columns:
    grid = Grid.of(batch, manifest)
    return {"input_ids": grid.column(grid.ids())}


def rendering(manifest: Manifest, trainer: str) -> Rendering:
    rows = advice.rows_of(manifest)
    if manifest.is_preference:
        raise UsageError(f"{trainer} takes no preference data. Use `varprep pad` with --target trl or llama-factory.")
    if manifest.kind == "supervised":
        raise UsageError(
            f"{trainer} reads no labels, so it would train on the prompts too. "
            "Use --target hf, trl, llama-factory or torchtune."
        )
    if not rows.packed:
        raise UsageError(f"{trainer} would train on the padding. Use `varprep pack --target {rows.target}`.")
    return Rendering(_render, row_reader(manifest), 1)
