"""What runs on a cluster's worker: it keeps the function of a `map`, so that a task brings only its item."""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.version import __version__

_MOST_KEPT = 8  # a client that is killed dismisses nothing
_LINGER = 10  # seconds that a stopped run waits for its tasks


@frozen
class _KeptFunction:
    function: Callable[[Any], Any]
    holds_gil: bool
    running: set[int] = field(default_factory=set)


_functions: dict[str, _KeptFunction] = {}
_changing = threading.Lock()
# Such functions are written for processes: they may share state, such as a tokenizer's settings, between calls.
_one_at_a_time = threading.Lock()


def versions() -> dict[str, str]:
    """Of the packages that decide the bytes of a task's files."""
    import pyarrow
    import tokenizers

    return {"varprep": __version__, "pyarrow": pyarrow.__version__, "tokenizers": tokenizers.__version__}


def admit(key: str, wanted: Mapping[str, str], probes: Sequence[str], pickled: bytes) -> str | None:
    """Keep a function under `key`. Gives the reason, if this worker can't do its tasks as the client would."""
    for package, version in versions().items():
        if wanted.get(package) != version:
            return f"has {package} {version}, not {wanted.get(package)}. Install the same versions on every worker."
    for probe in probes:
        try:
            files.read(probe)
        except OSError:
            folder = probe.rpartition("/")[0]
            return f"does not see {folder}. Put -o and --temp-dir on storage that all share, under the same path."
        except VarprepError as error:
            return f"can't read {error}"
    kept = _KeptFunction(*pickle.loads(pickled))
    with _changing:
        _functions.setdefault(key, kept)
        for oldest in list(_functions)[:-_MOST_KEPT]:
            del _functions[oldest]
    return None


def run(key: str, item: bytes) -> bytes | None:
    """The task's result and error, pickled, or None if this worker doesn't have its function."""
    with _changing:
        if (kept := _functions.get(key)) is None:
            return None
        kept.running.add(threading.get_ident())
    try:
        with _one_at_a_time if kept.holds_gil else contextlib.nullcontext():
            return pickle.dumps((kept.function(pickle.loads(item)), None), pickle.HIGHEST_PROTOCOL)
    except (VarprepError, OSError, MemoryError) as error:  # raised through Dask, it would pass for a lost connection
        return pickle.dumps((None, error))
    finally:
        kept.running.discard(threading.get_ident())


def dismiss(key: str) -> None:
    """Forget a function, and let its tasks end: one that went on would write into a folder that is being deleted."""
    with _changing:
        kept = _functions.pop(key, None)
    deadline = time.monotonic() + _LINGER
    while kept and kept.running and time.monotonic() < deadline:
        time.sleep(0.02)
