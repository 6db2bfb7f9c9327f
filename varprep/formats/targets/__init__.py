"""Rows to one trainer's columns, and back. A new target is one module and one line in `TARGETS`."""

from varprep.data.manifest import Manifest
from varprep.formats.targets import axolotl, carried, easycontext, examples, hf, llama_factory, nanotron, torchtune, trl
from varprep.formats.targets.base import Rendering, Target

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
    return TARGETS[manifest.rows.target].settings(manifest) if manifest.rows else []
