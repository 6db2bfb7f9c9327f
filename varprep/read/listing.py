"""The files below a folder or behind a glob, on disk or at a URL, without the outputs that varprep wrote there."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from varprep.base import files
from varprep.errors import VarprepError
from varprep.model.manifest import EXPORT_MANIFEST, MANIFEST
from varprep.read.opening import read_errors

Sizes = dict[str, int]
"""Files in sorted order, each with its size in bytes."""

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_MANIFESTS = (MANIFEST, EXPORT_MANIFEST)
_Size = TypeVar("_Size")


def is_glob(path: str) -> bool:
    # In a web address, a question mark starts the query.
    return _WILDCARD.search(path) is not None and not path.startswith(("http://", "https://"))


def is_hidden(relative: str) -> bool:
    # Excel keeps a lock file named ~$NAME beside a workbook that is open.
    return any(part.startswith((".", "~$")) or part in ("__MACOSX", "__pycache__") for part in relative.split("/"))


def below(folder: str) -> Sizes:
    """Every file below `folder` that is not hidden, by its relative path with forward slashes."""
    with read_errors(folder, files.redact(folder)):
        if not files.is_url(folder):
            return dict(sorted(_walk(folder, "", frozenset())))
        system, key = files.filesystem(folder)
        prefix = key.rstrip("/") + "/"
        found = system.find(key, detail=True)
    relative = {name[len(prefix) :]: info for name, info in found.items() if name.startswith(prefix)}
    return {
        name: int(relative[name]["size"])
        for name in sorted(relative)
        if name and not name.endswith("/") and not is_hidden(name)
    }


def fixed_folder(pattern: str) -> str:
    """A glob up to the last slash before its first wildcard."""
    wildcard = _WILDCARD.search(pattern)
    assert wildcard is not None
    return pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]


def match_pattern(pattern: str) -> dict[str, int | None]:
    """What `pattern` matches, in sorted order, each with its size if that is known and it is a file."""
    if not files.is_url(pattern):
        import glob

        return dict.fromkeys(sorted(set(glob.glob(pattern, recursive=True))))
    folder = fixed_folder(pattern)
    with read_errors(pattern, files.redact(pattern)):
        system, key = files.filesystem(folder)
        prefix = key.rstrip("/") + "/"
        found = system.glob(prefix + pattern[len(folder) :], detail=True)
    return {
        folder + name[len(prefix) :]: int(found[name]["size"]) if found[name]["type"] == "file" else None
        for name in sorted(found)
        if name.startswith(prefix) and not is_hidden(name[len(prefix) :])
    }


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int]]:
    """Unlike `os.walk`, this follows links, but not in circles, and fails on a folder that it can't read."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with read_errors(folder, folder), os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, entry.stat().st_size
        elif entry.is_symlink() and not os.path.exists(entry.path):
            # A broken link may stand for data, so whoever tries to read it must be the one to fail.
            yield prefix + entry.name, 1


def folder_without_outputs(folder: str, sizes: Sizes) -> tuple[Sizes, list[str]]:
    """The files that lie in no output below `folder`, and those outputs."""

    def is_output(inner: str) -> bool:
        if files.is_url(folder):  # the listing has the manifests, and asking costs a request for each folder
            return f"{inner}/{MANIFEST}" in sizes
        return _has_manifest(os.path.join(folder, inner))

    return _outside_outputs(sizes, lambda name: _path_prefixes(name)[:-1], is_output)


def glob_without_outputs(pattern: str, matches: dict[str, int | None]) -> tuple[dict[str, int | None], list[str]]:
    """The matches that neither are nor lie in an output that a wildcard led to, and those outputs."""
    fixed = fixed_folder(pattern)

    def folders(path: str) -> list[str]:
        found = [fixed + inner for inner in _path_prefixes(path[len(fixed) :]) if inner]
        is_folder = matches[path] is None if files.is_url(path) else os.path.isdir(path)
        return found if is_folder else found[:-1]

    return _outside_outputs(matches, folders, _has_manifest)


def own_output_error(name: str, path: str | None) -> VarprepError:
    """The error for an input that is, or lies in, a dataset that varprep wrote."""
    return _token_store_error(name, path or "") or VarprepError(
        f"{name}: this is varprep's own output. Pass it to a later stage, such as pack or repeat-epochs."
    )


def refuse_token_store(name: str, path: str) -> None:
    """The Arrow files of an indexed or linked dataset would read as records, and are none."""
    if (not files.is_url(path) or "/tokens" in path) and (error := _token_store_error(name, path)):
        raise error


def _token_store_error(name: str, path: str) -> VarprepError | None:
    for folder in _path_prefixes(path if files.is_url(path) else os.path.abspath(path))[-3:]:
        with contextlib.suppress(OSError, ValueError, AttributeError, VarprepError):
            if (layout := json.loads(files.read(f"{folder}/{MANIFEST}")).get("layout")) in ("indexed", "linked"):
                return VarprepError(
                    f"{name}: this is varprep's own output in the {layout} layout, which holds tokens and a plan, "
                    "not records. Pass it to a later stage, such as pack, or write its rows with "
                    f"`varprep convert {files.redact(folder)} --layout rendered -o OUT`."
                )
    return None


def _outside_outputs(
    sizes: Mapping[str, _Size], folders: Callable[[str], Iterable[str]], is_output: Callable[[str], bool]
) -> tuple[dict[str, _Size], list[str]]:
    is_output = functools.cache(is_output)
    owners = {name: next(filter(is_output, folders(name)), None) for name in sizes}
    return {name: sizes[name] for name in sizes if not owners[name]}, sorted(set(filter(None, owners.values())))


def _path_prefixes(path: str) -> list[str]:
    return list(itertools.accumulate(path.rstrip("/").split("/"), "{}/{}".format))


def _has_manifest(folder: str) -> bool:
    marks = [files.join(folder, mark) for mark in _MANIFESTS]
    return any(files.size(mark) is not None if files.is_url(mark) else os.path.isfile(mark) for mark in marks)
