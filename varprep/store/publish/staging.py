"""The locked folder in which an output is built, and in which a stopped run leaves its work for the next try.

`new/` is the output so far, `work/` holds scratch files and markers, and `old/` is a dataset that was just replaced.
"""

import contextlib
import os
from collections.abc import Collection

from varprep.base import files
from varprep.errors import VarprepError
from varprep.model.manifest import MANIFEST, TRAIN, VALIDATION
from varprep.runtime import locks
from varprep.runtime.scratch import work_folder

PARTIAL = ".partial"

# `load_dataset` would open any folder of shards, but refuses one that has a state.json, and `load_from_disk` refuses
# an empty state.json. So whatever is unfinished holds these.
_BAR = "state.json"
_BARS = (_BAR, f"{TRAIN}/{_BAR}", f"{VALIDATION}/{_BAR}")


class StagingFolder:
    def __init__(self, path: str, output: str, scratch: str | None = None) -> None:
        """Take the lock. `output` is for messages."""
        self._path, self.folder = path, os.path.join(path, "new")
        self.scratch = scratch or os.path.join(path, "work")
        self.is_finished = False
        """The output is published, so nothing here is needed any more."""
        self._has_earlier_work = False
        # The workers of a run that was just killed hold its lock for a moment longer.
        release = locks.acquire(path, patience=1)
        if release is None:
            raise VarprepError(f"{output}: another varprep run is writing it. Wait for it, or choose another output.")
        self._release = release

    def begin(self) -> None:
        """Clear away all that an earlier try left and no marker vouches for."""
        self.is_finished = False
        _empty(os.path.join(self._path, _BAR))
        _dismantle(os.path.join(self._path, "old"))
        _bar(self.folder)
        self._remove_half_written()
        names = set(files.list_files(self.scratch))
        marked = {name for name in names if f"{name.partition('.')[0]}.json" in names}
        self._has_earlier_work = bool(marked)
        for name in () if files.is_url(self.scratch) else names - marked:  # no lock covers a URL
            files.remove(os.path.join(self.scratch, name))

    def complete(self, written: Collection[str], last: dict[str, bytes]) -> None:
        """Leave in `folder` the files `written` and `last`, and no others."""
        there = set(files.list_files(self.folder))
        if missing := sorted(set(written) - there):
            raise VarprepError(f"{os.path.join(self.folder, missing[0])} was removed. Run the command again.")
        for name in there - {*written, *_BARS}:  # from a try with other options
            files.remove(os.path.join(self.folder, name))
        for name, data in last.items():
            files.write(os.path.join(self.folder, name), data)
        for name in set(_BARS) - {*written, *last}:
            files.remove(os.path.join(self.folder, name))
        for folder, _, _ in os.walk(self.folder, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)

    def close(self, *, keep_work: bool) -> None:
        """A try that fails never deletes the work of the tries before it: its fault may be a mistyped option."""
        keep_work = (keep_work or self._has_earlier_work) and not self.is_finished
        try:
            if keep_work:
                self._remove_half_written()
            keep_work = keep_work and bool(files.list_files(self.scratch))
            if not keep_work:
                for name in ("old", "new"):
                    _dismantle(os.path.join(self._path, name))
                files.clear(self.scratch)
        finally:
            self._release(not keep_work)

    def _remove_half_written(self) -> None:
        """A killed worker leaves the file that it was writing, and one worker's failure kills the others."""
        files.sweep(self.folder)
        files.sweep(self.scratch)


def work_folder_of(output: str) -> str:
    """Where an output folder is prepared: in a sibling, so that a rename can publish from it."""
    parent, name = os.path.split(os.path.realpath(output))
    return os.path.join(parent, f".{name}{PARTIAL}")


def tidy(output: str, temp_dir: str | None) -> None:
    """Delete what is left around a published output, if its run was killed while it cleaned up."""
    with contextlib.suppress(OSError, VarprepError):
        if files.is_url(output):
            if files.list_files(partial := files.join(output, PARTIAL)):
                files.clear(partial)
        elif os.path.exists(path := work_folder_of(output)):
            staging = StagingFolder(path, output, temp_dir and work_folder(temp_dir, os.path.realpath(output)))
            staging.is_finished = not os.path.exists(staging.folder)
            staging.close(keep_work=True)


def _empty(path: str) -> None:
    files.remove(path)  # it may be a hard link to a backup
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "x").close()


def _bar(folder: str) -> None:
    files.remove(os.path.join(folder, MANIFEST))
    for split in (os.path.join(folder, name) for name in (TRAIN, VALIDATION)):
        if os.path.islink(split):  # in a replaced dataset, to files that aren't ours
            os.unlink(split)
    for name in _BARS:
        _empty(os.path.join(folder, name))


def _dismantle(folder: str) -> None:
    """Delete a dataset so that no part of it opens on the way."""
    if not os.path.exists(folder):
        return
    with contextlib.suppress(OSError):  # the disk may be full
        _bar(folder)
    for name in set(files.list_files(folder)) - set(_BARS):
        files.remove(os.path.join(folder, name))
    files.remove(folder)
