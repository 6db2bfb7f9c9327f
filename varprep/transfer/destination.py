"""An output folder on a file system. It is built in a locked sibling, `.OUT.partial`, and appears by a rename."""

import ctypes
import json
import os
from collections.abc import Collection, Iterable
from typing import Protocol

from varprep import digests, files, words
from varprep.errors import UsageError, VarprepError
from varprep.store.folder import DATASET_DICT
from varprep.store.manifest import MANIFEST, TRAIN, VALIDATION
from varprep.transfer import locks

EXPORT_MANIFEST = ".varprep-export.json"
"""Marks the output of `export`. Its key "files" lists each file's "path"."""

_DATASET_ENTRIES = {MANIFEST, DATASET_DICT, "README.md", TRAIN, VALIDATION, ".provenance", ".tokenizer"}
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
        parent, name = os.path.split(self._path)
        self._partial = os.path.join(parent, f".{name}.partial")
        self._old = os.path.join(self._partial, "old")
        self.folder = os.path.join(self._partial, "new")
        self.scratch = os.path.join(self._partial, "work")
        if temp_dir:
            base = temp_dir if files.is_url(temp_dir) else os.path.abspath(temp_dir)
            self.scratch = files.join(base, f"varprep-work-{digests.of_values(self._path)[:16]}")
        if os.path.ismount(self._path) or self._path == os.getcwd():
            raise UsageError(f"{output} can't be replaced by a rename. Write to a new folder inside it.")
        self._check_vacant()
        # The workers of a run that was just killed hold its lock for a moment longer.
        lock = locks.acquire(self._partial, patience=1)
        if lock is None:
            raise VarprepError(f"{output}: another varprep run is writing it. Wait for it, or choose another output.")
        self._lock = lock
        try:
            if os.path.exists(self._old) and not os.path.exists(self._path):  # killed between two renames
                os.rename(self._old, self._path)
            self._check_vacant()
        except BaseException:
            self.close(keep_work=True)
            raise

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
            ours = {EXPORT_MANIFEST} | _exported(os.path.join(self._path, EXPORT_MANIFEST))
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
        for path in inputs:
            if not files.is_url(path) and (os.path.realpath(path) + os.sep).startswith(self._path + os.sep):
                raise UsageError(
                    f"{self.name} holds an input of this run, and is never replaced. Choose another output."
                )

    def publish(self, written: Collection[str], last: dict[str, bytes]) -> None:
        for name in set(files.listing(self.folder)) - set(written):  # from a try with other options
            files.remove(os.path.join(self.folder, name))
        for folder, _, _ in os.walk(self.folder, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)
        for name, data in last.items():
            files.write(os.path.join(self.folder, name), data)
        if self._check_vacant():
            os.rename(self.folder, self._path)
            return
        # A power cut must not cost both datasets, so the new one is on the disk before the old one goes.
        for name in [*written, *last]:
            with open(os.path.join(self.folder, name), "rb") as stream:
                os.fsync(stream.fileno())
        files.remove(self._old)
        if _exchange(self.folder, self._path):
            os.rename(self.folder, self._old)
        else:
            os.rename(self._path, self._old)
            os.rename(self.folder, self._path)
        files.remove(os.path.join(self._old, MANIFEST))

    def close(self, *, keep_work: bool) -> None:
        if os.path.exists(self._old) and not os.path.exists(self._path):
            os.rename(self._old, self._path)
        keep_work = keep_work and bool(files.listing(self.scratch))
        try:
            if not keep_work:
                files.remove(self.scratch)
        finally:
            locks.release(self._partial, self._lock, remove=not keep_work)


def check_room(folder: str, needed: int, name: str) -> None:
    """Refuse now what would fill the disk later. What an earlier try left in `folder` counts as room."""
    if files.is_url(folder):
        return
    os.makedirs(folder, exist_ok=True)
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize
    if status.f_blocks and needed > free + sum(os.path.getsize(os.path.join(folder, n)) for n in files.listing(folder)):
        raise VarprepError(
            f"{name} needs about {words.size(needed)}, and its disk has {words.size(free)} free. "
            "Free some space, pass --compression zstd, or write elsewhere."
        )


def _exported(manifest: str) -> set[str]:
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
