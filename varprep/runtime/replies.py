"""A task's result or its error, on the way back from another process."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any


def attempt(function: Callable[[Any], Any], item: Any) -> bytes:
    try:
        return pickle.dumps((function(item), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        error.__dict__["worker_traceback"] = trace = traceback.format_exc()
        try:
            reply = pickle.dumps((None, error))
            pickle.loads(reply)
        except Exception:  # many libraries' errors can't be rebuilt from their arguments
            return pickle.dumps((None, RuntimeError(trace)))
        return reply


def unpack(reply: bytes) -> Any:
    """The result, unless the task raised: then this raises the same."""
    result, error = pickle.loads(reply)
    if error is not None:
        raise error
    return result
