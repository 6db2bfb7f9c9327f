"""A dataset's folder: the names of its files, those that `datasets` needs, and reading shards back."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa

from varprep.base import arrow, digests, files
from varprep.errors import VarprepError
from varprep.model.contents import HISTORY_FOLDER
from varprep.model.manifest import DATASET_DICT, Manifest, StoredFile
from varprep.options.job import RENDERED

REFUSAL = """\
---
configs:
- config_name: default
  data_files: use-varprep.open-or-varprep-convert-for-this-folder
---

"""
"""The card's front matter where `datasets` must not open the folder. Its error quotes the name that it can't find."""


def shard_names(split: str, index: int, count: int) -> tuple[str, str]:
    """The paths of a shard and of its provenance. The loaders read any folder that isn't hidden."""
    name = f"data-{index:05d}-of-{count:05d}.arrow"
    return f"{split}/{name}", f".provenance/{split}/{name}"


def content_hash(manifest: Manifest) -> str:
    return digests.of_values({name: [s.data.checksum for s in split.shards] for name, split in manifest.splits.items()})


def loader_files(manifest: Manifest, card: str) -> dict[str, bytes]:
    """The files through which `datasets` opens the folder, with `DATASET_DICT` last.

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


def read_stored(folder: str, stored: StoredFile, *, check: bool = True) -> pa.Buffer:
    """A file that the manifest lists, mapped if it is local. With `check`, its checksum is compared too."""
    path = files.join(folder, stored.path)
    try:
        if files.is_url(path):
            from varprep.base import ranges

            data = pa.py_buffer(ranges.read(path, [0], [stored.size + 1])[0])
        else:
            with pa.memory_map(path) as mapped:
                data = mapped.read_buffer()
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    if data.size != stored.size:
        raise damaged(path, f"has {data.size:,} bytes, not {stored.size:,}")
    if check and digests.of_bytes(data) != stored.checksum:
        raise damaged(path, "does not match its checksum")
    return data


def history_files(folder: str, manifest: Manifest) -> dict[str, bytes]:
    """Mapped, since they have an entry for every piece that was trained."""
    listed = (stored for stored in manifest.other_files if stored.path.startswith(HISTORY_FOLDER))
    return {stored.path: arrow.as_bytes(read_stored(folder, stored)) for stored in listed}


def read_batches(folder: str, stored: StoredFile, *, check: bool = True) -> Iterator[pa.RecordBatch]:
    """The batches of a shard or of its provenance. The two files have the same rows in each batch."""
    data = read_stored(folder, stored, check=check)
    try:
        yield from pa.ipc.open_stream(data)
    except (OSError, pa.ArrowException) as error:
        raise damaged(files.join(folder, stored.path), "is not a whole Arrow stream") from error


def damaged(path: str, fault: str) -> VarprepError:
    return VarprepError(f"{files.redact(path)} {fault}. Copy the dataset or build it again.")
