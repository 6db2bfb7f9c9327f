"""This machine's own note of the folders that inputs were read from.

A dataset may be published, so it holds a folder's id and never its path. The paths stay in the user's state folder,
where `verify --source` looks them up.
"""

import contextlib
import os
import re

from varprep.base import digests, files
from varprep.model.manifest import InputFile

_ID_DIGITS = 12


def folder_id(folder: str) -> str:
    return digests.of_bytes(os.fsencode(folder))[:_ID_DIGITS]


def remember(folder: str) -> str:
    """Note an absolute path, and give its id."""
    note = _note(folder_id(folder))
    with contextlib.suppress(OSError):  # with a read-only home, `verify --source` may need --input
        if not os.path.exists(note):
            files.write(note, os.fsencode(folder))
    return folder_id(folder)


def recall(identifier: str | None) -> str | None:
    """The folder that has this id, if it was noted on this machine."""
    if identifier is None or not re.fullmatch("[0-9a-f]+", identifier):
        return None
    try:
        return os.fsdecode(files.read(_note(identifier)))
    except OSError:
        return None


def original_path(entry: InputFile) -> str | None:
    """The absolute path or the URL that an input was read from, as far as this machine knows."""
    if entry.path is None or entry.folder is None:
        return entry.path
    folder = recall(entry.folder)
    return folder and os.path.normpath(os.path.join(folder, entry.path))


def _note(identifier: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "varprep", "folders", identifier)
