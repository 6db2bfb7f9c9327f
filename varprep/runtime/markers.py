"""Markers let a task that has finished once be skipped: they are how a run resumes, and how the cache works."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

from varprep.base import digests, files
from varprep.base.frozen import frozen
from varprep.model import checked
from varprep.model.manifest import StoredFile


@frozen
class Outcome:
    value: Any
    """The task's result, which must be a JSON value."""
    written: Sequence[StoredFile]
    reused: bool = False


def once(marker: str, folder: str, task: Callable[[], tuple[Any, Sequence[StoredFile]]]) -> Outcome:
    """Run `task`, unless `marker` shows that it has run and the files that it wrote below `folder` are intact.

    The marker's name must hold a digest of all that decides those files.
    """
    folder = folder.rstrip("/")
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        noted = json.loads(files.read(marker))
        if noted.pop("checksum") == _checksum(marker, noted):
            outcome = Outcome(noted["value"], [StoredFile(**entry) for entry in noted["written"]], reused=True)
            # In an object store each try has a folder of its own, beside those of the others.
            source = files.join(folder.rpartition("/")[0], noted["place"]) if files.is_url(folder) else folder
            if all(checked.is_intact(source, stored) for stored in outcome.written):
                if source != folder:
                    _take_over(marker, outcome, source, folder)
                return outcome
    outcome = Outcome(*task())
    _note(marker, outcome, folder)
    return outcome


def _take_over(marker: str, outcome: Outcome, source: str, folder: str) -> None:
    for stored in outcome.written:
        files.copy(files.join(source, stored.path), files.join(folder, stored.path))
    _note(marker, outcome, folder)
    for stored in outcome.written:
        files.remove(files.join(source, stored.path))


def _note(marker: str, outcome: Outcome, folder: str) -> None:
    written = [dataclasses.asdict(stored) for stored in outcome.written]
    noted = {"value": outcome.value, "written": written, "place": folder.rpartition("/")[2]}
    files.write(marker, json.dumps(noted | {"checksum": _checksum(marker, noted)}).encode())


def _checksum(marker: str, noted: dict[str, Any]) -> str:
    return digests.of_bytes(json.dumps([marker.rpartition("/")[2], noted]).encode())
