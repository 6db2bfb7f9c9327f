"""JSON texts to records."""

import codecs
import gc
import json
from collections.abc import Iterable
from typing import Any

import orjson

from varprep.errors import RecordError
from varprep.read.encodings import undecodable
from varprep.read.records import Record

MAX_DEPTH = 128

_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def all_records(texts: Iterable[bytes]) -> list[Record] | None:
    """The records, with no Python code run for each. None unless every text is an ordinary object."""
    try:
        values = list(map(orjson.loads, texts))
    except orjson.JSONDecodeError:
        return None
    return values if set(map(type, values)) <= {dict} and not _too_deep(values) else None


def one_record(text: bytes) -> Record | RecordError:
    try:
        value = _load(text)
    except UnicodeDecodeError as error:
        return undecodable(error)
    except RecursionError:
        return _nested_too_deeply()
    except ValueError as error:
        return RecordError("broken JSON", f"broken JSON ({_cause(error)}). Fix the record.")
    if isinstance(value, list) and set(map(type, value)) == {dict}:
        value = {"messages": value}
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return RecordError("not an object", f'the record is {kind}. Write each as an object, such as {{"text": ...}}.')
    return _nested_too_deeply() if _too_deep([value]) else value


def _load(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        # One parser won't do: Python's is much slower, and orjson refuses the NaN and lone surrogates that it writes.
        # Files that were joined end to end have a byte-order mark where each began.
        return json.loads(text.removeprefix(codecs.BOM_UTF8).strip().decode(), parse_constant=_constant)


def _constant(written: str) -> float | None:
    """Read NaN as null, since that is how pandas writes an empty cell."""
    return None if written == "NaN" else float(written)


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long"
    what = error.msg.removesuffix(" at")
    near = error.doc[error.pos : error.pos + 24]
    return f"{what[0].lower()}{what[1:]} at " + (repr(near) if near else "its end")


def _too_deep(values: list[Any]) -> bool:
    # The referents of lists and dicts are their items, and other JSON values have none: a walk by levels, all in C.
    for _ in range(MAX_DEPTH):
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, list | dict) for value in values)


def _nested_too_deeply() -> RecordError:
    return RecordError("nested too deeply", f"the record is nested more than {MAX_DEPTH} levels deep. Flatten it.")
