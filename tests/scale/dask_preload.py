"""Loaded by the tests' Dask processes, which a test steers through files in their folders.

One dies as it begins a file whose name holds the text in its `doom` file, and waits there while that is in `hold`.
"""

import os
import signal
import sys
from pathlib import Path

from tests.scale.trial import stay_on_loopback, until


def _names(order, path):
    try:
        return Path(order).read_text() in path
    except FileNotFoundError:
        return False


def _obey(event, arguments):
    if event == "open" and (path := str(arguments[0])).endswith(".tmp"):
        until(lambda: not _names("hold", path))
        if _names("doom", path):
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(stay_on_loopback)
sys.addaudithook(_obey)
