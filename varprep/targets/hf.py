"""transformers' `Trainer`, and any loop that stacks rows and calls the model."""

from varprep.base import words
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import LABELS, POSITION_IDS, SUBTREE_ENDS, TREE_IDS, RowSchema
from varprep.targets import advice
from varprep.targets.target import Target


def schema(manifest: RowsManifest) -> RowSchema:
    """The kind's own columns, which go by the names of a transformers model's arguments."""
    kind = manifest.example_kind
    if manifest.has_trees:
        return RowSchema((TREE_IDS, LABELS, POSITION_IDS, SUBTREE_ENDS))
    return RowSchema(kind.packed_columns if manifest.rows.packed else kind.padded_columns)


def trainer_lines(
    manifest: RowsManifest, config: str, arguments: dict[str, object], trainer: str, **parts: object
) -> list[str]:
    """Python that builds `Trainer`, or a subclass of it, on this dataset."""
    order = {"train_sampling_strategy": '"sequential"'} if advice.has_order(manifest) else {}
    splits = {"train_dataset": 'rows["train"]'}
    if advice.has_validation(manifest):
        splits["eval_dataset"] = 'rows["validation"]'
    lines = [
        f"args = {advice.call(config, advice.run_arguments(manifest) | order | arguments)}",
        f"trainer = {advice.call(trainer, {'model': 'model', 'args': 'args', **parts, **splits})}",
    ]
    if manifest.rows.packed:
        lines = [
            "model.config.use_cache = model.config.get_text_config().use_cache = False",
            *lines,
            "# some models leak regardless: call varprep.integrations.transformers.check_trainer(trainer, FOLDER)",
        ]
    return ["rows = load_from_disk(FOLDER)", *lines, *advice.ranks(manifest)]


def settings(manifest: RowsManifest) -> list[str]:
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
    if manifest.rows.packed and (not run or run.batch_size > 1):
        lines.append("# with flash attention, collate with varprep.integrations.torch.collate_flat, or pieces leak")
    if run:
        lines.append(
            '# to stream, add accelerator_config={"dispatch_batches": True}, and use at most one loader worker'
        )
    return lines


TARGET = Target(
    "transformers",
    schema,
    settings,
    methods=None,
    takes_extra_columns=True,
    takes_images=True,
    takes_trees=True,
    takes_any_step_size=True,
    takes_any_packed_width=True,
)
