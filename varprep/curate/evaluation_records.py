"""Reads the test sets of `--against`, and takes each record apart into the fields that could identify it."""

import enum
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.curate.hashed_words import HashedWords
from varprep.curate.token_bytes import END, TokenBytes
from varprep.encode.records.chats import UNKNOWN, Message
from varprep.encode.records.column_names import QUESTIONS, ColumnKind, suggested_by
from varprep.encode.records.field_values import Record, key_for, list_names
from varprep.encode.records.keys import snake_case, texts_in
from varprep.encode.records.mapping import RecordMap
from varprep.encode.records.messages import MessageReader, holds_messages
from varprep.encode.records.unused_keys import Ignored, ignored_names
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.options.curating import DecontaminateOptions
from varprep.read import InputSource

USUAL_WORDS = 13
"""So many words in a row are the usual sign that a text quotes another."""

MOST_VARIANTS = 12
"""What more different questions than these have in common is an instruction, even if it is most of each."""

_OPTION_LABEL = r"(?<![A-Za-z\d])[(（]?[{}][.)、．）](?!(?<=\d.)\d)"
OPTION_LIST = rf"{_OPTION_LABEL.format('Aa1')}[^\0]{{1,400}}?{_OPTION_LABEL.format('Bb2')}"
"""The start of a list such as "A. red B. green" or "(1) red (2) green"."""
_OPTIONS_AFTER_STEM = re.compile(rf"(?<=[\n?？:：]) ?{OPTION_LIST}")
_ANY_OPTION_LABEL = re.compile(_OPTION_LABEL.format("A-Ja-j1-9"))

_SYSTEM_ROLES = ("system", "developer")
_SET_UP = (ColumnKind.SYSTEM, ColumnKind.TOOLS)
"""What a test set may well share with clean training data."""
_SHORT_CHARACTERS = 200
"""A longer part of a question has enough passages to be found by those."""


class FieldKind(enum.IntEnum):
    """A question tells records apart with fewer words than an answer or an option does."""

    QUESTION = 0
    LINE = 1
    """One line of a question that has several."""
    OPTION = 2
    COLUMN = 3
    TURN = 4
    """What follows a chat's question. Unlike chats share whole sentences, such as an offer to help."""
    INSTRUCTION = 5
    """A short one that has an input, such as "Describe the mood of this poem." With another, it is another task."""


class RecordField(NamedTuple):
    text: str
    kind: FieldKind

    @property
    def is_question(self) -> bool:
        return self.kind == FieldKind.QUESTION


_MAY_BE_ONE_WORD = (FieldKind.QUESTION, FieldKind.OPTION)


def many_of(records: int) -> float:
    """What so many of a file's records share identifies none of them."""
    return min(max(records / 10, 5), 50)


@dataclass
class EvaluationFile:
    name: str
    records: list[list[RecordField]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    skipped: int = 0
    """Its bad records, with `--on-bad-record skip`."""
    columns: dict[str, None] = field(default_factory=dict)
    digests: list[str] = field(default_factory=list)
    """Of all that decided its records."""


def read_test_sets(
    sources: Sequence[InputSource], options: DecontaminateOptions, token_bytes: TokenBytes
) -> list[EvaluationFile]:
    """Each file needs one of the columns of `--against-column`, and each of those a file."""
    columns = options.against_column
    fields = _FieldReader(columns, ignored_names(options.ignore), token_bytes)
    record_map, found = RecordMap.of(options.map) if options.map else None, []
    for source in sources:
        file = _read(source, fields, record_map, skip_bad=options.on_bad_record == "skip")
        if file.columns and columns and not any(key_for(column, file.columns) for column in columns):
            raise UsageError(
                f"--against-column {columns[0]}: {source.name} has no such column. It has {list_names(file.columns)}."
            )
        if not any(file.records):
            raise VarprepError(f"{source.name} has no text to look for. Check that it is the right file and column.")
        found.append(file)
    seen = dict.fromkeys(key for file in found for key in file.columns)
    for column in columns:
        if not key_for(column, seen):
            raise UsageError(f"--against-column {column}: no test set has such a column. They have {list_names(seen)}.")
    return found


def _read(
    source: InputSource, fields: "_FieldReader", record_map: RecordMap | None, *, skip_bad: bool
) -> EvaluationFile:
    file, before = EvaluationFile(source.name), 0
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
    file.records = _with_question_parts(file.records)
    return file


def _with_question_parts(records: list[list[RecordField]]) -> list[list[RecordField]]:
    """Adds the lines of each question, and what it asks without its options and the lines that many records share."""
    counts = Counter(
        line for record in set(map(tuple, records)) for line in {line for one in record for line in _lines(one)}
    )
    many = min(many_of(len(records)), MOST_VARIANTS + 1)

    def parts(question: RecordField) -> Iterator[RecordField]:
        if len(lines := _lines(question)) > 1:
            yield from (RecordField(line, FieldKind.LINE) for line in lines)
        stem, options = _stem_and_options("\n".join(line for line in lines if counts[line] < many))
        yield from (RecordField(option, FieldKind.OPTION) for option in options)
        if stem and len(stem) < _SHORT_CHARACTERS and stem != "\n".join(lines):
            yield RecordField(stem, FieldKind.QUESTION)

    return [list(dict.fromkeys([*record, *(part for one in record for part in parts(one))])) for record in records]


def _stem_and_options(question: str) -> tuple[str, list[str]]:
    if not (listed := _OPTIONS_AFTER_STEM.search(question)):
        return question, []
    options = [option.strip() for option in _ANY_OPTION_LABEL.split(question[listed.start() :])]
    return question[: listed.start()].strip(), [option for option in options if option]


def _lines(one: RecordField) -> list[str]:
    return [line.strip() for line in one.text.splitlines() if line.strip()] if one.is_question else []


@frozen
class _FieldReader:
    columns: Sequence[str]
    ignored: Ignored
    token_bytes: TokenBytes

    def of(self, record: Record) -> list[RecordField]:
        """If nothing shows which of its fields is the question, the first and the longest may be."""
        if self.columns:
            keys = [key for column in self.columns if (key := key_for(column, record))]
            found = [one for key in keys for one in self._in_value(record[key], key, FieldKind.QUESTION)]
        else:
            found = list(self._in_object(record))
        # An id, a path or a URL may have many words, and no example that holds one is contaminated by it.
        found = [one for one in found if one.kind in _MAY_BE_ONE_WORD or not _is_one_word(one.text)] or found
        # An instruction and its input may each be too short, or too common, to tell the record from others.
        if len(questions := list(dict.fromkeys(one for one in found if one.is_question))) > 1:
            found.append(RecordField("\n".join(one.text for one in questions), FieldKind.QUESTION))
            if not self.columns and _is_short_instruction(questions[0].text):
                found[found.index(questions[0])] = questions[0]._replace(kind=FieldKind.INSTRUCTION)
        asking = [one for one in found if one.kind != FieldKind.TURN and _asks(one.text)]
        if found and not asking and not questions:
            asking = [one for one in found if not _is_one_word(one.text)][:1]
            asking.append(max(found, key=lambda one: len(one.text)))
        return [one._replace(kind=FieldKind.QUESTION) if one in asking else one for one in found]

    def _in_object(self, value: Record) -> Iterator[RecordField]:
        if str(value.get("role", value.get("from"))) in _SYSTEM_ROLES:
            return
        for key, item in value.items():
            is_set_up = suggested_by(key) in _SET_UP and len(value) > 1 and "call" not in snake_case(key)
            if snake_case(key) not in self.ignored and not is_set_up:
                yield from self._in_value(item, key, _kind_named(key))

    def _in_value(self, value: Any, key: str, kind: FieldKind) -> Iterator[RecordField]:
        if (messages := self._messages(value, key)) is not None:
            yield from _in_messages(messages)
        elif isinstance(value, str):
            if any(map(str.isalnum, value)):
                yield RecordField(value, kind)
        elif isinstance(value, dict):
            yield from self._in_object(value)
        elif isinstance(value, list | tuple):
            if snake_case(key) == "input_ids" and self._are_ids(value):
                text = self.token_bytes.spell(np.array(value), np.array([len(value)]))[0].decode(errors="replace")
                yield RecordField(text.removesuffix(END), FieldKind.QUESTION)
            for item in value:
                if not isinstance(item, int | float):
                    yield from self._in_value(item, key, FieldKind.OPTION if kind == FieldKind.COLUMN else kind)

    def _messages(self, value: Any, key: str) -> list[Message] | None:
        """A chat in any dialect. One that `tokenize` would refuse, as for an image, is read like any other value."""
        try:
            return MessageReader(self.ignored).read(value, key) if holds_messages(value) else None
        except RecordError:
            return None

    def _are_ids(self, values: Sequence[Any]) -> bool:
        return bool(values) and all(type(one) is int and 0 <= one < self.token_bytes.line_break for one in values)


def _in_messages(messages: list[Message]) -> Iterator[RecordField]:
    """A chat's question is the user's first message."""
    question = next((message for message in messages if message["role"] == "user"), None)
    for message in messages:
        if message["role"] not in _SYSTEM_ROLES:
            yield RecordField(message["content"], FieldKind.QUESTION if message is question else FieldKind.TURN)
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            for text in texts_in([message.get("reasoning_content"), message.get(UNKNOWN), arguments]):
                yield RecordField(text, FieldKind.TURN)


def _kind_named(key: str) -> FieldKind:
    """`question` and `problem_text` name a question, but not `question_type`. `A` and `option_1` name an option."""
    parts = snake_case(key).split("_")
    if suggested_by(key) == ColumnKind.CONTEXT and not set(QUESTIONS).isdisjoint(parts):
        return FieldKind.QUESTION
    return FieldKind.OPTION if len(parts[-1]) == 1 or parts[-1][-1:].isdigit() else FieldKind.COLUMN


def _asks(text: str) -> bool:
    return text.rstrip().endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))


def _is_short_instruction(text: str) -> bool:
    return not _asks(text) and len(text) < _SHORT_CHARACTERS and HashedWords.of_texts([text]).sizes[0] < USUAL_WORDS


def _is_one_word(text: str) -> bool:
    return text.isascii() and len(text.split(maxsplit=1)) < 2
