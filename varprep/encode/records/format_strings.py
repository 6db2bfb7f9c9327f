"""The formats of `--prompt-format` and `--completion-format`, which build a text from a record's fields."""

import contextlib
import functools
import itertools
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from varprep.base.frozen import frozen
from varprep.encode.records.field_values import (
    Record,
    decode_json_string,
    required_field,
    text_of,
    value_of,
    wrong_type,
)
from varprep.encode.records.keys import is_blank
from varprep.errors import RecordError, UsageError

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_FIRST_LABELS = ("A", "a", "0", "1")


class _Slot(NamedTuple):
    """Literal text, and the field that follows it, if one does."""

    literal: str
    name: str | None
    is_optional: bool
    first_label: str
    """The letter or the number of a list's first item. Empty if the items get none."""


@frozen
class FormatString:
    """Text with `{field}` in it. A `{field?}` may be missing or blank, and `{field:A}` gives a list's items letters."""

    written: str
    """As the flag has it, with its escapes."""

    @classmethod
    def parse(cls, written: str, flag: str) -> "FormatString":
        remedy = "Write a field as {name}, and a brace as {{ or }}."
        try:
            parsed = list(string.Formatter().parse(_unescape(written)))
        except ValueError:
            raise UsageError(f"{flag} has a brace with no partner. {remedy}") from None
        for _, name, style, conversion in parsed:
            if name in ("", "?") or "\n" in (name or "") or conversion or (style and style not in _FIRST_LABELS):
                raise UsageError(f"{flag} has braces that hold more or less than a field's name. {remedy}")
        return cls(written)

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in _slots_without(self.written, ()) if slot.name]

    @property
    def literals(self) -> list[str]:
        """The fixed texts between its fields, trimmed."""
        return [text for slot in _slots_without(self.written, ()) if (text := slot.literal.strip())]

    @functools.cached_property
    def optional(self) -> list[str]:
        return [slot.name for slot in _slots_without(self.written, ()) if slot.name and slot.is_optional]

    def fill(self, record: Record) -> str:
        missing = tuple([name for name in self.optional if is_blank(value_of(record, name))])
        pieces = []
        for literal, name, is_optional, first_label in _slots_without(self.written, missing):
            pieces.append(literal)
            if name is not None and not (is_optional and name in missing):
                pieces.append(_field_text(record, name, first_label))
        return "".join(pieces)


ColumnOrFormat = str | FormatString
"""A column's name, or text built from columns."""


def names_in(source: ColumnOrFormat) -> list[str]:
    return [source] if isinstance(source, str) else source.names


def text_from(record: Record, source: ColumnOrFormat) -> str:
    if isinstance(source, FormatString):
        return source.fill(record)
    value = required_field(record, source)
    return str(value) if type(value) is int else text_of(record, source)


def fits_format(value: Any) -> bool:
    """Whether a `FormatString` can write it: text, a number, or a list of those, which gets a line for each."""
    return all(type(item) in (str, int, float) for item in (value if type(value) is list else [value]))


def as_items(value: Any) -> list[str]:
    """The items of a list, also of one that a CSV cell spells. Any other value is one item."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(RecordError):
            value = spelled if fits_format(spelled := decode_json_string(value, "")) else value
    return list(map(str, value)) if type(value) is list else [str(value)]


def _field_text(record: Record, name: str, first_label: str) -> str:
    value = required_field(record, name)
    if not fits_format(value):
        raise wrong_type(repr(name), value, "text, a number or a list of those")
    if not first_label:
        return "\n".join(map(str, value)) if type(value) is list else str(value)
    items = as_items(value)
    labels: Iterable[object] = string.ascii_uppercase if first_label == "A" else string.ascii_lowercase
    if first_label.isdigit():
        labels = itertools.count(int(first_label))
    elif len(items) > len(string.ascii_uppercase):
        raise RecordError("wrong type", f"{name!r} has more items than there are letters. Write {{{name}:1}}.")
    return "\n".join(f"{label}. {item}" for label, item in zip(labels, items, strict=False))


def _unescape(written: str) -> str:
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], written)


def _slots(text: str) -> list[_Slot]:
    return [
        _Slot(literal, name and name.removesuffix("?"), bool(name and name.endswith("?")), style or "")
        for literal, name, style, _ in string.Formatter().parse(text)
    ]


@functools.lru_cache(maxsize=256)
def _slots_without(written: str, missing: tuple[str, ...]) -> list[_Slot]:
    """The format without the lines whose only fields are missing ones.

    A heading such as "Context:" just above goes with its line, and so does a blank line that then parts nothing.
    """
    kept: list[str] = []
    follows_removed = False
    for line in _unescape(written).split("\n"):
        fields = [slot for slot in _slots(line) if slot.name]
        if fields and all(slot.is_optional and slot.name in missing for slot in fields):
            if line.startswith("{") and kept and kept[-1].endswith(":") and "{" not in kept[-1]:
                kept.pop()
            follows_removed = True
            continue
        is_spare_blank = follows_removed and not line and not (kept and kept[-1])
        if not is_spare_blank:
            kept.append(line)
        follows_removed = False
    if follows_removed and kept and not kept[-1]:
        kept.pop()
    return _slots("\n".join(kept))
