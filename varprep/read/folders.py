"""A folder as a dataset: which of its files are data, and its subsets and splits.

The card and the names of splits are read by the rules of `datasets`, which is imported only for a folder that has such.
The files go through varprep's own readers, because the loaders of `datasets` guess types and so change text.
"""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import field
from itertools import filterfalse
from typing import Any

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.model.manifest import EXPORT_MANIFEST, MANIFEST, TRAIN, VALIDATION
from varprep.options.reading import COMPRESSION_SUFFIXES, ReadOptions, format_marked_by, format_named_by, suffix_of
from varprep.read import companions
from varprep.read.listing import Sizes, own_output_error
from varprep.read.opening import is_binary, read_errors

_METADATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json|dataset_dict\.json"
    r"|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_BINARY_SUFFIX = re.compile(r"\.(png|jpe?g|gif|webp|ico|pdf|zip|whl|tar|tgz|docx|pyc|so|bin|npy|pt|wav|mp[34])")
_EXPORTED_SHARD = re.compile(r"(?<![^/])(data|mask)-\d{5}-of-\d{5}\.|\.mds$")
_LARGEST_NOTES = 100_000
"""Beside files of tokens, a .json file of at most so many bytes holds their settings or statistics."""
_MAY_NAME_A_SPLIT = re.compile(r"(?<![a-z])(val|dev|test|eval)|^data/(?!train-\d).*-of-", re.IGNORECASE)
"""A quick first look. Where no name matches, all files are train."""


@frozen
class Splits:
    files: dict[str, list[str]]
    """The files of each split, relative to the folder, in order."""
    are_documents: bool = False
    notes: list[str] = field(default_factory=list)


@frozen
class Folder:
    path: str
    name: str
    """The dataset's name in messages."""
    sizes: Sizes

    def text(self, name: str) -> str:
        with read_errors(self.path, files.join(self.name, name)):
            return files.read(files.join(self.path, name)).decode("utf-8-sig", "replace")


def find_splits(folder: Folder, subset: str | None, options: ReadOptions) -> Splits:
    try:
        return _find_splits(folder, subset, options)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise VarprepError(
            f"{folder.name}: the dataset's description is damaged ({error!r}). Save it again, or name its data files."
        ) from error


def _find_splits(folder: Folder, subset: str | None, options: ReadOptions) -> Splits:
    is_split = _is_saved(folder, "") and os.path.exists(os.path.join(folder.path, os.pardir, MANIFEST))
    if MANIFEST in folder.sizes or is_split:
        raise own_output_error(folder.name, folder.path)
    if not _is_saved(folder, "") and (configs := _card_configs(folder)):
        by_name, default = {str(name): config for name, config in configs.items()}, configs.get_default_config_name()
        name = _choose_subset(folder, list(by_name), subset or (None if default is None else str(default)))
        return _configured_splits(folder, by_name[name], options)
    prefix = ""
    if subset not in (None, "default"):
        children = [] if _is_saved(folder, "") else sorted({name.split("/")[0] for name in folder.sizes if "/" in name})
        prefix = _choose_subset(folder, children, subset) + "/"
    elif not _is_saved(folder, ""):
        children = sorted({name.split("/")[0] for name in folder.sizes if "/" in name})
        if saved := [child for child in children if f"{child}/dataset_dict.json" in folder.sizes]:
            prefix = _choose_subset(folder, children if len(saved) < len(children) else saved, None) + "/"
    if _is_saved(folder, prefix):
        return _saved_splits(folder, prefix)
    return _splits_by_name(folder, [name for name in folder.sizes if name.startswith(prefix)], prefix, options)


def require_whole_export(folder: Folder) -> None:
    """An export lists its files, so one that is missing is noticed. The folder may also be one of its splits."""
    if not any(map(_EXPORTED_SHARD.search, folder.sizes)):
        return
    path = (folder.path if files.is_url(folder.path) else os.path.abspath(folder.path)).rstrip("/")
    above, _, split = path.rpartition("/")
    places = [(path, ""), *([(above, f"{split}/")] if split in (TRAIN, VALIDATION) else [])]
    for root, prefix in places:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            listed = [file["path"] for file in json.loads(files.read(files.join(root, EXPORT_MANIFEST)))["files"]]
            shards = [name.removeprefix(prefix) for name in listed if name.startswith(prefix) and name[0] != "."]
            if missing := [name for name in shards if _EXPORTED_SHARD.search(name) and name not in folder.sizes]:
                raise VarprepError(
                    f"{folder.name}: the export lacks {some_names(missing)}. Copy it again, or name its files."
                )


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


def _saved_splits(folder: Folder, prefix: str) -> Splits:
    """What `save_to_disk` wrote. Its state lists the files, since stale ones and caches may lie beside them."""
    if f"{prefix}dataset_dict.json" in folder.sizes:
        names = json.loads(folder.text(f"{prefix}dataset_dict.json"))["splits"]
        return Splits({name: _saved_files(folder, f"{prefix}{name}/") for name in names})
    split = json.loads(folder.text(f"{prefix}state.json")).get("_split") or "train"
    return Splits({split: _saved_files(folder, prefix)})


def _saved_files(folder: Folder, prefix: str) -> list[str]:
    names = [prefix + entry["filename"] for entry in json.loads(folder.text(f"{prefix}state.json"))["_data_files"]]
    if missing := [name for name in names if name not in folder.sizes]:
        raise VarprepError(f"{folder.name}: the saved dataset lacks {some_names(missing)}. Copy or save it again.")
    return names


def _card_configs(folder: Folder) -> Any:
    """The subsets that the front matter of README.md lists, by name."""
    card = folder.text("README.md") if "README.md" in folder.sizes else ""
    if not re.search("^configs:", card, re.MULTILINE):
        return {}
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard
    from yaml import YAMLError

    try:
        return MetadataConfigs.from_dataset_card_data(DatasetCard(card).data)
    except YAMLError as error:
        raise ValueError("README.md does not start with valid YAML") from error


def _configured_splits(folder: Folder, config: dict[str, Any], options: ReadOptions) -> Splits:
    from datasets.data_files import sanitize_patterns

    prefix = posixpath.normpath(config["data_dir"]) + "/" if config.get("data_dir") not in (None, ".") else ""
    if not config.get("data_files"):
        return _splits_by_name(folder, [name for name in folder.sizes if name.startswith(prefix)], prefix, options)
    splits: dict[str, list[str]] = {}
    for split, patterns in sanitize_patterns(config["data_files"]).items():
        regexes = [_regex([posixpath.normpath(prefix + pattern)]) for pattern in patterns]
        splits[str(split)] = [name for regex in regexes for name in folder.sizes if regex.fullmatch(name)]
    chosen = _choose_files(folder, {name for names in splits.values() for name in names}, options)
    data = set(chosen.names)
    splits = {split: [name for name in dict.fromkeys(names) if name in data] for split, names in splits.items()}
    return Splits(splits, chosen.are_documents, chosen.notes)


def _splits_by_name(folder: Folder, names: list[str], prefix: str, options: ReadOptions) -> Splits:
    """Splits by the names of files and folders, such as `train.jsonl` or `test/0.parquet`."""
    saved = [name.removesuffix("state.json") for name in names if posixpath.basename(name) == "state.json"]
    for inner in saved:
        if _is_saved(folder, inner):
            names = [name for name in names if not name.startswith(inner)] + _saved_files(folder, inner)
    chosen = _choose_files(folder, sorted(names), options)
    all_train = Splits({"train": chosen.names}, chosen.are_documents, chosen.notes)
    if not any(_MAY_NAME_A_SPLIT.search(name.removeprefix(prefix)) for name in chosen.names):
        return all_train
    splits = _by_split(chosen.names, prefix)
    unnamed = splits.pop("", [])
    # Among loose documents, `test_lexer.py` is a document like the others.
    are_data = (format_named_by(name) or companions.has_token_suffix(name) for name in chosen.names)
    are_loose = chosen.are_documents or not all(are_data)
    if unnamed and (are_loose or set(splits) <= {"train"}):
        return all_train
    notes = chosen.notes
    if unnamed and "train" in splits:
        notes = [
            *notes,
            f"{folder.name}: left out {some_names(unnamed)} as they belong to no split. Name a file to read it.",
        ]
    elif unnamed:
        splits["train"] = unnamed
    return Splits(splits, chosen.are_documents, notes)


def _by_split(names: list[str], prefix: str) -> dict[str, list[str]]:
    """The files under the split that `datasets` sees in each one's name, in any letter case, or else under "".

    Its patterns are matched here, since its own search would list the folder again for each, outputs and all.
    """
    from datasets import data_files

    shard = re.compile(
        _regex([data_files.SPLIT_PATTERN_SHARDED.format(split="SPLIT")]).pattern.replace("SPLIT", r"([\w.]+)")
    )
    tables = data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME
    keywords = [(str(split), _regex(patterns)) for table in tables for split, patterns in table.items()]
    splits: dict[str, list[str]] = {}
    for name in names:
        relative = name.removeprefix(prefix)
        if match := shard.fullmatch(relative):
            split = match[1]
        else:
            split = next((split for split, regex in keywords if regex.fullmatch(relative.lower())), "")
        splits.setdefault(split, []).append(name)
    return splits


def _regex(globs: Iterable[str]) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, globs)))


@frozen
class _DataFiles:
    names: list[str]
    are_documents: bool
    """They are loose text files, to be read as text whatever their suffix, and their names say nothing of splits."""
    notes: list[str]


def _choose_files(folder: Folder, names: Collection[str], options: ReadOptions) -> _DataFiles:
    """The data among `names`. A note names what is left out."""
    names = list(filterfalse(companions.companions_among(names).__contains__, names))
    formats = {name: format_named_by(name) for name in names if not is_metadata(name)}
    if of_tokens := _files_of_tokens(folder, formats, options):
        return _DataFiles(of_tokens, False, left_out_note(folder.name, sorted(set(names) - set(of_tokens))))
    formats = {name: format for name, format in formats.items() if format != "tokens"}
    as_documents = options.format == "text" or (options.format is None and options.text_unit == "file")
    # Beside other data, a workbook is more often someone's notes on it.
    if options.format != "excel" and (as_documents or set(formats.values()) - {None, "excel"}):
        formats = {name: format for name, format in formats.items() if format != "excel"}
    records = [name for name, format in formats.items() if format not in (None, "text")]
    if options.format == "excel":
        data, are_documents = [name for name, format in formats.items() if format == "excel"], False
    elif records and not (as_documents and (options.format or len(records) < len(formats))):
        data, are_documents = [name for name, format in formats.items() if format or _is_shard(name)], False
    else:
        data = [name for name, format in formats.items() if format or not _is_binary(folder, name, options)]
        are_documents = as_documents
    left_out = sorted(set(names) - set(data), key=lambda name: (is_metadata(name), name))
    notes = left_out_note(folder.name, left_out)
    if are_documents and records and not options.format:
        notes.append(f"{folder.name}: read {some_names(records)} as plain text, because of --text-unit file.")
    return _DataFiles(data, are_documents, notes)


def _files_of_tokens(folder: Folder, formats: dict[str, str | None], options: ReadOptions) -> list[str]:
    """Those to read as token ids. Unless a flag says so, none are where the folder holds records too."""
    if options.format_of("") == "tokens":
        named = [name for name in formats if companions.has_token_suffix(name)]
        return named or [name for name, format in formats.items() if format is None]
    found = [
        name
        for name, format in formats.items()
        if format == "tokens" or companions.index_of(name, folder.sizes.__contains__)
    ]
    records = (name for name, format in formats.items() if format not in (None, "text", "excel", "tokens"))
    has_records = any(not name.endswith(".json") or folder.sizes[name] > _LARGEST_NOTES for name in records)
    if has_records or options.format_of(""):
        return []
    is_there = folder.sizes.__contains__
    companions.require_alike(formats, lambda name: companions.index_of(name, is_there), "index")
    return found


def is_metadata(path: str) -> bool:
    return _METADATA.fullmatch(posixpath.basename(path)) is not None


def left_out_note(shown: str, names: list[str]) -> list[str]:
    return [f"{shown}: left out {some_names(names)} as not data. Name a file to read it."] if names else []


def some_names(names: list[str]) -> str:
    """A few of the names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _is_shard(name: str) -> bool:
    """A compressed file with no other suffix, such as `part-0001.gz`."""
    return name.lower().endswith(COMPRESSION_SUFFIXES) and not suffix_of(name)


def _is_binary(folder: Folder, name: str, options: ReadOptions) -> bool:
    path = files.join(folder.path, name)
    if _BINARY_SUFFIX.fullmatch(suffix_of(path)):
        return True
    if files.is_url(path):  # a request for each file would cost more than reading them
        return False
    if (options.encoding or "").startswith(("utf-16", "utf-32")):
        return False
    with read_errors(path, path):
        head = files.read(path, 0, 1024)
    return is_binary(head) and not format_marked_by(head)
