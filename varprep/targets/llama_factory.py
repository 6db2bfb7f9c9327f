"""LLaMA-Factory, through `tokenized_path`."""

import pyarrow as pa

from varprep.base import arrow
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice, hf, preference
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import Grid, row_reader

_STAGES = {"pairs": "dpo", "unpaired": "kto"}


def _no_media(batch: Batch) -> Columns:
    """Empty image, video and audio columns. LLaMA-Factory's preference collators look them up in every row."""
    return {name: pa.nulls(len(batch)) for name in ("images", "videos", "audios")}


def _render_packed(batch: Batch, manifest: Manifest) -> Columns:
    grid = Grid.of(batch, manifest)
    return hf.packed_columns(grid) | {"attention_mask": grid.column(grid.piece_numbers())}


def _render_pairs(batch: Batch, manifest: Manifest) -> Columns:
    return hf.pair_columns(batch, manifest) | _no_media(batch)


def _render_unpaired(batch: Batch, manifest: Manifest) -> Columns:
    return {
        **hf.padded_columns(Grid.of(batch, manifest)),
        **hf.padded_columns(preference.mismatched_rows(batch, manifest), "kl_"),
        "kto_tags": arrow.flat(batch.pieces.label.astype(bool)),
        **_no_media(batch),
    }


def rendering(manifest: Manifest) -> Rendering:
    advice.require_multiple(manifest, 8, "LLaMA-Factory's collators would widen these rows")
    advice.refuse_packed_pairs(manifest, "LLaMA-Factory")
    if manifest.kind == "pairs":
        return Rendering(_render_pairs, preference.read_sides, 6)
    if manifest.kind == "unpaired":
        return Rendering(_render_unpaired, row_reader(manifest), 6)
    return (
        Rendering(_render_packed, row_reader(manifest), 4)
        if advice.rows_of(manifest).packed
        else Rendering(hf.render, row_reader(manifest), 3)
    )


def settings(manifest: Manifest) -> list[str]:
    rows, run = advice.rows_of(manifest), manifest.run
    values: dict[str, object] = {
        # Text too goes through `sft`: the collator of `pt` makes labels of its own.
        "stage": _STAGES.get(manifest.kind, "sft"),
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
    streaming = "# to stream, add streaming: true and accelerator_config: {dispatch_batches: true}"
    recurrent = "# Qwen3.5 and other models with recurrent layers leak on these rows: for them, use `varprep pad`"
    return lines + [recurrent] * rows.packed + [streaming] * bool(run)


TARGET = Target(rendering, settings)
