"""Files that are stored once, by one dataset, and that linked datasets point to. `Manifest.shared_files` lists them."""

import dataclasses
import functools
import os
from typing import TypeVar

from varprep.base import files
from varprep.errors import UsageError, VarprepError
from varprep.model.manifest import MANIFEST, Manifest, SharedFile, StoredFile, TokenFile
from varprep.runtime import Executor
from varprep.store.listed_files import read_listed
from varprep.store.manifest_file import read_manifest

_CHECKED_AT_ONCE = 32_000_000  # bytes; so little is read whole in less time than a command takes to start

_File = TypeVar("_File", bound=SharedFile)


def homes(manifest: Manifest, location: str) -> list[str]:
    """The absolute paths or URLs of the other datasets from which the one at `location` takes files."""
    return [files.resolve(location, folder) for folder in manifest.linked_folders]


def link_to(file: _File, home: str, location: str | None) -> _File:
    """A file of the dataset at `home`, as the one at `location` lists it. A pipe has no location."""
    if files.is_url(home) or location is None:
        return dataclasses.replace(file, folder=files.redact(home))
    if files.is_url(location):
        raise UsageError(
            f"{files.redact(location)} can't link to {home}, which is on this machine. Upload that first, or pass "
            "--layout indexed."
        )
    return dataclasses.replace(file, folder=os.path.relpath(home, os.path.realpath(location)))


def with_homes(listed: tuple[_File, ...], location: str) -> list[tuple[_File, str]]:
    """Each of these files of the dataset at `location`, with the absolute path or URL of the folder that has it."""
    resolved = {folder: files.resolve(location, folder or ".") for folder in {file.folder for file in listed}}
    return [(file, resolved[file.folder]) for file in listed]


def check_present(manifest: Manifest, location: str) -> None:
    """Raise for what a look at the folders can show to be wrong."""
    is_small = sum(file.data.size for file in manifest.shared_files) <= _CHECKED_AT_ONCE
    held = {home: _own_files(home, location) for home in homes(manifest, location)}
    for file, home in with_homes(manifest.shared_files, location):
        if file.folder and file.data not in held[home]:
            raise VarprepError(
                f"{files.redact(location)} takes its tokens from {files.redact(home)}, which now holds "
                "other tokens. Put the original back, or build the linked dataset again."
            )
        if not files.is_url(home):
            for part in file.parts:
                read_listed(home, part, checksum=is_small)


def _own_files(home: str, location: str) -> set[StoredFile]:
    if files.size(files.join(home, MANIFEST)) is None:
        raise VarprepError(
            f"{files.redact(location)} takes its tokens from {files.redact(home)}, which is missing. "
            "Put it there: a linked dataset moves only together with its tokens."
        )
    return {file.data for file in read_manifest(home).shared_files if file.folder is None}


def faults(manifest: Manifest, location: str, executor: Executor) -> list[str]:
    """What is wrong with the files, each of which is read whole."""
    return list(filter(None, executor.map(_fault_of, with_homes(manifest.shared_files, location))))


def _fault_of(placed: tuple[SharedFile, str]) -> str | None:
    file, home = placed
    try:
        data, *_ = map(functools.partial(read_listed, home), file.parts)
        if isinstance(file, TokenFile):
            found = [(len(record), record.schema.names) for record in data.batches()]
            if found != [(file.tokens, [channel.name for channel in file.channels])]:
                return f"{files.redact(data.path)} holds other tokens than the manifest says"
    except files.StoreError:
        raise
    except VarprepError as error:
        return str(error).rstrip(".")
    return None
