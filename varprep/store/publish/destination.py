"""An output folder on a file system. It is built in a locked sibling, `.OUT.partial`, and appears by a rename."""

import ctypes
import functools
import json
import os
from collections.abc import Collection, Iterable
from typing import Protocol

from varprep.base import files, words
from varprep.errors import UsageError, VarprepError
from varprep.model.manifest import DATASET_DICT, EXPORT_MANIFEST, MANIFEST, TRAIN, VALIDATION
from varprep.runtime.scratch import work_folder
from varprep.store.publish.staging import StagingFolder, work_folder_of

_DATASET_ENTRIES = {
    MANIFEST,
    DATASET_DICT,
    "README.md",
    TRAIN,
    VALIDATION,
    "tokens",
    "plan",
    ".history",
    ".images",
    ".provenance",
    ".tokenizer",
}
_LITTER = {".DS_Store", ".ipynb_checkpoints"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Destination(Protocol):
    name: str
    folder: str
    """Where the files are written until they are published."""
    scratch: str
    """Where the work of an unfinished run is kept for the next try."""

    def protect(self, inputs: Iterable[str]) -> None:
        """Refuse to go on if publishing would delete one of these paths."""

    def publish(self, written: Collection[str], last: dict[str, bytes]) -> None:
        """Make the output appear, with the files `written` and no others, and with `last` written last, in order."""

    def close(self, *, keep_work: bool) -> None: ...


class FolderDestination:
    def __init__(self, output: str, *, overwrite: bool, temp_dir: str | None) -> None:
        self.name, self._path, self._overwrite = output, os.path.realpath(output), overwrite
        self._protected: set[str] = set()
        """The inputs that have been checked, which a stage names again before it saves."""
        if os.path.ismount(self._path) or self._path == os.getcwd():
            raise UsageError(f"{output} can't be replaced by a rename. Write to a new folder inside it.")
        partial = work_folder_of(output)
        if not os.path.exists(partial):
            self._check_vacant()
        self._staging = StagingFolder(partial, output, work_folder(temp_dir, self._path) if temp_dir else None)
        self.folder, self.scratch = self._staging.folder, self._staging.scratch
        self._old = os.path.join(partial, "old")
        try:
            self._restore()
            # With no `new` beside a finished output, the last run was killed while it cleaned up.
            self._staging.is_finished = os.path.exists(self._path) and not os.path.exists(self.folder)
            self._check_vacant()
            self._staging.begin()
        except BaseException:
            self.close(keep_work=True)
            raise

    def _restore(self) -> None:
        """Put the old dataset back, if a run was stopped between its two renames."""
        if os.path.exists(self._old) and os.path.exists(self.folder) and not os.path.exists(self._path):
            os.rename(self._old, self._path)

    def _check_vacant(self) -> bool:
        """Whether there is nothing to replace. Raises if what is there may not be replaced."""
        if os.path.isfile(self._path):
            raise VarprepError(f"{self.name} is a file. Choose another output.")
        entries = set(os.listdir(self._path)) if os.path.exists(self._path) else set()
        if not entries:
            return True
        if MANIFEST in entries:
            ours = _DATASET_ENTRIES
        elif EXPORT_MANIFEST in entries:
            ours = {EXPORT_MANIFEST} | _exported_files(os.path.join(self._path, EXPORT_MANIFEST))
        else:
            raise VarprepError(f"{self.name} exists and is not a varprep dataset. Choose another output.")
        if not self._overwrite:
            raise VarprepError(f"{self.name} already exists. Pass --overwrite to replace it, or choose another output.")
        if foreign := sorted(entries - ours - _LITTER):
            raise VarprepError(
                f"{self.name} holds {foreign[0]}, which varprep did not write and --overwrite would delete. "
                "Move it, or choose another output."
            )
        return False

    def protect(self, inputs: Iterable[str]) -> None:
        real_folder = functools.cache(os.path.realpath)  # there may be a million files in one
        for path in inputs:
            if path in self._protected or files.is_url(path):
                continue
            folder, name = os.path.split(path)
            is_plain = name not in ("", os.curdir, os.pardir) and not os.path.islink(path)
            given = (os.path.join(real_folder(folder), name) if is_plain else os.path.realpath(path)) + os.sep
            output = self._path + os.sep
            if given.startswith(output):
                raise UsageError(
                    f"{self.name} holds an input of this run, and is never replaced. Choose another output."
                )
            if output.startswith(given) and os.path.exists(given + MANIFEST):
                raise UsageError(f"{self.name} lies inside the input dataset {path}. Choose an output beside it.")
            self._protected.add(path)

    def publish(self, written: Collection[str], last: dict[str, bytes]) -> None:
        self._staging.complete(written, last)
        if self._check_vacant():
            os.rename(self.folder, self._path)
        else:
            # A power cut must not cost both datasets, so the new one is on the disk before the old one goes.
            for name in [*written, *last]:
                with open(os.path.join(self.folder, name), "rb") as stream:
                    os.fsync(stream.fileno())
            if _exchange(self.folder, self._path):
                os.rename(self.folder, self._old)
            else:
                os.rename(self._path, self._old)
                os.rename(self.folder, self._path)
        self._staging.is_finished = True

    def close(self, *, keep_work: bool) -> None:
        self._restore()
        self._staging.close(keep_work=keep_work)


def check_room(folder: str, needed: int, name: str) -> None:
    """Refuse now what would fill the disk later. What an earlier try left in `folder` counts as room."""
    if files.is_url(folder):
        return
    os.makedirs(folder, exist_ok=True)
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize
    if status.f_blocks and needed > free + sum(
        os.path.getsize(os.path.join(folder, n)) for n in files.list_files(folder)
    ):
        raise VarprepError(
            f"{name} needs about {words.size(needed)}, and its disk has {words.size(free)} free. "
            "Free some space, pass --layout indexed, or write elsewhere."
        )


def _exported_files(manifest: str) -> set[str]:
    try:
        return {entry["path"].split("/")[0] for entry in json.loads(files.read(manifest))["files"]}
    except (ValueError, KeyError, TypeError):
        return set()


def _exchange(first: str, second: str) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        swap is not None and swap(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
    )
