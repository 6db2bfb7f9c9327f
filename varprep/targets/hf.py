"""transformers' `Trainer`, and any loop that stacks rows and calls the model."""

from varprep import arrow
from varprep.store.contents import Batch
from varprep.store.manifest import Manifest
from varprep.targets import preference
from varprep.targets.base import Columns, Layout, Target
from varprep.targets.grid import Grid, read_rows


def packed_columns(grid: Grid) -> Columns:
    """No `attention_mask`: with one, transformers ignores the positions and pieces attend to each other."""
    cells = {"input_ids": grid.ids(), "labels": grid.labels(), "position_ids": grid.positions()}
    return {name: grid.column(values) for name, values in cells.items()}


def padded_columns(grid: Grid, prefix: str = "") -> Columns:
    cells = {"input_ids": grid.ids(), "attention_mask": grid.attention_mask(), "labels": grid.labels()}
    return {prefix + name: grid.column(values) for name, values in cells.items()}


def render(batch: Batch, manifest: Manifest) -> Columns:
    assert manifest.rows is not None
    if manifest.kind == "pairs":
        sides = preference.sides(batch, manifest)
        return padded_columns(sides["chosen"], "chosen_") | padded_columns(sides["rejected"], "rejected_")
    grid = Grid.of(batch, manifest)
    if manifest.kind == "unpaired":
        return padded_columns(grid) | {"label": arrow.flat(batch.pieces.label.astype(bool))}
    return packed_columns(grid) if manifest.rows.packed else padded_columns(grid)


def layout(manifest: Manifest) -> Layout:
    return Layout(render, preference.read_sides, 6) if manifest.kind == "pairs" else Layout(render, read_rows, 3)


def settings(manifest: Manifest) -> list[str]:
    assert manifest.rows is not None
    lines = ["Trainer(data_collator=default_data_collator, ...)"]
    if run := manifest.run:
        lines.append(
            f"TrainingArguments(max_steps={run.steps}, num_train_epochs=1, "
            f"per_device_train_batch_size={run.batch_size}, "
            f'gradient_accumulation_steps={run.grad_accum}, train_sampling_strategy="sequential")'
        )
    return lines + ["model.config.use_cache = False"] * manifest.rows.packed


TARGET = Target(layout, settings)
