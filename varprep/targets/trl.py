"""TRL's `SFTTrainer`, and its `DPOTrainer` and `KTOTrainer` through `varprep.integrations.trl`."""

from varprep.errors import UsageError
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import Column, ColumnRole, RowSchema, TokenView, answer_columns
from varprep.targets import hf
from varprep.targets.target import Target, refuse_buckets

_SEQ_LENGTHS = Column("seq_lengths", ColumnRole.SEQUENCE_LENGTHS)  # TRL makes its own position_ids from these
_KL_COMPLETION = answer_columns("KL_completion", TokenView(side=0, has_prompt=False, is_borrowed=True))


def schema(manifest: RowsManifest) -> RowSchema:
    kind = manifest.example_kind
    if manifest.rows.packed:
        return RowSchema((*kind.packed_columns, _SEQ_LENGTHS))
    if kind.method == "SFT":
        return RowSchema(kind.padded_columns)
    refuse_buckets(manifest, "on preference data, TRL")
    if kind.method == "DPO":
        return RowSchema(kind.example_columns, pads=False)
    if manifest.run and manifest.run.batch_size == 1:
        raise UsageError("TRL's KTO compares the rows of a micro-batch. Pass --batch-size 2 or more.")
    return RowSchema((*kind.example_columns, *_KL_COMPLETION), pads=False)


def settings(manifest: RowsManifest) -> list[str]:
    rows, method, lines = manifest.rows, manifest.example_kind.method, []
    arguments: dict[str, object]
    if method == "SFT":
        arguments = {"max_length": None, "packing": False, "dataset_kwargs": '{"skip_prepare_dataset": True}'}
    else:
        lines.append(f"from varprep.integrations.trl import {method}Trainer")
        arguments = {"max_length": rows.width, "pad_to_multiple_of": rows.width}
    lines += hf.trainer_lines(manifest, f"{method}Config", arguments, f"{method}Trainer", processing_class="tokenizer")
    if rows.packed:
        lines.append("# with TRL 1.20 or later: earlier ones let the examples of a row attend to each other")
    if manifest.run and manifest.run.world_size > 1:
        lines.append("# do not stream: TRL turns dispatch_batches off, and whole shards are then dealt to the ranks")
    return lines


TARGET = Target(
    "TRL",
    schema,
    settings,
    methods=("SFT", "DPO", "KTO"),
    takes_extra_columns=True,
    takes_images=True,
    takes_any_packed_width=True,
)
