"""Rows to one trainer's columns, and back. A new target is one module and one line in `TARGETS`."""

import json

from varprep.model.manifest import Manifest
from varprep.options.job import RENDERED
from varprep.targets import (
    advice,
    axolotl,
    carried,
    easycontext,
    examples,
    hf,
    llama_factory,
    nanotron,
    torchtune,
    trl,
)
from varprep.targets.base import Rendering, Target

TARGETS: dict[str, Target] = {
    "hf": hf.TARGET,
    "trl": trl.TARGET,
    "llama-factory": llama_factory.TARGET,
    "torchtune": torchtune.TARGET,
    "easycontext": easycontext.TARGET,
    "nanotron": nanotron.TARGET,
    "axolotl": axolotl.TARGET,
}


def rendering_of(manifest: Manifest) -> Rendering:
    """How this dataset is stored. Raises `UsageError` if its target can't take it."""
    if manifest.rows is None:
        return examples.rendering(manifest)
    return carried.rendering(TARGETS[manifest.rows.target], manifest)


def trainer_settings(manifest: Manifest) -> list[str]:
    """How to train on a dataset, in full, for its card."""
    rows = manifest.rows
    if rows is None or manifest.tokenizer.architecture in ("encoder", "encoder-decoder"):
        return []  # every trainer's settings are for a decoder-only model
    if len(advice.step_sizes(manifest)) > 1:
        return advice.own_loop(manifest)
    batch_sizes = {phase.batch_size for phase in manifest.phases}
    is_plain = manifest.layout == RENDERED and not (
        rows.loss_weights or manifest.sides_in_row > 1 or len(batch_sizes) > 1
    )
    if advice.takes_one_call(manifest) and not is_plain:
        return advice.one_call(manifest, "FOLDER")
    settings = TARGETS[rows.target].settings(manifest)
    if manifest.layout != RENDERED and any("FOLDER" in line and "varprep" not in line for line in settings):
        return [
            "# first make the FOLDER that the trainer reads: varprep convert IN --layout rendered -o FOLDER",
            *settings,
        ]
    return settings


def short_settings(manifest: Manifest, folder: str) -> list[str]:
    """How to train on a dataset, for the summary: the one call, where there is one."""
    settings = trainer_settings(manifest)
    if settings and advice.takes_one_call(manifest) and len(advice.step_sizes(manifest)) <= 1:
        return advice.one_call(manifest, json.dumps(folder, ensure_ascii=False))
    return settings
