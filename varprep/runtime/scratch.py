"""Scratch folders that don't live beside an output folder."""

import contextlib
import glob
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable

from varprep.base import digests, files
from varprep.errors import UsageError
from varprep.runtime import locks

_PREFIX = "varprep-scratch-"


class Scratch:
    """A folder that is deleted when this object is closed or collected, or by a later run if this one is killed."""

    def __init__(self, parent: str | None) -> None:
        if parent and files.is_url(parent):
            self.path = files.join(parent, _PREFIX + uuid.uuid4().hex)
            self.close: Callable[[], object] = weakref.finalize(self, _remove_remote, self.path)
            return
        parent = _local(parent)
        os.makedirs(parent, exist_ok=True)
        _sweep(parent)
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        release = locks.acquire(self.path)
        assert release, "no other process knows the new folder"
        self.close = weakref.finalize(self, release, True)


def work_folder(temp_dir: str | None, output: str) -> str:
    """The scratch folder for `output`. Every try finds the same one."""
    if temp_dir and files.is_url(temp_dir):
        return files.join(temp_dir, f"varprep-work-{digests.of_values(output)[:16]}")
    return os.path.join(_local(temp_dir), f"varprep-work-{digests.of_values(output, os.getuid())[:16]}")


def _local(temp_dir: str | None) -> str:
    path = os.path.abspath(temp_dir or tempfile.gettempdir())
    if os.path.isfile(path):
        raise UsageError(f"--temp-dir {path} is a file. Name a folder.")
    return path


def _remove_remote(path: str) -> None:
    with contextlib.suppress(Exception):
        files.remove(path)


def _sweep(parent: str) -> None:
    for path in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            # A day's wait covers shared file systems, on which another machine's lock may not show.
            is_old = status.st_uid == os.getuid() and time.time() - status.st_mtime > 86_400
            if is_old and not os.path.islink(path) and (release := locks.acquire(path)):
                release(True)
