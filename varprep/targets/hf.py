"""transformers' `Trainer`, and any loop that stacks rows and calls the model."""

from varprep.base import arrow, words
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice, preference
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import Grid, row_reader


def packed_columns(grid: Grid) -> Columns:
    """No `attention_mask`: with one, transformers ignores the positions and pieces attend to each other."""
    cells = {"input_ids": grid.ids(), "labels": grid.labels(), "position_ids": grid.positions()}
    return {name: grid.column(values) for name, values in cells.items()}


def padded_columns(grid: Grid, prefix: str = "") -> Columns:
    cells = {"input_ids": grid.ids(), "attention_mask": grid.attention_mask(), "labels": grid.labels()}
    return {prefix + name: grid.column(values) for name, values in cells.items()}


def pair_columns(batch: Batch, manifest: Manifest) -> Columns:
    sides = preference.sides(batch, manifest)
    return padded_columns(sides["chosen"], "chosen_") | padded_columns(sides["rejected"], "rejected_")


def render(batch: Batch, manifest: Manifest) -> Columns:
    if manifest.row_sides > 1:
        return pair_columns(batch, manifest)
    grid = Grid.of(batch, manifest)
    if manifest.kind == "unpaired":
        return padded_columns(grid) | {"label": arrow.flat(batch.pieces.label.astype(bool))}
    return packed_columns(grid) if advice.rows_of(manifest).packed else padded_columns(grid)


def rendering(manifest: Manifest) -> Rendering:
    if manifest.row_sides > 1:
        return Rendering(render, preference.read_sides, 6)
    return Rendering(render, row_reader(manifest), 3)


def trainer_lines(
    manifest: Manifest, config: str, arguments: dict[str, object], trainer: str, **parts: object
) -> list[str]:
    """Python that builds `Trainer`, or a subclass of it, on this dataset."""
    order = {"train_sampling_strategy": '"sequential"'} if advice.has_order(manifest) else {}
    splits = {"train_dataset": 'rows["train"]'}
    if advice.has_validation(manifest):
        splits["eval_dataset"] = 'rows["validation"]'
    is_packed = advice.rows_of(manifest).packed
    check = "# some models leak regardless: call varprep.integrations.transformers.check_trainer(trainer, FOLDER)"
    return [
        "rows = load_from_disk(FOLDER)",
        *["model.config.use_cache = model.config.get_text_config().use_cache = False"] * is_packed,
        f"args = {advice.call(config, advice.run_arguments(manifest) | order | arguments)}",
        f"trainer = {advice.call(trainer, {'model': 'model', 'args': 'args', **parts, **splits})}",
        *[check] * is_packed,
        *advice.ranks(manifest),
    ]


def settings(manifest: Manifest) -> list[str]:
    run = manifest.run
    if manifest.is_preference:
        loop = "# in a loop of your own; for a trainer's preference loss, pad for --target trl or llama-factory"
        if not run:
            return [loop]
        return [
            loop,
            "batches = varprep.open(FOLDER).batches(rank=rank)",
            f"# {words.counted(run.steps, 'step')} of {run.grad_accum} x batch size {run.batch_size}, in one pass",
            *advice.ranks(manifest),
        ]
    lines = trainer_lines(manifest, "TrainingArguments", {}, "Trainer", data_collator="default_data_collator")
    if advice.rows_of(manifest).packed and (not run or run.batch_size > 1):
        lines.append("# with flash attention, collate with varprep.integrations.torch.collate_flat, or pieces leak")
    streaming = '# to stream, add accelerator_config={"dispatch_batches": True}, and use at most one loader worker'
    return lines + [streaming] * bool(run)


TARGET = Target(rendering, settings, carries_columns=True)
