"""Folders that belong to one process at a time. The system frees a lock however its holder ends."""

import contextlib
import errno
import os
from collections.abc import Callable

from varprep.base import files

_LOCK = "lock"


def acquire(folder: str, patience: float = 0) -> Callable[[bool], None] | None:
    """Make `folder` and lock it. Gives `release(delete_folder)`, or None if another process holds the lock."""
    import filelock

    # A soft lock is only a file, so a killed job would keep its successor on another machine out for good.
    lock = filelock.FileLock(os.path.join(folder, _LOCK), thread_local=False, fallback_to_soft=False)
    owner = os.getpid()
    try:
        lock.acquire(patience)
    except filelock.Timeout:
        return None
    except OSError as error:
        # Some cluster file systems are mounted without locks. Working unguarded there beats not working.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise

    def release(delete_folder: bool) -> None:
        if delete_folder and os.getpid() == owner:  # not in a fork, such as a DataLoader's worker
            with contextlib.suppress(OSError):
                # The lock goes last, so that no newcomer's files are deleted with it.
                for name in sorted(os.listdir(folder), key=lambda name: name == _LOCK):
                    files.remove(os.path.join(folder, name))
                os.rmdir(folder)
        lock.release()

    return release
