"""Markers let a task that has finished once be skipped: they are how a run resumes, and how the cache works."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from varprep import files
from varprep.store import checked
from varprep.store.manifest import StoredFile


@dataclass(frozen=True)
class Outcome:
    value: Any
    """JSON."""
    written: Sequence[StoredFile]
    reused: bool = False


def once(marker: str, folder: str, task: Callable[[], tuple[Any, Sequence[StoredFile]]]) -> Outcome:
    """Run `task`, unless `marker` shows that it has run and the files that it wrote below `folder` are intact.

    The marker's name must hold a digest of all that decides those files.
    """
    try:
        noted = json.loads(files.read(marker))
        written = [StoredFile(**entry) for entry in noted["written"]]
        if all(checked.is_intact(folder, stored) for stored in written):
            return Outcome(noted["value"], written, reused=True)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    value, made = task()
    files.write(marker, json.dumps({"value": value, "written": [dataclasses.asdict(file) for file in made]}).encode())
    return Outcome(value, made)
