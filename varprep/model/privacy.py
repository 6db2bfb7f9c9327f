"""Keeps absolute paths and the text literals of `--where` out of datasets, since those get published.

Every stage's result passes through here, and so does a dataset of an older format when it is loaded.
"""

import dataclasses
import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from varprep.base import files
from varprep.model import local_folders
from varprep.model.contents import SKIPPED_FILE, TOKENIZER_FOLDER, Contents
from varprep.model.manifest import InputFile, Manifest, Portion, Source, Stage
from varprep.options.stages import STAGES

_SQL_QUOTING = re.compile(
    r"""(?P<name>"[^"]*")|(?P<rest>(--|/\*|\$|\b[eE]').*)|(?P<text>('[^']*')+)""",
    re.DOTALL,
)
_UPWARDS = re.compile(r"^(\.\./)+")
_VOCABULARY_FILES = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")
_TOKEN_SETTING = re.compile(r"(tokens?|tokens_decoder|template)$")


def public(contents: Contents, named: Sequence[str] = ()) -> Contents:
    """The dataset as others may see it. `named` is its inputs as the user gave them: folders and globs too."""
    before = contents.manifest
    manifest = public_manifest(before, named)
    attachments = dict(contents.attachments)
    for name, data in attachments.items():
        if name.startswith(TOKENIZER_FOLDER) and name.endswith(".json") and not name.endswith(_VOCABULARY_FILES):
            attachments[name] = _public_settings(data)
    if SKIPPED_FILE in attachments:
        attachments[SKIPPED_FILE] = _public_skipped(attachments[SKIPPED_FILE], before, manifest)
    return contents.replace(manifest=manifest, attachments=attachments)


def public_manifest(manifest: Manifest, named: Sequence[str] = ()) -> Manifest:
    """Applying it again changes nothing."""
    inputs = _public_inputs(manifest.inputs, named)
    renamed = {old.name: new.name for old, new in zip(manifest.inputs, inputs, strict=True)}
    folders = {s.name: path for s in manifest.sources if s.name not in renamed and (path := _absolute(s.name))}
    short = _short_names(list(folders.values()), (), taken={source.name for source in manifest.sources})
    renamed |= {name: short[path] for name, path in folders.items()}
    tokenizer, run = manifest.tokenizer, manifest.run
    if _absolute(tokenizer.name):
        tokenizer = dataclasses.replace(tokenizer, name=public_name(tokenizer.name), is_renamed=True)
    if run:
        phases = (dataclasses.replace(p, name=public_name(p.name), stages=_public_stages(p.stages)) for p in run.joined)
        run = dataclasses.replace(run, joined=tuple(phases))
    return dataclasses.replace(
        manifest,
        tokenizer=tokenizer,
        run=run,
        stages=_public_stages(manifest.stages),
        sources=tuple(_public_source(source, renamed) for source in manifest.sources),
        earlier_sources=tuple(_public_source(s, {s.name: public_name(s.name)}) for s in manifest.earlier_sources),
        mixture=manifest.mixture and dataclasses.replace(manifest.mixture, portions=_public(manifest.mixture.portions)),
        inputs=inputs,
        history=tuple(dataclasses.replace(steps, name=public_name(steps.name)) for steps in manifest.history),
    )


def _public(portions: Sequence[Portion]) -> tuple[Portion, ...]:
    return tuple(dataclasses.replace(p, name=public_name(p.name), parts=_public(p.parts)) for p in portions)


def public_name(name: str) -> str:
    """The last part of an absolute path. Any other name stays as it is."""
    path = _absolute(name)
    return os.path.basename(path) if path else name


def masked_sql(condition: str) -> str:
    """The condition with `'...'` for each text. A comment or a rarer way of quoting hides all that follows too."""
    masks = {"text": "'...'", "rest": "..."}
    return _SQL_QUOTING.sub(lambda match: masks.get(match.lastgroup or "", match[0]), condition)


def _absolute(name: str) -> str | None:
    """The absolute path that `name` spells, if it does."""
    if not name.startswith(("/", "~", "file://", "local://")):
        return None
    path = re.sub("^(file|local)://", "", name) if files.is_url(name) else os.path.expanduser(name)
    return os.path.normpath(path) if os.path.isabs(path) else None


def _public_inputs(inputs: Sequence[InputFile], named: Sequence[str]) -> tuple[InputFile, ...]:
    """Each local file by a relative path and the id of the folder where that starts."""
    paths = [_absolute(entry.path) if entry.path and entry.folder is None else None for entry in inputs]
    # A file that was named by a relative path keeps that name.
    to_shorten = [path for entry, path in zip(inputs, paths, strict=True) if path and _absolute(entry.name)]
    short = _short_names(to_shorten, named, taken={entry.name for entry in inputs})
    remember, result = functools.cache(local_folders.remember), []
    for entry, path in zip(inputs, paths, strict=True):
        if path is None:
            name = "a pipe" if _absolute(entry.name) else entry.name  # such as /dev/fd/63
            result.append(entry if name == entry.name else dataclasses.replace(entry, name=name))
            continue
        name = short[path] if _absolute(entry.name) else entry.name
        ending = _UPWARDS.sub("", os.path.normpath(name))
        if not path.endswith(os.sep + ending):
            ending = os.path.basename(path)
        folder = os.path.normpath(path.removesuffix(ending))
        result.append(dataclasses.replace(entry, name=name, path=ending, folder=remember(folder)))
    return tuple(result)


def _short_names(paths: Sequence[str], named: Sequence[str], taken: set[str]) -> dict[str, str]:
    """The end of each path: from the folder or wildcard that the user named, and longer where two would be equal."""
    starts = {os.path.dirname(re.split(r"[*?[]", path)[0]) for path in filter(None, map(_absolute, named))}
    parts = {path: path.split(os.sep)[1:] for path in paths}
    lengths = {}
    for path in parts:
        below = (length for length in range(1, len(parts[path])) if path.rsplit(os.sep, length)[0] in starts)
        lengths[path] = next(below, 1)
    while True:
        names = {path: "/".join(parts[path][-length:]) for path, length in lengths.items()}
        counts = Counter([*names.values(), *taken])
        clashing = [path for path, name in names.items() if counts[name] > 1 and lengths[path] < len(parts[path])]
        if not clashing:
            return names
        for path in clashing:
            lengths[path] += 1


def _public_source(source: Source, renamed: Mapping[str, str]) -> Source:
    paths = _paths_among("tokenize", source.options)
    folders = {
        option: local_folders.remember(os.path.dirname(path))
        for option, value in paths.items()
        if isinstance(value, str) and (path := _absolute(value))
    }
    return dataclasses.replace(
        source,
        name=renamed.get(source.name, source.name),
        options=_public_options("tokenize", source.options),
        option_folders={**source.option_folders, **folders},
        stages=_public_stages(source.stages),
    )


def _public_stages(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    return tuple(dataclasses.replace(stage, options=_public_options(stage.name, stage.options)) for stage in stages)


def _public_options(stage: str, options: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(options)
    for option, value in _paths_among(stage, options).items():
        result[option] = public_name(value) if isinstance(value, str) else list(map(public_name, value))
    if isinstance(options.get("weights"), dict):
        result["weights"] = _public_keys(options["weights"])
    if options.get("where"):
        result["where"] = masked_sql(options["where"])
    return result


def _public_keys(weights: Any) -> Any:
    """Weights by name. A dataset may be named by its path."""
    if not isinstance(weights, dict):
        return weights
    return {public_name(name): _public_keys(weight) for name, weight in weights.items()}


def _paths_among(stage: str, options: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """Those of a stage's recorded options that are declared as paths."""
    kinds = {field.name: field.metadata["kind"] for field in dataclasses.fields(STAGES[stage])}
    declared = [name for name, kind in kinds.items() if kind.is_path or kind.may_be_path]
    return {name: options[name] for name in declared if options.get(name)}


def _public_skipped(listed: bytes, before: Manifest, after: Manifest) -> bytes:
    """The list of skipped records. A message may name a file that an option gave, such as the template."""
    renamed = {old.name: new.name for old, new in zip(before.inputs, after.inputs, strict=True)}
    options = [value for source in before.sources for value in _paths_among("tokenize", source.options).values()]
    folders = {os.path.dirname(path) for value in options if isinstance(value, str) and (path := _absolute(value))}
    lines = []
    for entry in map(json.loads, listed.splitlines()):
        for folder in sorted(folders - {os.sep}, reverse=True):
            entry["message"] = entry["message"].replace(folder + os.sep, "")
        lines.append(json.dumps(entry | {"file": renamed.get(entry["file"]) or public_name(entry["file"])}) + "\n")
    return "".join(lines).encode()


def _public_settings(data: bytes) -> bytes:
    """A tokenizer's or a model's settings. transformers saves there where it found its files, and never needs it."""
    try:
        settings = json.loads(data)
    except ValueError:
        return data
    cleaned = _without_paths(settings)
    return data if json.dumps(cleaned) == json.dumps(settings) else json.dumps(cleaned, indent=2).encode()


def _without_paths(value: Any) -> Any:
    def is_path(item: Any) -> bool:
        return isinstance(item, str) and re.match(r"/|[A-Za-z]:\\", item) is not None

    if isinstance(value, list):
        return [_without_paths(item) for item in value if not is_path(item)]
    if not isinstance(value, dict):
        return value
    result = {}
    for key, item in value.items():
        if _TOKEN_SETTING.search(key):  # a token may well start with a slash
            result[key] = item
        elif not is_path(item):
            result[key] = _without_paths(item)
    return result
