"""The error for columns that the example needs, with the flags that might read them."""

import contextlib
import re
import string
from collections.abc import Iterator
from typing import Any

from varprep.encode.records.column_names import ColumnKind, names_passage, suggested_by
from varprep.encode.records.field_values import Record, value_of
from varprep.encode.records.format_strings import ColumnOrFormat, FormatString, as_items, fits_format, text_from
from varprep.encode.records.messages import holds_messages
from varprep.encode.records.refusals import (
    Refusal,
    Remedy,
    cut_off,
    ignore_remedy,
    not_text,
    prefill_refusal,
    quote_names,
)
from varprep.encode.records.shapes import RecordSchema
from varprep.errors import RecordError

_OF_THE_PROMPT = (ColumnKind.CONTEXT, ColumnKind.OPTIONS, ColumnKind.UNKNOWN)
_LETTER = re.compile(r"\(?[A-Za-z][).]?")
_LABELLED = re.compile(r"\s*\(?([A-Za-z]|\d{1,2})[).:]")
_MARKS = ".,;:!?'\"()[]*`"
_RESHAPE = "reshape the records with --map"


def column_refusal(
    needed: dict[str, ColumnKind], record: Record, schema: RecordSchema, has_template: bool, takes_images: bool = False
) -> Refusal:
    """`needed` has the unused columns of the record, and what each seems to hold."""
    holds = next(iter(needed.values()))
    group = _OF_THE_PROMPT if holds in _OF_THE_PROMPT else (holds,)
    names = [key for key in needed if needed[key] in group]
    value = record.get(names[0])
    if holds is ColumnKind.MEDIA:
        return _media_refusal(names, schema, takes_images)
    if holds is ColumnKind.FINISH:
        return cut_off(names[0], value)
    if holds in (ColumnKind.VERDICT, ColumnKind.TRAIN, ColumnKind.EXCLUDE):
        cause = f"the column {quote_names(names)} says that this record is not one to learn from"
        return Refusal("ruled out", cause, ignore_remedy(names, "to train it all the same"))
    if holds is ColumnKind.ANSWER and schema.is_chat and isinstance(value, dict) and holds_messages(value):
        return prefill_refusal(names[0])
    columns = f"the column {quote_names(names)} seems" if len(names) == 1 else f"the columns {quote_names(names)} seem"
    ways_out: list[str | Remedy] = [*_ways_to_read(holds, names, record, schema, has_template), _RESHAPE]
    # Without its options, an answer such as "B" means nothing.
    if not _answer_names_an_option(_option_columns(names), record, schema):
        ways_out.append(ignore_remedy(names))
    return Refusal("unused column", f"{columns} to hold {holds.value}, and would be left out", *ways_out)


def _media_refusal(names: list[str], schema: RecordSchema, takes_images: bool) -> Refusal:
    columns, without = f"the column {quote_names(names)}", ignore_remedy(names, "if the text stands alone")
    if any(re.search("(?i)audio|video", name) for name in names) or schema.kind == "tokenized":
        return not_text(columns, names)
    if not takes_images:
        cause = f"this record has {columns}, and the tokenizer comes with no image processor"
        return Refusal("not text", cause, "give --tokenizer a vision model's name, folder or processor", without)
    if schema.is_chat:
        cause = f"{columns} would be left out, since a chat's images are read from one column"
        return Refusal("not text", cause, "put them all in a list 'images' with --map", without)
    way = Remedy({"as_chat": True})
    if schema.form == "text":
        changes = {"text_column": None, "prompt_format": "Describe the image.", "completion_column": schema.first}
        way = Remedy(changes | {"as_chat": True}, "to train the text as its caption")
    return Refusal("not text", f"this record has {columns}, and only a chat can have images", way, without)


def _ways_to_read(
    holds: ColumnKind, names: list[str], record: Record, schema: RecordSchema, has_template: bool
) -> Iterator[str | Remedy]:
    if not all(name.isprintable() and name in record and not set(name) & set("{}:!?\\") for name in names):
        return
    name, value = names[0], record[names[0]]
    if holds is ColumnKind.MESSAGES and schema.kind in ("text", "supervised"):
        yield Remedy({"messages_column": name})
    elif holds is ColumnKind.WEIGHT:
        yield Remedy({"weight_column": name})
    elif not all(fits_format(record[one]) for one in names) or schema.first is None:
        return
    elif holds is ColumnKind.ANSWER and schema.kind == "text" and not isinstance(value, list):
        yield Remedy({"prompt_format": _as_format(schema.first) + r"\n", "completion_column": name})
    elif schema.form not in ("alpaca", "prompt-completion") or schema.message_columns:
        return
    elif holds in (ColumnKind.SYSTEM, ColumnKind.TOOLS):
        yield Remedy({"as_chat": True})
    else:
        with contextlib.suppress(RecordError):  # the prompt or an answer is no text
            yield from _FormatRemedy(record, schema, schema.first, has_template).to_read(holds, names)


class _FormatRemedy:
    """Proposes formats for a record that has a prompt and answers as text."""

    def __init__(self, record: Record, schema: RecordSchema, prompt: ColumnOrFormat, has_template: bool) -> None:
        self._record, self._schema, self._has_template = record, schema, has_template
        self._question, self._answer = text_from(record, prompt), text_from(record, schema.answers[0])
        self._prompt_format, self._answer_format = _as_format(prompt), _as_format(schema.answers[0])
        if schema.form == "alpaca" and prompt != "input" and value_of(record, "input") is not None:
            self._prompt_format += r"\n{input?}"

    def to_read(self, holds: ColumnKind, names: list[str]) -> Iterator[str | Remedy]:
        prompt, answer, schema = self._prompt_format, self._answer_format, self._schema
        if holds is ColumnKind.REJECTED and schema.kind == "supervised" and isinstance(schema.answers[0], str):
            sides = {"completion_column": None, "chosen_column": schema.answers[0], "rejected_column": names[0]}
            yield self._remedy(prompt, sides)
        elif holds is ColumnKind.REASONING and schema.kind != "pairs":
            yield self._with_formats(prompt, rf"<think>\n{{{names[0]}?}}\n</think>\n\n{answer}")
        elif holds in _OF_THE_PROMPT:
            yield from self._in_the_prompt(names)

    def _in_the_prompt(self, names: list[str]) -> Iterator[str | Remedy]:
        options = _option_columns(names)
        contexts = [name for name in names if name not in options]
        if any(map(self._may_give_the_answer_away, contexts)):
            yield "add it to the prompt with --prompt-format if it doesn't give the answer away"
        elif _answer_names_an_option(options, self._record, self._schema) and self._answer.strip().isdigit():
            example = f", as in {{{options[0]}:0}} or {{{options[0]}:1}}" if len(options) == 1 else ""
            yield f"add the options with --prompt-format, numbered as the answer counts them{example}"
        else:
            prompt = "".join(rf"{{{name}?}}\n\n" for name in contexts) + self._prompt_format
            if options:
                prompt = r"\n".join([prompt.removesuffix(r"\n"), *self._option_lines(options)])
                prompt += "" if self._schema.is_chat else r"\n"
            yield self._with_formats(prompt, self._answer_format)

    def _may_give_the_answer_away(self, column: str) -> bool:
        """A passage may well hold the answer, unless it has the question too. No other column may hold either."""
        text = "\n".join(as_items(self._record[column]))
        return _mentions(text, self._question) or (not names_passage(column) and _mentions(text, self._answer))

    def _option_lines(self, columns: list[str]) -> list[str]:
        """The options get letters, unless they have labels or the answer is the text of one."""
        options, answer = _options(columns, self._record), self._answer.strip()
        is_letter = bool(_LETTER.fullmatch(answer))
        if all(len(name) == 1 for name in columns):
            return [f"{name}. {{{name}?}}" for name in columns]
        if len(options) < 2 or all(map(_LABELLED.match, options)) or (answer in options and not is_letter):
            return [f"{{{name}?}}" for name in columns]
        letters = string.ascii_lowercase if is_letter and answer.islower() else string.ascii_uppercase
        if len(columns) == 1:
            return [f"{{{columns[0]}?:{letters[0]}}}"]
        in_order = sorted(columns, key=lambda name: (len(name), name))
        return [f"{letter}. {{{name}?}}" for letter, name in zip(letters, in_order, strict=False)]

    def _with_formats(self, prompt: str, answer: str) -> Remedy:
        if self._schema.kind == "pairs":
            return self._remedy(prompt, {})
        return self._remedy(prompt, {"completion_column": None, "completion_format": answer})

    def _remedy(self, prompt: str, answer_flags: dict[str, Any]) -> Remedy:
        """Plain text whose prompt and answer would meet with no space becomes a chat, or gets a line break."""
        is_spaced = self._question[-1:].isspace() or self._answer[:1].isspace()
        as_chat = self._schema.is_chat or (self._has_template and not is_spaced)
        if not (as_chat or is_spaced or prompt.endswith(r"\n")):
            prompt += r"\n"
        changes = {"prompt_column": None, "prompt_format": prompt, **answer_flags}
        if self._schema.kind == "supervised":
            changes["shape"] = None
        return Remedy(changes | {"as_chat": True} if as_chat else changes)


def _option_columns(names: list[str]) -> list[str]:
    return [name for name in names if suggested_by(name) is ColumnKind.OPTIONS]


def _options(columns: list[str], record: Record) -> list[str]:
    return [item for name in columns if fits_format(record.get(name)) for item in as_items(record[name])]


def _answer_names_an_option(columns: list[str], record: Record, schema: RecordSchema) -> bool:
    """Whether the answer is a letter, or a number that could be an option's place."""
    if not columns or not schema.answers:
        return False
    with contextlib.suppress(RecordError):
        answer = text_from(record, schema.answers[0]).strip()
        places = map(str, range(len(_options(columns, record)) + 1))
        return bool(_LETTER.fullmatch(answer)) or answer in places
    return False


def _mentions(text: str, words: str) -> bool:
    """Whether the text has these whole words, whatever the letter case and the marks around them."""
    wanted, whole = (" ".join(word.strip(_MARKS) for word in one.lower().split()) for one in (words, text))
    if not wanted.isascii():  # some scripts have no spaces between words
        return wanted in whole
    return f" {wanted} " in f" {whole} "


def _as_format(source: ColumnOrFormat) -> str:
    """A column or a format as `--prompt-format` takes it."""
    return source.written.replace("\n", r"\n") if isinstance(source, FormatString) else f"{{{source}}}"
