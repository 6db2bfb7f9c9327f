"""All of a dataset's folder but the shards: the manifest's own sense, the tokenizer, and what `datasets` opens."""

import fnmatch
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from varprep.base import digests, files
from varprep.model.contents import HISTORY_FOLDER, SKIPPED_FILE
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.store.folder_store import FolderStore
from varprep.store.loader_files import REFUSAL, content_hash
from varprep.targets import TARGETS
from varprep.verification.problems import Problem

_MISLEADING = ("state.json", "dataset_infos.json", ".huggingface.yaml")
"""At the root, each makes `load_dataset` refuse the folder or set its card aside."""
_PLAIN_STATE: dict[str, object] = {
    "_format_columns": None,
    "_format_kwargs": {},
    "_format_type": None,
    "_output_all_columns": False,
}


def manifest_fault(manifest: Manifest) -> str | None:
    """Why no shard can be checked against this manifest, if that is so."""
    shape, run, splits = manifest.rows, manifest.run, manifest.splits
    if list(splits) not in ([TRAIN], [TRAIN, VALIDATION]) or not all(split.shards for split in splits.values()):
        return "it lacks a split, or a split's shards"
    if not manifest.inputs:
        return "it lists no inputs"
    if shape and (
        shape.width != TARGETS[shape.target].row_width(shape.seq_len)
        or (shape.packed and manifest.example_kind.why_not_packed)
    ):
        return "its rows have an impossible shape"
    ledger, rows = splits[TRAIN].ledger, sum(shard.rows for shard in splits[TRAIN].shards)
    if run and shape and not 0 < ledger.kept.examples <= ledger.unscheduled.examples + rows * shape.width:
        return "its ledger leaves an impossible epoch"
    return None


def read_other_files(folder: str, manifest: Manifest) -> tuple[dict[str, bytes], list[Problem]]:
    """The listed files that are no shards, as far as they are intact. Those that grow with the data aren't kept."""
    intact, problems = {}, []
    for stored in manifest.other_files:
        path, is_kept = files.join(folder, stored.path), not stored.path.startswith((HISTORY_FOLDER, SKIPPED_FILE))
        try:
            with files.remote_errors(path), files.open_read(path) as stream:
                data = stream.read() if is_kept else b""
                checksum = digests.of_bytes(data) if is_kept else digests.of_stream(stream)
                is_intact = (stream.tell(), checksum) == (stored.size, stored.checksum)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            problems.append(Problem("files", f"{stored.path} is missing"))
            continue
        if not is_intact:
            problems.append(Problem("checksum", f"{stored.path} does not match its checksum"))
        elif is_kept:
            intact[stored.path] = data
    return intact, problems


def check_loaders(store: FolderStore, others: Mapping[str, bytes]) -> Iterator[Problem]:
    """`load_from_disk` and `load_dataset` must both find the listed shards, in order, and no others."""
    manifest = store.manifest
    if not store.opens_in_datasets:
        if not others.get("README.md", REFUSAL.encode()).startswith(REFUSAL.encode()):
            yield Problem("files", "README.md would let load_dataset take this folder for rows")
        return
    present, listed = files.list_files(store.location), {stored.path for stored in manifest.other_files}
    for name in sorted(set(present) & set(_MISLEADING)):
        yield Problem("files", f"{name} would mislead load_dataset. Remove it")
    stamp = content_hash(manifest)
    tests: dict[str, Any] = {
        "dataset_dict.json": lambda text: json.loads(text)["splits"] == list(manifest.splits),
        "README.md": lambda text: _card_is_right(text, manifest, stamp),
    }
    for name, split in manifest.splits.items():
        paths, pattern = [shard.data.path for shard in split.shards], f"{name}/data-*.arrow"
        in_folder = (path for path in present if posixpath.dirname(path) == name)
        for stray in sorted({path for path in in_folder if fnmatch.fnmatchcase(path, pattern)} - set(paths)):
            yield Problem("files", f"{stray} is no shard of this dataset, and load_dataset would read it. Remove it")
        if paths != sorted({path for path in paths if fnmatch.fnmatchcase(path, pattern)}):
            yield Problem("files", f"load_dataset would not read the shards of {name} as the manifest lists them")
        tests[f"{name}/state.json"] = lambda text, paths=paths: _state_is_right(json.loads(text), paths)
        tests[f"{name}/dataset_info.json"] = lambda text: stamp in json.loads(text)["description"]
    for name, test in tests.items():
        if name not in listed:
            yield Problem("files", f"the manifest doesn't list {name}, which `datasets` needs")
        elif name in others and not _passes(test, others[name]):
            yield Problem("files", f"{name} doesn't describe these shards, so `datasets` would serve other data")


def _passes(test: Any, text: bytes) -> bool:
    try:
        return bool(test(text))
    except (ValueError, KeyError, TypeError, IndexError):
        return False


def _state_is_right(state: Any, paths: list[str]) -> bool:
    named = [entry["filename"] for entry in state["_data_files"]]
    is_plain = all(state[key] == value for key, value in _PLAIN_STATE.items()) and "_split" in state
    return named == list(map(posixpath.basename, paths)) and is_plain and isinstance(state["_fingerprint"], str)


def _card_is_right(text: bytes, manifest: Manifest, stamp: str) -> bool:
    """Without the content hash in its description, `load_dataset` serves the cache of an earlier build."""
    import yaml

    before, front, _ = text.split(b"---\n", 2)
    try:
        (config,) = yaml.safe_load(front)["configs"]
    except yaml.YAMLError:
        return False
    wanted = [{"split": name, "path": f"{name}/data-*.arrow"} for name in manifest.splits]
    return not before and config["data_files"] == wanted and stamp in config["description"]
