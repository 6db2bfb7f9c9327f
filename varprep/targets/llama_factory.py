"""LLaMA-Factory, through `tokenized_path`."""

from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import (
    ATTENTION_MASK,
    INPUT_IDS,
    LABELS,
    Column,
    ColumnRole,
    RowSchema,
    TokenView,
    with_prefix,
)
from varprep.targets import advice
from varprep.targets.target import Target, refuse_packed_pairs, require_multiple

# Its preference collators look these up in every row.
_NO_MEDIA = tuple(Column(name, ColumnRole.NULLS, dtype="null") for name in ("images", "videos", "audios"))
_PADDED = INPUT_IDS, ATTENTION_MASK, LABELS
_KTO = (
    *_PADDED,
    *with_prefix("kl", TokenView(side=0, is_borrowed=True), *_PADDED),
    Column("kto_tags", ColumnRole.EXAMPLE_LABEL, dtype="bool"),
)


def schema(manifest: RowsManifest) -> RowSchema:
    require_multiple(manifest, 8, "LLaMA-Factory's collators would widen these rows")
    refuse_packed_pairs(manifest, "LLaMA-Factory")
    kind = manifest.example_kind
    if kind.method == "DPO":
        return RowSchema((*kind.padded_columns, *_NO_MEDIA))
    if kind.method == "KTO":
        return RowSchema((*_KTO, *_NO_MEDIA))
    return RowSchema((*kind.packed_columns, ATTENTION_MASK) if manifest.rows.packed else _PADDED)


def settings(manifest: RowsManifest) -> list[str]:
    rows, run = manifest.rows, manifest.run
    values: dict[str, object] = {
        # Text too goes through `sft`: the collator of `pt` makes labels of its own.
        "stage": manifest.example_kind.method.lower(),
        "tokenized_path": "FOLDER",
        "dataset": "unused  # required, but never read",
        "cutoff_len": rows.width,
    }
    if advice.has_validation(manifest):
        values["eval_dataset"] = "unused"
    if rows.packed:
        values["neat_packing"] = True
        # Its collator counts Qwen-VL's positions through the whole row. That is harmless beside sdpa's mask, since
        # rotary positions are relative, but fa2 has no other boundaries.
        values["flash_attn"] = "sdpa  # fa2 fails above batch size 1, and leaks in Qwen-VL"
    if advice.has_order(manifest):
        values["disable_shuffling"] = True
    lines = advice.yaml_lines(values | advice.run_arguments(manifest)) + advice.ranks(manifest)
    if rows.packed:
        lines.append("# Qwen3.5 and other models with recurrent layers leak on these rows: for them, use `varprep pad`")
    if run:
        lines.append("# to stream, add streaming: true and accelerator_config: {dispatch_batches: true}")
    return lines


TARGET = Target("LLaMA-Factory", schema, settings, methods=("SFT", "DPO", "KTO"))
