"""Reads the test sets of `--against`, and takes each record apart into the fields that could identify it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from varprep.base import digests
from varprep.curate.spelling import END, Spelling
from varprep.encode.records.chats import UNKNOWN, Message
from varprep.encode.records.column_names import QUESTIONS, ColumnKind, suggested_by
from varprep.encode.records.field_values import Record, key_for, listed
from varprep.encode.records.keys import snake_case, texts_in
from varprep.encode.records.mapping import RecordMap
from varprep.encode.records.messages import MessageReader, holds_messages
from varprep.encode.records.unused_keys import Ignored, ignored_names
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.options.curating import DecontaminateOptions
from varprep.read import InputSource

_SYSTEM_ROLES = ("system", "developer")
_SET_UP = (ColumnKind.SYSTEM, ColumnKind.TOOLS)
"""What a test set may well share with clean training data."""


class RecordField(NamedTuple):
    text: str
    is_question: bool
    """A question tells records apart with fewer words than an answer or an option does."""


@dataclass
class AgainstFile:
    name: str
    records: list[list[RecordField]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    skipped: int = 0
    """Its bad records, with `--on-bad-record skip`."""
    columns: dict[str, None] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    """Of all that decided its records."""


def read_test_sets(
    sources: Sequence[InputSource], options: DecontaminateOptions, spelling: Spelling
) -> list[AgainstFile]:
    """Each file needs one of the columns of `--against-column`, and each of those a file."""
    columns = options.against_column
    fields = _FieldReader(columns, ignored_names(options.ignore), spelling)
    record_map, found = RecordMap.of(options.map) if options.map else None, []
    for source in sources:
        file = _read(source, fields, record_map, skip_bad=options.on_bad_record == "skip")
        if file.columns and columns and not any(key_for(column, file.columns) for column in columns):
            raise UsageError(
                f"--against-column {columns[0]}: {source.name} has no such column. It has {listed(file.columns)}."
            )
        if not any(file.records):
            raise VarprepError(f"{source.name} has no text to look for. Check that it is the right file and column.")
        found.append(file)
    seen = dict.fromkeys(key for file in found for key in file.columns)
    for column in columns:
        if not key_for(column, seen):
            raise UsageError(f"--against-column {column}: no test set has such a column. They have {listed(seen)}.")
    return found


def _read(source: InputSource, fields: "_FieldReader", record_map: RecordMap | None, *, skip_bad: bool) -> AgainstFile:
    file, before = AgainstFile(source.name), 0
    for block in source.blocks():
        loaded = block.load()
        parsed = loaded.parse()
        records, lines = parsed.values, (parsed.lines + before).tolist()
        faults = [(before + fault.line, fault.message) for fault in parsed.bad]
        if record_map:
            mapped = record_map.apply(records)
            faults += [(lines[index], error.message) for index, error in mapped.bad.items()]
            records, lines = mapped.records, [lines[index] for index in mapped.origins]
        if faults and not skip_bad:
            line, message = min(faults)
            raise VarprepError(
                f"{source.name} {source.unit} {line}: {message.rstrip('.')}. "
                "To go on without it, pass --on-bad-record skip."
            )
        found = list(map(fields.of, records))
        file.records += found
        file.lines += lines
        file.skipped += len(faults)
        file.columns |= dict.fromkeys(key for record in records for key in record)
        file.digests.append(digests.of_values(lines, found))
        before += parsed.span
    return file


@dataclass(frozen=True)
class _FieldReader:
    columns: Sequence[str]
    ignored: Ignored
    spelling: Spelling

    def of(self, record: Record) -> list[RecordField]:
        """If nothing shows which of its fields is the question, that is the longest."""
        if self.columns:
            keys = [key for column in self.columns if (key := key_for(column, record))]
            found = [one for key in keys for one in self._in_value(record[key], key, is_question=True)]
        else:
            found = list(self._in_object(record))
        # An id, a path or a URL may have many words, and no example that holds one is contaminated by it.
        found = [one for one in found if one.is_question or not _is_one_word(one.text)] or found
        if found and not any(one.is_question for one in found):
            longest = max(found, key=lambda one: len(one.text))
            found = [one._replace(is_question=one is longest) for one in found]
        # An instruction and its input may each be too short, or too common, to tell the record from others.
        if len(questions := [one.text for one in found if one.is_question]) > 1:
            found.append(RecordField("\n".join(questions), True))
        return found

    def _in_object(self, value: Record) -> Iterator[RecordField]:
        if str(value.get("role", value.get("from"))) in _SYSTEM_ROLES:
            return
        for key, item in value.items():
            is_set_up = suggested_by(key) in _SET_UP and len(value) > 1 and "call" not in snake_case(key)
            if snake_case(key) not in self.ignored and not is_set_up:
                yield from self._in_value(item, key, is_question=_names_question(key))

    def _in_value(self, value: Any, key: str, *, is_question: bool) -> Iterator[RecordField]:
        if (messages := self._messages(value, key)) is not None:
            yield from _in_messages(messages)
        elif isinstance(value, str):
            if any(map(str.isalnum, value)):
                yield RecordField(value, is_question or value.rstrip().endswith(("?", "\N{FULLWIDTH QUESTION MARK}")))
        elif isinstance(value, dict):
            yield from self._in_object(value)
        elif isinstance(value, list | tuple):
            if snake_case(key) == "input_ids" and self._are_ids(value):
                text = self.spelling.spell(np.array(value), np.array([len(value)]))[0].decode(errors="replace")
                yield RecordField(text.removesuffix(END), True)
            for item in value:
                if not isinstance(item, int | float):
                    yield from self._in_value(item, key, is_question=is_question)

    def _messages(self, value: Any, key: str) -> list[Message] | None:
        """A chat in any dialect. One that `tokenize` would refuse, as for an image, is read like any other value."""
        try:
            return MessageReader(self.ignored).read(value, key) if holds_messages(value) else None
        except RecordError:
            return None

    def _are_ids(self, values: Sequence[Any]) -> bool:
        return bool(values) and all(type(one) is int and 0 <= one < self.spelling.space for one in values)


def _in_messages(messages: list[Message]) -> Iterator[RecordField]:
    """A chat's question is the user's first message."""
    question = next((message for message in messages if message["role"] == "user"), None)
    for message in messages:
        if message["role"] not in _SYSTEM_ROLES:
            yield RecordField(message["content"], message is question)
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            for text in texts_in([message.get("reasoning_content"), message.get(UNKNOWN), arguments]):
                yield RecordField(text, False)


def _names_question(key: str) -> bool:
    """Such as `question` and `problem_text`, but not `question_type`."""
    return suggested_by(key) == ColumnKind.CONTEXT and not set(QUESTIONS).isdisjoint(snake_case(key).split("_"))


def _is_one_word(text: str) -> bool:
    return text.isascii() and len(text.split(maxsplit=1)) < 2
