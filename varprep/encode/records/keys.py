"""The keys of a message, a part, a call or a request, in one spelling, and the moves that dialects make on them.

No move overwrites or drops a value. What can't be moved stays, and `unused_keys` then refuses the record by its name.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

Fields = dict[str, Any]
"""An object's values that are not null, each under a `Key`."""

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_SEPARATORS = re.compile(r"[\W_]+")


class Key(str):
    """A name in snake_case that remembers how the record wrote it, for errors and for `--ignore`."""

    written: str


def _key(name: str, as_written: str) -> Key:
    key = Key(name)
    key.written = as_written
    return key


@functools.lru_cache(maxsize=4096)
def snake_case(name: object) -> Key:
    """`toolUseId`, `Tool Use ID` and `tool-use-id` are all `tool_use_id`."""
    parted = _WORD_START.sub("_", str(name).replace("CoT", "Cot"))
    return _key(_SEPARATORS.sub("_", parted.lower()).strip("_") or str(name), str(name))


def as_written(key: str) -> str:
    return key.written if isinstance(key, Key) else key


def written_key(fields: Fields, name: str) -> str:
    """How the record wrote the key that is now `name`."""
    return next(as_written(key) for key in fields if key == name)


def fields_of(value: Mapping[Any, Any]) -> Fields:
    # A table gives every object the keys of all the others in its column, as nulls.
    fields: Fields = {}
    for name, item in value.items():
        if item is not None:
            key = name if type(name) is Key else snake_case(name)
            if key in fields:
                put(fields, key, item)
            else:
                fields[key] = item
    return fields


def put(fields: Fields, key: str, value: Any) -> None:
    """Add a value. If the key already has another, both stay."""
    while key in fields and not is_blank(fields[key]) and fields[key] != value:
        if is_blank(value):
            return
        key = _key(f"other_{key}", as_written(key))
    fields.pop(key, None)
    fields[key] = value


def rename(fields: Fields, new: str, *old: str) -> None:
    """Move the value of each of the `old` keys to `new`."""
    for name in old:
        if name in fields:
            put(fields, _key(new, written_key(fields, name)), fields.pop(name))


def lift(fields: Fields, name: str) -> bool:
    """Replace the object under `name` by its own keys. False if there is no such object."""
    if not isinstance(fields.get(name), dict):
        return False
    for key, value in fields_of(fields.pop(name)).items():
        put(fields, key, value)
    return True


def drop(fields: Fields, *names: str) -> None:
    """Remove keys that a dialect knows to be bookkeeping."""
    for name in names:
        fields.pop(name, None)


def drop_setting(fields: Fields, name: str, *keys: str) -> None:
    """Remove an object that has only these keys. Its name alone would also suit a part of the chat."""
    if isinstance(value := fields.get(name), dict) and fields_of(value).keys() <= {*keys}:
        del fields[name]


def as_parts(content: Any) -> list[Any]:
    """A message's content as a new list of parts."""
    if content is None or content == "":
        return []
    return list(content) if isinstance(content, list) else [content]


def leaves(value: Any) -> Iterator[Any]:
    """All that is neither a list, an object nor null, at any depth."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | tuple | dict):
            waiting.extend(value.values() if isinstance(value, dict) else value)
        elif value is not None:
            yield value


def texts_in(value: Any) -> Iterator[str]:
    """The strings of a value that are not blank, at any depth."""
    return (text for leaf in leaves(value) if isinstance(leaf, str) and (text := leaf.strip()))


def is_blank(value: Any) -> bool:
    """Whether a value holds nothing at any depth. A CSV cell writes an empty list as text."""
    if value is None or isinstance(value, int | float):
        return value is None
    if isinstance(value, str):
        return not value or value.isspace() or value in ("[]", "{}")
    return all(isinstance(leaf, str) and is_blank(leaf) for leaf in leaves(value))
