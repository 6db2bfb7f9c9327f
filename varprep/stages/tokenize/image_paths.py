"""Images that records name by their paths: where those start, and whether the files have changed since."""

import bisect
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.encode.images.loading import file_stamp
from varprep.model import checked
from varprep.model.manifest import StoredFile
from varprep.options.declare import PathLike
from varprep.read import InputSource

STAMPS_SUFFIX = ".stamps"


@frozen
class ImageRoots:
    """The folder for each input file. Neighbours that have the same one are listed once."""

    first_files: list[int]
    folders: list[str]

    @classmethod
    def of(cls, sources: Iterable[tuple[int, InputSource]], chosen: PathLike | None) -> "ImageRoots":
        roots = cls([], [])
        for file, source in sources:
            folder = os.fspath(chosen) if chosen else folder_of(source)
            folder = folder if files.is_url(folder) else os.path.abspath(folder)
            if roots.folders[-1:] != [folder]:
                roots.first_files.append(file)
                roots.folders.append(folder)
        return roots

    def of_file(self, file: int) -> str:
        return self.folders[bisect.bisect(self.first_files, file) - 1]


def folder_of(source: InputSource) -> str:
    """Records from a pipe or from memory lie in the current folder."""
    return "." if source.is_stream or not source.path else os.path.dirname(source.path) or "."


def write_stamps(folder: str, name: str, stamps: Mapping[str, Any]) -> StoredFile:
    return checked.write(folder, name + STAMPS_SUFFIX, json.dumps(stamps).encode())


def are_unchanged(folder: str, name: str) -> bool:
    """Whether the files that a block named are as they were when it was tokenized. False if it never was."""
    try:
        stamps = json.loads(files.read(files.join(folder, name + STAMPS_SUFFIX)))
    except (FileNotFoundError, ValueError):
        return False
    return all(file_stamp(path) == stamp for path, stamp in stamps.items())
