"""The files below a folder or behind a glob, on disk or at a URL."""

import os
import re
from collections.abc import Iterator

from varprep.base import files
from varprep.read.opening import reading

Sizes = dict[str, int]
"""Files in sorted order, each with its size in bytes."""

_WILDCARD = re.compile(r"[*?]|\[.+\]")


def is_glob(path: str) -> bool:
    # In a web address, a question mark starts the query.
    return _WILDCARD.search(path) is not None and not path.startswith(("http://", "https://"))


def is_hidden(relative: str) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in relative.split("/"))


def below(folder: str) -> Sizes:
    """Every file below `folder` that is not hidden, by its relative path with forward slashes."""
    with reading(folder, files.redact(folder)):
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


def matching(pattern: str) -> dict[str, int | None]:
    """What `pattern` matches, in sorted order, each with its size if that is known and it is a file."""
    if not files.is_url(pattern):
        import glob

        return dict.fromkeys(sorted(set(glob.glob(pattern, recursive=True))))
    folder = fixed_folder(pattern)
    with reading(pattern, files.redact(pattern)):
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
    with reading(folder, folder), os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, entry.stat().st_size
        elif entry.is_symlink() and not os.path.exists(entry.path):
            # A broken link may stand for data, so whoever tries to read it must be the one to fail.
            yield prefix + entry.name, 1
