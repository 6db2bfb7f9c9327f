"""The records of a JSON file that doesn't have one on each line: an array, objects in a row, or a list under a key.

The standard library's parser walks the file a value at a time, which gives each record's text and line. The workers
then parse those texts as they do lines. ijson gives no lines, refuses NaN, and turns a lone surrogate into "?".
"""

import contextlib
import copy
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read.header import USUAL_NAME
from varprep.read.opening import OpenedFile, too_large

WHOLE_OBJECT = "."
NO_KEYS = "{}"
_BETWEEN = re.compile(r"[ \t\r\n,]*(?:\xef\xbb\xbf[ \t\r\n,]*)*")  # also the byte-order marks of joined files
_BEFORE_OBJECT = re.compile(r",\s*(?=\{)", re.ASCII)
_LONGEST_WORD = 16
"""A value that ends or fails this near the end of what was read may only be cut short, as in `-Infin` or `1.`."""
_CHAT_KEY = re.compile(
    "messages|conversations?|turns|history|dialog(ue)?|chat|contents|steps|trajectory", re.IGNORECASE
)
_TOOL_KEYS = frozenset(["function", "parameters", "input_schema", "functionDeclarations", "function_declarations"])
_LONGEST_SHARED = 100
"""A wrapper's list or object with more entries is a table of its own, and no part of each record."""
_MESSAGE_KEYS = ({"role"}, {"from", "value"}, {"speaker"}, {"source", "message"})
_parse = json.JSONDecoder(strict=False).raw_decode


class JsonDocument:
    """Its text is the file's bytes read as Latin-1, so that bad UTF-8 spoils only the record that holds it."""

    def __init__(self, opened: OpenedFile) -> None:
        self._opened, self._text, self._at, self._has_ended = opened, "", 0, False
        self.line = 1
        self.wrapper_keys = NO_KEYS
        """As a JSON object, the other keys of the object whose list is being read."""

    def records(self) -> Iterator[tuple[int, str]]:
        """Each record's first line and its text."""
        field = self._opened.options.field
        if self._next() == "[":
            if field not in (None, WHOLE_OBJECT):
                raise UsageError(f"{self._opened.name} is an array, and has no key {field!r}. Leave out --field.")
            yield from self._items()
            if self._next():
                raise self._error(
                    "more follows the end of the JSON array. Give each array a file of its own; "
                    'if each is one record, write it as an object, such as {"messages": [...]}'
                )
            return
        # A wrapper's keys may follow its list, so a second reader goes ahead to find them.
        reopen = self._opened.reopen
        ahead = JsonDocument(reopen()) if reopen and field != WHOLE_OBJECT else self
        if field is None and ahead._next() == "{":
            field = ahead._field_of_wrapper()
        while self._next():
            if field in (None, WHOLE_OBJECT):
                yield self.line, self._take()
            else:
                self.wrapper_keys = (ahead if reopen else self._held_in_memory())._keys_beside(str(field))
                yield from self._items_under(str(field))

    def _held_in_memory(self) -> "JsonDocument":
        """A second reader of the value that starts here, for a pipe."""
        self._peek()
        return copy.copy(self)

    def _keys_beside(self, field: str) -> str:
        """Pass over the wrapper that starts here, and give its other keys as a JSON object."""
        members: dict[str, str] = {}
        for _ in self._items_under(field, members):
            pass
        return "{" + ",".join(members.values()) + "}"

    def _field_of_wrapper(self) -> str | None:
        """The key of the records, if the file is one object that only wraps them."""
        value, end = self._peek()
        lists = _lists_of_records(value, self._opened.options)
        size = end - self._at
        while lists and not self._text[self._at + size :].strip():
            if self._has_ended:
                if len(lists) > 1:
                    raise UsageError(
                        f"{self._opened.name} holds several lists of records. Pass --field with one of: "
                        f"{', '.join(lists)}; or --field {WHOLE_OBJECT} if the whole file is one record."
                    )
                return lists[0]
            self._read_more()
        return None

    def _items(self) -> Iterator[tuple[int, str]]:
        """Of the array that starts here."""
        self._at += 1
        while (character := self._next()) != "]":
            if not character:
                raise self._error("the JSON array has no closing bracket. The file may be cut off")
            yield self.line, self._take()
            yield from self._buffered_items()
        self._at += 1

    def _buffered_items(self) -> Iterator[tuple[int, str]]:
        """The next objects of an array that lie whole in what was read. It is the common case, without the checks."""
        text, limit = self._text, self._opened.limit
        with contextlib.suppress(ValueError, RecursionError):
            while comma := _BEFORE_OBJECT.match(text, self._at):
                start = comma.end()
                end = _parse(text, start)[1]
                if end - start > limit:
                    return
                line = self.line + comma[0].count("\n")
                item = text[start:end]
                self._at, self.line = end, line + item.count("\n")
                yield line, item

    def _items_under(self, field: str, others: dict[str, str] | None = None) -> Iterator[tuple[int, str]]:
        """Of the list that the object here has under `field`. A dot leads into an inner object.

        `others` gets the text of each other member, by its key, unless it holds records too. Inner ones outrank outer.
        """
        others = {} if others is None else others
        if self._next() != "{":
            raise self._error(f"this is not an object, so it has no key {field!r}. Check --field")
        line, keys, was_found = self.line, [], False
        self._at += 1
        while (character := self._next()) == '"':
            keys.append(key := _decode_key(self._peek()[0]))
            key_text = self._take()
            if self._next() != ":":
                break
            self._at += 1
            opener = self._next()
            if key == field and opener == "[":
                was_found = True
                yield from self._items()
            elif field.startswith(f"{key}.") and opener == "{":
                was_found = True
                inner: dict[str, str] = {}
                yield from self._items_under(field[len(key) + 1 :], inner)
                others.update(inner)
            elif (text := self._take_unless_a_table(key)) is not None:
                others.setdefault(key, f"{key_text}:{text}")
        if character != "}":
            raise self._error("the JSON object is broken or cut off here. Fix it, or copy the file again")
        self._at += 1
        if not was_found:
            raise UsageError(
                f"{self._opened.name} line {line}: there is no list under {field!r}. Check --field; the keys are "
                f"{', '.join(keys[:20]) or 'none'}."
            )

    def _take_unless_a_table(self, key: str) -> str | None:
        """Pass over a member's value, and give its text if it belongs to each record."""
        if self._next() != "[":
            value, text = self._peek()[0], self._take()
            members = value if isinstance(value, dict) else {}
            is_table = len(members) > _LONGEST_SHARED or any(itertools.starmap(_are_records, members.items()))
            return None if is_table else text
        items = (text for _, text in self._items())  # another list may be as long as the one that is wanted
        first = list(itertools.islice(items, _LONGEST_SHARED + 1))
        opening = [_parse(text)[0] for text in first[:1]]
        if _is_of_every_prompt(key, opening):
            first += items
        elif len(first) > _LONGEST_SHARED or _are_records(key, opening):
            for _ in items:
                pass
            return None
        return "[" + ",".join(first) + "]"

    def _next(self) -> str:
        """Go to the next character that is not space or a comma, and give it. At the file's end, give ""."""
        while True:
            between = _BETWEEN.match(self._text, self._at)
            assert between is not None
            self._go_to(between.end())
            if self._at + _LONGEST_WORD < len(self._text) or self._has_ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def _take(self) -> str:
        """The text of the value that starts here."""
        end = self._peek()[1]
        text = self._text[self._at : end]
        self._go_to(end)
        return text

    def _peek(self) -> tuple[Any, int]:
        """The value that starts here, and where it ends."""
        while True:
            try:
                value, end = _parse(self._text, self._at)
                if self._has_ended or end + _LONGEST_WORD < len(self._text):
                    self._check_size(end - self._at)
                    return value, end
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD >= len(self._text)
                if self._has_ended or not is_cut:
                    raise self._broken(error) from None
            except (RecursionError, ValueError):
                raise self._error("the record is nested too deeply, or has too long a number. Fix it") from None
            self._check_size(len(self._text) - self._at - _LONGEST_WORD)
            self._read_more()

    def _go_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> None:
        """At least double what is held, so that a long value is parsed only a few times."""
        rest = self._text[self._at :]
        more = self._opened.stream.read(max(self._opened.block_size, len(rest)))
        self._text, self._at, self._has_ended = rest + more.decode("latin-1"), 0, not self._opened.stream.peek(1)

    def _check_size(self, size: int) -> None:
        if size > self._opened.limit:
            hint = "If it wraps a list of records, name that with --field, in a file and not a pipe. "
            raise too_large(self._opened.name, f"line {self.line}", self._opened.limit, hint)

    def _broken(self, error: json.JSONDecodeError) -> VarprepError:
        near = self._text[error.pos : error.pos + 24].encode("latin-1").decode(errors="ignore")
        if error.msg.startswith("Unterminated") or not near.strip():
            return self._error("the JSON that starts here never ends. The file is cut off, or a bracket is missing")
        self._go_to(error.pos)
        cause = error.msg.removesuffix(" at")
        remedy = "Fix it, or copy the file again if it is cut off"
        return self._error(f"broken JSON ({cause[0].lower()}{cause[1:]} at {near!r}). {remedy}")

    def _error(self, fault: str) -> VarprepError:
        return VarprepError(f"{self._opened.name} line {self.line}: {fault}.")


def _lists_of_records(value: dict[str, Any], options: ReadOptions) -> list[str]:
    """The keys under which an object has records. None, if it has a record's own fields or a chat's messages."""
    lists = {key: items for key, items in value.items() if _are_records(key, items)}
    settings = (str(given) for name, given in vars(options).items() if given and name.endswith(("_column", "_format")))
    named = " ".join(settings).lower()
    for key in map(_decode_key, value):
        if re.search(rf"(?<!\w){re.escape(key.lower())}(?!\w)", named) and key:
            return []
    for key in value.keys() - lists.keys():
        if USUAL_NAME.fullmatch(key) and key.lower() not in ("id", "label"):
            return []
    if any(_are_messages(key, items) for key, items in lists.items()):
        return []
    return list(map(_decode_key, lists))


def _are_records(key: str, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_record(value[0]) and not _is_of_every_prompt(key, value)


def _is_of_every_prompt(key: str, items: list[Any]) -> bool:
    """Whether a list of objects is tools, or the parts of a system prompt."""
    if key.lower() in ("tools", "functions"):
        return bool(items) and isinstance(items[0], dict) and not _TOOL_KEYS.isdisjoint(items[0])
    return key.lower() in ("system", "parts")


def _is_record(item: Any) -> bool:
    return isinstance(item, dict) or (isinstance(item, list) and bool(item) and isinstance(item[0], dict))


def _are_messages(key: str, items: list[Any]) -> bool:
    if not isinstance(first := items[0], dict):
        return False
    if any(keys <= set(map(str.lower, first)) for keys in _MESSAGE_KEYS):
        return True
    holds_a_chat = any(_CHAT_KEY.fullmatch(name) and isinstance(inner, list) for name, inner in first.items())
    return _CHAT_KEY.fullmatch(key) is not None and not holds_a_chat


def _decode_key(key: str) -> str:
    """A key that was read as Latin-1, as the user would type it."""
    with contextlib.suppress(UnicodeError):
        return key.encode("latin-1").decode()
    return key
