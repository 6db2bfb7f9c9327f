"""A record's fields, by names that match whatever their letter case and the spaces around them."""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from varprep.errors import RecordError

Record = Mapping[str, Any]

_OPENS_REPR = re.compile(r"""\s*[\[{][\s\[{(]*['"]""")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_KINDS = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


def fold(name: object) -> str:
    """A name or a cell as it is compared: in lower case, with no spaces around it."""
    return str(name).strip().lower()


def keys_in(records: Iterable[Record]) -> list[str]:
    """Every key that some record has, in the order in which they first occur."""
    return list(dict.fromkeys(key for record in records for key in record))


def key_for(name: str, keys: Iterable[str]) -> str | None:
    """The key spelled exactly like `name`, or else the only one that matches it."""
    alike = [key for key in keys if fold(key) == fold(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def value_of(record: Record, name: str) -> Any:
    """A field's value, or None if it is missing or null."""
    if name in record:
        return record[name]
    key = _key_among(name, tuple(record))
    return None if key is None else record[key]


_key_among = functools.lru_cache(maxsize=1024)(key_for)


def required_field(record: Record, name: str) -> Any:
    value = value_of(record, name)
    if value is not None:
        return value
    if key_for(name, record) is not None:
        raise RecordError("null field", f"{name!r} is null. Give it a value, or remove the record.")
    raise RecordError("missing field", f"no field {name!r} among {list_names(record)}. Add it, or remove the record.")


def text_of(record: Record, name: str) -> str:
    value = required_field(record, name)
    if not isinstance(value, str):
        raise wrong_type(repr(name), value, "text")
    return value


def wrong_type(what: str, value: Any, wanted: str) -> RecordError:
    kind = "null" if value is None else _KINDS.get(type(value), f"of type {type(value).__name__}")
    return RecordError("wrong type", f"{what} is {kind}, not {wanted}. Fix or remove the record.")


def list_names(names: Iterable[str]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    if len(shown) > 12:
        shown[12:] = ["..."]
    return ", ".join(shown) or "no fields"


def decode_json_string(value: Any, what: str) -> Any:
    """`value`, or what it spells if it is a string: CSV cells and some datasets hold JSON, or Python's `repr`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        cause = error
    if _OPENS_REPR.match(value):
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            # pandas writes an array of objects with line breaks for commas. Going through JSON leaves only its types.
            return json.loads(json.dumps(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
    raise RecordError("broken JSON", f"{what} is text that is not JSON ({cause}). Fix the record.")


def truth_of(value: Any) -> bool | None:
    """What a boolean, a 0 or 1, or a cell that spells one says. None for anything else."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value  # as verl stores a `loss_mask`
    return _TRUTHS.get(fold(value)) if isinstance(value, str | int | float) else None


def weight_of(value: Any, what: str) -> float:
    """A weight, from a number, a boolean or a cell that spells one."""
    try:
        weight = float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan if (truth := truth_of(value)) is None else float(truth)
    # Within these limits, a message's weight times its example's, over any number of tokens, is a float32 above 0.
    if weight and not 1e-15 <= weight <= 1e15:
        remedy = "Scale the weights to between 1e-15 and 1e15" if 0 < weight < math.inf else "Use a number from 0 up"
        raise RecordError("wrong weight", f"{what} is {str(value)[:40]!r}. {remedy}.")
    return weight


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise RecordError("lone surrogate", f"the text holds {half}, half of a character. Fix the record.") from None
