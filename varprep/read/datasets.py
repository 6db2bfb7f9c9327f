"""A folder as a dataset: its subsets, its splits and their files.

This covers what `datasets` saves and the repositories of the Hub. Their files go through varprep's own readers,
because the loaders of `datasets` guess types and so change text.
"""

import json
import os
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from varprep.base import files
from varprep.data.manifest import MANIFEST
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import formats
from varprep.read.folders import choose_files, some
from varprep.read.listing import Sizes
from varprep.read.opening import reading
from varprep.read.outputs import own_output

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")


@dataclass(frozen=True)
class Described:
    splits: dict[str, list[str]]
    """The files of each split, relative to the folder, in order."""
    are_documents: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Folder:
    path: str
    name: str
    """The dataset's name in messages."""
    sizes: Sizes

    def text(self, name: str) -> str:
        with reading(self.path, files.join(self.name, name)):
            return files.read(files.join(self.path, name)).decode("utf-8-sig", "replace")


def describe(folder: Folder, subset: str | None, options: ReadOptions) -> Described:
    try:
        return _describe(folder, subset, options)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise VarprepError(
            f"{folder.name}: the dataset's description is damaged ({error!r}). Save it again, or name its data files."
        ) from error


def _describe(folder: Folder, subset: str | None, options: ReadOptions) -> Described:
    is_split = _is_saved(folder, "") and os.path.exists(os.path.join(folder.path, os.pardir, MANIFEST))
    if MANIFEST in folder.sizes or is_split:
        raise own_output(folder.name, folder.path)
    if not _is_saved(folder, "") and (configs := _card_configs(folder)):
        defaults = [name for name, config in configs.items() if config.get("default") or name == "default"]
        name = _choose_subset(folder, list(configs), subset or (defaults[0] if defaults else None))
        return _configured(folder, configs[name], options)
    prefix = ""
    if subset not in (None, "default"):
        children = [] if _is_saved(folder, "") else sorted({name.split("/")[0] for name in folder.sizes if "/" in name})
        prefix = _choose_subset(folder, children, subset) + "/"
    elif not _is_saved(folder, ""):
        children = sorted({name.split("/")[0] for name in folder.sizes if "/" in name})
        if saved := [child for child in children if f"{child}/dataset_dict.json" in folder.sizes]:
            prefix = _choose_subset(folder, children if len(saved) < len(children) else saved, None) + "/"
    if _is_saved(folder, prefix):
        return _saved(folder, prefix)
    return _inferred(folder, [name for name in folder.sizes if name.startswith(prefix)], prefix, options)


def _choose_subset(folder: Folder, names: list[str], wanted: str | None) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise UsageError(f"{folder.name} has no subsets. Leave out --subset.")
    fault = "has several subsets" if wanted is None else f"has no subset {wanted!r}"
    listed = ", ".join(names[:40]) + (f" and {len(names) - 40:,} more" if len(names) > 40 else "")
    raise UsageError(f"{folder.name} {fault}. Pass --subset with one of: {listed}.")


def _is_saved(folder: Folder, prefix: str) -> bool:
    names = folder.sizes
    return (
        f"{prefix}dataset_dict.json" in names or {f"{prefix}state.json", f"{prefix}dataset_info.json"} <= names.keys()
    )


def _saved(folder: Folder, prefix: str) -> Described:
    """What `save_to_disk` wrote. Its state lists the files, since stale ones and caches may lie beside them."""
    if f"{prefix}dataset_dict.json" in folder.sizes:
        names = json.loads(folder.text(f"{prefix}dataset_dict.json"))["splits"]
        return Described({name: _saved_files(folder, f"{prefix}{name}/") for name in names})
    split = json.loads(folder.text(f"{prefix}state.json")).get("_split") or "train"
    return Described({split: _saved_files(folder, prefix)})


def _saved_files(folder: Folder, prefix: str) -> list[str]:
    names = [prefix + entry["filename"] for entry in json.loads(folder.text(f"{prefix}state.json"))["_data_files"]]
    if missing := [name for name in names if name not in folder.sizes]:
        raise VarprepError(f"{folder.name}: the saved dataset lacks {some(missing)}. Copy or save it again.")
    return names


def _card_configs(folder: Folder) -> dict[str, dict[str, Any]]:
    """The subsets that the front matter of README.md lists."""
    card = folder.text("README.md") if "README.md" in folder.sizes else ""
    front = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
    if not front or "configs" not in front[1]:
        return {}
    import yaml

    try:
        matter = yaml.safe_load(front[1])
    except yaml.YAMLError as error:
        raise ValueError("README.md does not start with valid YAML") from error
    configs = matter.get("configs") or []
    return {str(config["config_name"]): config for config in configs if isinstance(config, dict)}


def _configured(folder: Folder, config: dict[str, Any], options: ReadOptions) -> Described:
    from fsspec.utils import glob_translate

    prefix = posixpath.normpath(config["data_dir"]) + "/" if config.get("data_dir") not in (None, ".") else ""
    listed = config.get("data_files")
    if not listed:
        return _inferred(folder, [name for name in folder.sizes if name.startswith(prefix)], prefix, options)
    if isinstance(listed, str) or (isinstance(listed, list) and isinstance(listed[0], str)):
        listed = {"train": listed}
    elif isinstance(listed, list):
        listed = {entry["split"]: entry["path"] for entry in listed}
    splits: dict[str, list[str]] = {}
    for split, patterns in listed.items():
        globs = [prefix + pattern for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
        regexes = [re.compile(glob_translate(posixpath.normpath(glob))) for glob in globs]
        splits[str(split)] = [name for regex in regexes for name in folder.sizes if regex.fullmatch(name)]
    chosen = choose_files(folder.path, folder.name, {name for names in splits.values() for name in names}, options)
    data = set(chosen.names)
    splits = {split: [name for name in dict.fromkeys(names) if name in data] for split, names in splits.items()}
    return Described(splits, chosen.are_documents, chosen.notes)


def _inferred(folder: Folder, names: list[str], prefix: str, options: ReadOptions) -> Described:
    """Splits by the names of files and folders, such as `train.jsonl` or `test/0.parquet`."""
    saved = [name.removesuffix("state.json") for name in names if posixpath.basename(name) == "state.json"]
    for inner in saved:
        if _is_saved(folder, inner):
            names = [name for name in names if not name.startswith(inner)] + _saved_files(folder, inner)
    chosen = choose_files(folder.path, folder.name, sorted(names), options)
    splits: dict[str, list[str]] = {}
    for name in chosen.names:
        splits.setdefault(_split_of(name.removeprefix(prefix)), []).append(name)
    unnamed = splits.pop("", [])
    # Among loose documents, `test_lexer.py` is a document like the others.
    loose = chosen.are_documents or not all(map(formats.named_by, chosen.names))
    if unnamed and (loose or set(splits) <= {"train"}):
        return Described({"train": chosen.names}, chosen.are_documents, chosen.notes)
    notes = chosen.notes
    if unnamed and "train" in splits:
        notes = [*notes, f"{folder.name}: left out {some(unnamed)} as they belong to no split. Name a file to read it."]
    elif unnamed:
        splits["train"] = unnamed
    return Described(splits, chosen.are_documents, notes)


def _split_of(name: str) -> str:
    if shard := _SHARD.fullmatch(name):
        return shard[1]
    words = re.split(r"[-._ /\d]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")
