"""A record as a prompt with one answer, or with two for a pair: either as plain text or as a chat."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from varprep.encode.records.dialects import MEDIA_COLUMNS
from varprep.encode.records.fields import (
    FormatString,
    Record,
    decoded,
    fold,
    required,
    text_of,
    truth_of,
    value_of,
    wrong_type,
)
from varprep.encode.records.messages import Message, holds_messages, not_text, read_messages
from varprep.encode.records.shapes import Field, RecordSchema
from varprep.encode.records.tools import Tools, read_tools
from varprep.errors import RecordError

_ANSWER_HEADER = re.compile(r"(?:^|\n)(?:### ?)?(?:Assistant|ASSISTANT|Response):")


class Plain(NamedTuple):
    prompt: str
    answer: str


class Chat(NamedTuple):
    messages: list[Message]
    first_answer: int
    """Messages before this one are the prompt, even the assistant's."""
    weights: Mapping[int, float]
    tools: list[Any] | None
    arguments: Mapping[str, Any] | None


def read_plain(record: Record, schema: RecordSchema) -> list[Plain]:
    """One side for each answer, or none if the record is empty."""
    if schema.is_written_as_chat(record):
        raise _mixed("messages", "text")
    answers = [_text(record, source) for source in schema.answers]
    if schema.first is not None:
        prompt = _text(record, schema.first)
        is_empty = not any(map(str.strip, answers) if schema.kind == "supervised" else answers)
        return [] if is_empty else [Plain(prompt, answer) for answer in answers]
    chosen, rejected = answers
    ends = [header.end() for header in _ANSWER_HEADER.finditer(chosen)]
    end = next((end for end in reversed(ends) if rejected.startswith(chosen[:end])), None)
    if end is None:
        raise RecordError(
            "no prompt",
            "the two sides share no text that ends in a line starting 'Assistant:'. "
            "Name the prompt with --prompt-column.",
        )
    return [Plain(answer[:end], answer[end:]) for answer in answers]


@dataclass(frozen=True)
class ChatReader:
    schema: RecordSchema
    as_chat: bool
    system: str | None

    def read(self, record: Record) -> list[Chat]:
        """The record as one chat for each of its answers: two for a pair, and none if the record is empty."""
        schema = self.schema
        extras = self._extras(record) if len(record) > 1 else {}
        if not self.as_chat and not schema.is_written_as_chat(record):
            for name in schema.needed:
                required(record, name)
            raise _mixed("text", "messages")
        tools = None
        if "tools" in extras:
            are_bare = schema.form in ("sharegpt", "alpaca") or value_of(record, "functions") is extras["tools"]
            tools = read_tools(extras["tools"], wrap=are_bare)
        prompt = self._prompt(record, extras, tools)
        answers = [_turns(record, source, "assistant", tools) for source in schema.answers]
        if all(answer in ([], [{"role": "assistant", "content": ""}]) for answer in answers or [prompt]):
            return []
        if schema.kind == "pairs":
            if schema.first is None and not schema.is_written_as_chat(record):
                message = (
                    "both sides are plain text that holds its own prompt. Drop --as-chat, or name a --prompt-column."
                )
                raise RecordError("no prompt", message)
            prompt, answers = _share_prompt(prompt, answers)
        elif schema.kind == "unpaired" and not answers:
            prompt, answers = prompt[:-1], [prompt[-1:]]
        if schema.kind != "supervised" and not all(answer and answer[0]["role"] == "assistant" for answer in answers):
            raise RecordError("no answer", "the judged answer is not the assistant's turn. Fix or remove the record.")
        system = self._system(extras, prompt)
        arguments = _arguments(extras) if extras else None
        # Alpaca's history is a chat like any other, while a prompt is never trained.
        first_answer = len(system) + len(prompt) if answers and schema.shape != "alpaca" else 0
        return [_chat(system + prompt + answer, first_answer, tools, arguments) for answer in answers or [[]]]

    def _extras(self, record: Record) -> dict[str, Any]:
        """The record's optional columns, by what each is read as."""
        given = {fold(key): value for key, value in record.items() if value is not None}
        for name in filter(given.__contains__, MEDIA_COLUMNS):
            if given[name] not in ("", "[]", []):
                raise not_text(f"the column {name!r}")
        if self.schema.first == "input" and holds_messages(request := given.get("input")):
            # OpenAI's preference data has the whole request there, with its tools.
            given |= request if isinstance(request := decoded(request, "'input'"), dict) else {}
        optional = self.schema.optional
        return {optional[name]: given[name] for name in reversed(optional) if given.get(name) not in (None, "", [])}

    def _prompt(self, record: Record, extras: Record, tools: Tools | None) -> list[Message]:
        first = self.schema.first
        if first is None:
            return []
        if self.schema.form == "prompt-completion":
            return _turns(record, first, "user", tools)
        name = str(first)
        if self.schema.form != "alpaca":
            return read_messages(required(record, name), name, tools)
        parts = [text_of(record, name), "" if extras.get("input") is None else text_of(record, "input")]
        return [*_history(extras.get("history")), {"role": "user", "content": "\n".join(filter(None, parts))}]

    def _system(self, extras: Record, prompt: Sequence[Message]) -> list[Message]:
        own = extras.get("system")
        if isinstance(own, list):  # Anthropic's text blocks
            own = read_messages({"role": "system", "content": own}, "system")[0]["content"]
        if not isinstance(own, str | None):
            raise wrong_type("'system'", own, "text")
        content = own or self.system
        if not content or (prompt and prompt[0]["role"] in ("system", "developer")):
            return []
        return [{"role": "system", "content": content}]


def _mixed(found: str, wanted: str) -> RecordError:
    message = f"this record is written as {found}, but the first ones as {wanted}. Pass --as-chat, or split the file."
    return RecordError("another shape", message)


def _text(record: Record, source: Field) -> str:
    if isinstance(source, FormatString):
        return source.fill(record)
    value = required(record, source)
    return str(value) if type(value) is int else text_of(record, source)


def _turns(record: Record, source: Field, role: str, tools: Tools | None) -> list[Message]:
    if isinstance(source, str) and holds_messages(value := required(record, source)):
        return read_messages(value, source, tools)
    return [{"role": role, "content": _text(record, source)}]


def _history(written: Any) -> list[Message]:
    rounds = decoded(written, "'history'") if written else []
    if not isinstance(rounds, list) or not all(
        isinstance(one, list) and list(map(type, one)) == [str, str] for one in rounds
    ):
        raise RecordError("wrong type", "'history' is not a list of [question, answer] texts. Fix the record.")
    return [
        {"role": role, "content": text} for one in rounds for role, text in zip(("user", "assistant"), one, strict=True)
    ]


def _arguments(extras: Record) -> Mapping[str, Any] | None:
    arguments = decoded(extras.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(arguments, dict | None):
        raise wrong_type("'chat_template_kwargs'", arguments, "an object")
    if (thinks := truth_of(extras.get("enable_thinking"))) is None and "enable_thinking" in extras:
        raise wrong_type("'enable_thinking'", extras["enable_thinking"], "true or false")
    given = [("enable_thinking", thinks), *(arguments or {}).items()]
    return {key: value for key, value in given if value is not None} or None


def _share_prompt(prompt: list[Message], sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Sides that are whole chats hold the prompt themselves: it is the whole turns that they have in common."""
    if prompt and all(side and side[0]["role"] == "assistant" for side in sides):
        return (prompt[:-1] if prompt[-1:] == sides[0] else prompt), sides
    chosen, rejected = sides
    asked = [index + 1 for index, message in enumerate(chosen) if message["role"] == "user"]
    if asked and rejected and all(message["role"] in ("assistant", "tool") for message in rejected):
        # As in ms-swift, a bare rejected answer stands for all that follows the last question.
        return _before(prompt, chosen[: asked[-1]]) + chosen[: asked[-1]], [chosen[asked[-1] :], rejected]
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or any(side[shared]["role"] != "assistant" for side in sides):
        raise RecordError(
            "no prompt", "the two sides answer different turns. Fix the record, or name a --prompt-column."
        )
    return _before(prompt, chosen[:shared]) + chosen[:shared], [side[shared:] for side in sides]


def _before(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The part of a prompt column that whole chats beside it lack. Usually it only repeats their start."""
    contents = {message["content"].strip() for message in shared}
    lacking = list(itertools.takewhile(lambda message: message["content"].strip() not in contents, prompt))
    if lacking and (lacking[-1]["role"] == shared[0]["role"] or shared[0]["role"] == "system"):
        raise RecordError("two prompts", "both sides start with another prompt than the record's. Fix the record.")
    return lacking


def _chat(
    messages: list[Message], first_answer: int, tools: list[Any] | None, arguments: Mapping[str, Any] | None
) -> Chat:
    weights = {index: message["weight"] for index, message in enumerate(messages) if "weight" in message}
    for index in weights:
        messages[index] = {key: value for key, value in messages[index].items() if key != "weight"}
    return Chat(messages, first_answer, weights, tools, arguments)
