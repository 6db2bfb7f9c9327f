"""TRL's `SFTTrainer`, and its `DPOTrainer` and `KTOTrainer` through `varprep.integrations.trl`."""

import numpy as np

from varprep.base import arrow
from varprep.errors import UsageError
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice, hf, preference
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import Grid, row_reader


def _render_packed(batch: Batch, manifest: Manifest) -> Columns:
    """TRL drops `position_ids` and makes its own from `seq_lengths`, where a zero would shift them."""
    grid = Grid.of(batch, manifest)
    lengths = grid.parts[grid.parts > 0].astype(np.int32)
    return hf.packed_columns(grid) | {"seq_lengths": arrow.ragged(lengths, grid.counts + (grid.padding > 0))}


def _render_unpaired(batch: Batch, manifest: Manifest) -> Columns:
    others = preference.answer_columns(batch, "KL_completion", *preference.mismatched(batch, manifest))
    return preference.render_parts(batch, manifest) | others


def rendering(manifest: Manifest) -> Rendering:
    if manifest.sides_in_row > 1 or not manifest.is_preference:
        return Rendering(_render_packed if advice.rows_of(manifest).packed else hf.render, row_reader(manifest), 3)
    advice.refuse_buckets(manifest, "on preference data, TRL")
    if manifest.kind == "pairs":
        return Rendering(preference.render_parts, preference.read_parts, 2, pads=False)
    if manifest.run and manifest.run.batch_size == 1:
        raise UsageError("TRL's KTO compares the rows of a micro-batch. Pass --batch-size 2 or more.")
    return Rendering(_render_unpaired, preference.read_parts, 2, pads=False)


def settings(manifest: Manifest) -> list[str]:
    width, method, imports = advice.rows_of(manifest).width, advice.trl_method(manifest), []
    arguments: dict[str, object]
    if manifest.is_preference:
        imports = [f"from varprep.integrations.trl import {method}Trainer"]
        arguments = {"max_length": width, "pad_to_multiple_of": width}
    else:
        arguments = {"max_length": None, "packing": False, "dataset_kwargs": '{"skip_prepare_dataset": True}'}
    lines = hf.trainer_lines(manifest, f"{method}Config", arguments, f"{method}Trainer", processing_class="tokenizer")
    if advice.rows_of(manifest).packed:
        lines.append("# with TRL 1.20 or later: earlier ones let the examples of a row attend to each other")
    streaming = "# do not stream: TRL turns dispatch_batches off, and whole shards are then dealt to the ranks"
    return imports + lines + [streaming] * bool(manifest.run and manifest.run.world_size > 1)


TARGET = Target(rendering, settings, carries_columns=True)
