"""Axolotl, which takes tokenized examples and pads or packs them itself."""

import numpy as np

from varprep.base import arrow
from varprep.base.arrays import IGNORE, starts_of
from varprep.errors import UsageError
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import row_reader


def _render(batch: Batch, manifest: Manifest) -> Columns:
    lengths, ids, labels = batch.pieces.length, batch.ids.astype(np.int32), batch.labels
    labels[starts_of(lengths)] = IGNORE
    cells = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
    return {name: arrow.ragged(values, lengths) for name, values in cells.items()}


def rendering(manifest: Manifest) -> Rendering:
    if manifest.is_preference:
        raise UsageError("Axolotl takes preference data only as text. Use --target trl or llama-factory.")
    if advice.rows_of(manifest).packed:
        raise UsageError(
            "Axolotl would read a packed row as one example. Use `varprep pad --target axolotl`: it packs for itself."
        )
    advice.refuse_buckets(manifest, "Axolotl")
    return Rendering(_render, row_reader(manifest), 3, pads=False)


def settings(manifest: Manifest) -> list[str]:
    values: dict[str, object] = {"datasets": "[{path: FOLDER, split: train, type: null}]"}
    if advice.has_validation(manifest):
        values["test_datasets"] = "[{path: FOLDER, split: validation, type: null}]"
    values |= {"sequence_len": advice.rows_of(manifest).width, "pad_to_sequence_len": True}
    if advice.has_order(manifest):
        values |= {"curriculum_sampling": True, "shuffle_merged_datasets": False}
    if run := manifest.run:
        values |= {
            "sample_packing": "false  # if true, it takes fewer steps: drop max_steps",
            "max_steps": run.steps,
            "num_epochs": 1,
            "micro_batch_size": run.batch_size,
            "gradient_accumulation_steps": run.grad_accum,
        }
    return advice.yaml_lines(values) + advice.ranks(manifest)


TARGET = Target(rendering, settings)
