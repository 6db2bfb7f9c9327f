"""The files through which the `datasets` library opens a folder, or is kept from opening it."""

import json
from collections.abc import Iterable

from varprep.base import digests
from varprep.model.manifest import DATASET_DICT, Manifest
from varprep.options.job import RENDERED

REFUSAL = """\
---
configs:
- config_name: default
  data_files: use-varprep.open-or-varprep-convert-for-this-folder
---

"""
"""The card's front matter where `datasets` must not open the folder. Its error quotes the name that it can't find."""


def content_hash(manifest: Manifest) -> str:
    return digests.of_values({name: [s.data.checksum for s in split.shards] for name, split in manifest.splits.items()})


def loader_files(manifest: Manifest, card: str) -> dict[str, bytes]:
    """By their paths, with `DATASET_DICT` last.

    `load_dataset` and `map` key their caches on the description and the fingerprint. Without the content hash in
    both, they would serve the old data after the folder is rewritten.
    """
    if manifest.layout != RENDERED:
        return {"README.md": (REFUSAL + card).encode("utf-8", "backslashreplace")}
    description = f"varprep dataset {content_hash(manifest)}"
    found: dict[str, object] = {}
    for name, split in manifest.splits.items():
        found[f"{name}/dataset_info.json"] = {"description": description, "citation": "", "homepage": "", "license": ""}
        found[f"{name}/state.json"] = {
            "_data_files": [{"filename": shard.data.path.rpartition("/")[2]} for shard in split.shards],
            "_fingerprint": digests.of_values(description, name)[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
    found[DATASET_DICT] = {"splits": list(manifest.splits)}
    encoded = {name: json.dumps(value, indent=1).encode() + b"\n" for name, value in found.items()}
    return {"README.md": readme(description, manifest.splits, "arrow", card)} | encoded


def readme(description: str, splits: Iterable[str], suffix: str, card: str) -> bytes:
    """`card` under the front matter that tells `load_dataset` each split's files."""
    front = ["---", "configs:", "- config_name: default", f"  description: {description}", "  data_files:"]
    for name in splits:
        front += [f"  - split: {name}", f"    path: {name}/data-*.{suffix}"]
    return "\n".join([*front, "---", "", card]).encode("utf-8", "backslashreplace")
