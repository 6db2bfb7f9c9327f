"""varprep's own outputs among the inputs. One that was not named is passed over."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from varprep.base import files
from varprep.data.manifest import EXPORT_MANIFEST, MANIFEST
from varprep.errors import VarprepError
from varprep.read.folders import some
from varprep.read.listing import Sizes, fixed_folder

_MARKS = (MANIFEST, EXPORT_MANIFEST)

_Size = TypeVar("_Size")


def outside_folder(folder: str, sizes: Sizes) -> tuple[Sizes, list[str]]:
    """The files that lie in no output below `folder`, and those outputs."""

    def is_output(inner: str) -> bool:
        if files.is_url(folder):  # the listing has the manifests, and asking costs a request for each folder
            return f"{inner}/{MANIFEST}" in sizes
        return _is_marked(os.path.join(folder, inner))

    return _outside(sizes, lambda name: _beginnings(name)[:-1], is_output)


def outside_glob(pattern: str, matches: dict[str, int | None]) -> tuple[dict[str, int | None], list[str]]:
    """The matches that neither are nor lie in an output that a wildcard led to, and those outputs."""
    fixed = fixed_folder(pattern)

    def folders(path: str) -> list[str]:
        found = [fixed + inner for inner in _beginnings(path[len(fixed) :]) if inner]
        is_folder = matches[path] is None if files.is_url(path) else os.path.isdir(path)
        return found if is_folder else found[:-1]

    return _outside(matches, folders, _is_marked)


def note(shown: str, passed: list[str]) -> list[str]:
    return [f"{shown}: passed over varprep's own output in {some(passed)}."] if passed else []


def own_output(name: str, path: str | None) -> VarprepError:
    """The error for an input that is, or lies in, a dataset that varprep wrote."""
    return _tokens_and_plan(name, path or "") or VarprepError(
        f"{name}: this is varprep's own output. Pass it to a later stage, such as pack or repeat-epochs."
    )


def refuse_token_store(name: str, path: str) -> None:
    """The Arrow files of an indexed or linked dataset would read as records, and are none."""
    if (not files.is_url(path) or "/tokens" in path) and (error := _tokens_and_plan(name, path)):
        raise error


def _tokens_and_plan(name: str, path: str) -> VarprepError | None:
    for folder in _beginnings(path if files.is_url(path) else os.path.abspath(path))[-3:]:
        with contextlib.suppress(OSError, ValueError, AttributeError, VarprepError):
            if (layout := json.loads(files.read(f"{folder}/{MANIFEST}")).get("layout")) in ("indexed", "linked"):
                return VarprepError(
                    f"{name}: this is varprep's own output in the {layout} layout, which holds tokens and a plan, "
                    "not records. Pass it to a later stage, such as pack, or write its rows with "
                    f"`varprep convert {files.redact(folder)} --layout rendered -o OUT`."
                )
    return None


def _outside(
    sizes: Mapping[str, _Size], folders: Callable[[str], Iterable[str]], is_output: Callable[[str], bool]
) -> tuple[dict[str, _Size], list[str]]:
    is_output = functools.cache(is_output)
    owners = {name: next(filter(is_output, folders(name)), None) for name in sizes}
    return {name: sizes[name] for name in sizes if not owners[name]}, sorted(set(filter(None, owners.values())))


def _beginnings(path: str) -> list[str]:
    return list(itertools.accumulate(path.rstrip("/").split("/"), "{}/{}".format))


def _is_marked(folder: str) -> bool:
    marks = [files.join(folder, mark) for mark in _MARKS]
    return any(files.size(mark) is not None if files.is_url(mark) else os.path.isfile(mark) for mark in marks)
