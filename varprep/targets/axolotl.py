"""Axolotl, which takes tokenized examples and pads or packs them itself. It takes preference data only as text."""

from varprep.errors import UsageError
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import ATTENTION_MASK, INPUT_IDS, LABELS, RowSchema
from varprep.targets import advice
from varprep.targets.target import Target, refuse_buckets


def schema(manifest: RowsManifest) -> RowSchema:
    if manifest.rows.packed:
        raise UsageError(
            "Axolotl would read a packed row as one example. Use `varprep pad --target axolotl`: it packs for itself."
        )
    refuse_buckets(manifest, "Axolotl")
    return RowSchema((INPUT_IDS, ATTENTION_MASK, LABELS), pads=False)


def settings(manifest: RowsManifest) -> list[str]:
    values: dict[str, object] = {"datasets": "[{path: FOLDER, split: train, type: null}]"}
    if advice.has_validation(manifest):
        values["test_datasets"] = "[{path: FOLDER, split: validation, type: null}]"
    values |= {"sequence_len": manifest.rows.width, "pad_to_sequence_len": True}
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


TARGET = Target("Axolotl", schema, settings, packs_for_itself=True)
