"""Scratch folders for work that has no output folder to live beside."""

import contextlib
import glob
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable

from varprep import files
from varprep.errors import UsageError
from varprep.transfer import locks

_PREFIX = "varprep-scratch-"


class Scratch:
    """A folder that is deleted when this object is closed or collected, or by a later run if this one is killed."""

    def __init__(self, parent: str | None) -> None:
        if parent and files.is_url(parent):
            self.path = files.join(parent, _PREFIX + uuid.uuid4().hex)
            self.close: Callable[[], object] = weakref.finalize(self, _remove_remote, self.path)
            return
        parent = os.path.abspath(parent or tempfile.gettempdir())
        if os.path.isfile(parent):
            raise UsageError(f"--temp-dir {parent} is a file. Name a folder.")
        os.makedirs(parent, exist_ok=True)
        _sweep(parent)
        self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        self.close = weakref.finalize(self, _remove_local, self.path, locks.acquire(self.path), os.getpid())


def _remove_local(path: str, descriptor: int | None, owner: int) -> None:
    if descriptor is not None and os.getpid() == owner:  # not in a fork, such as a DataLoader's worker
        locks.release(path, descriptor, remove=True)


def _remove_remote(path: str) -> None:
    with contextlib.suppress(Exception):
        files.remove(path)


def _sweep(parent: str) -> None:
    for path in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            # A day's wait covers shared file systems, on which another machine's lock may not show.
            is_old = status.st_uid == os.getuid() and time.time() - status.st_mtime > 86_400
            if is_old and not os.path.islink(path) and (descriptor := locks.acquire(path)) is not None:
                locks.release(path, descriptor, remove=True)
