"""Folders that belong to one process at a time. The system frees a lock however its holder ends."""

import contextlib
import errno
import fcntl
import os
import time

from varprep.base import files

LOCK = "lock"


def acquire(folder: str, patience: float = 0) -> int | None:
    """Make `folder` and lock it. Gives the descriptor to close, or None if another process holds it."""
    path, deadline = os.path.join(folder, LOCK), time.monotonic() + patience
    while True:
        os.makedirs(folder, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # its last holder is just removing it
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            if _lock(descriptor) and _is_at(descriptor, path):
                return descriptor
            os.close(descriptor)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.02)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks. Working unguarded there beats not working.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
    return True


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def release(folder: str, descriptor: int, *, remove: bool) -> None:
    """With `remove`, delete the folder. The lock goes last, so that no newcomer's files are deleted with it."""
    try:
        if remove:
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(folder), key=lambda name: name == LOCK):
                    files.remove(os.path.join(folder, name))
                os.rmdir(folder)
    finally:
        os.close(descriptor)
