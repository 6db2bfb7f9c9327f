"""A record as a prompt with one answer, or with two for a pair: either as plain text or as a chat."""

import itertools
import re
from typing import Any, NamedTuple

from varprep.base.frozen import frozen
from varprep.encode import dialects
from varprep.encode.records.chats import IN_PROMPT, UNKNOWN, Chat, Message, same_message
from varprep.encode.records.field_values import Record, decode_json_string, required_field, text_of, value_of
from varprep.encode.records.format_strings import ColumnOrFormat, text_from
from varprep.encode.records.keys import as_written, is_blank, snake_case
from varprep.encode.records.messages import SETTING_COLUMNS, MessageReader, holds_messages
from varprep.encode.records.refusals import Refusal, ignore_remedy, prefill_refusal
from varprep.encode.records.shapes import RecordSchema
from varprep.encode.records.turns import with_whole_turns
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.records.unused_keys import Ignored, unused_keys_error
from varprep.errors import RecordError

_REQUEST_COLUMNS = SETTING_COLUMNS | dialects.SIGNS_OF_A_REQUEST
_ANSWER_HEADER = re.compile(r"(?:^|\n)(?:### ?)?(?:Assistant|ASSISTANT|Response):")
_NO_MESSAGES: tuple[list[Message], ...] = ([], [{"role": "assistant", "content": ""}])


class PromptAndAnswer(NamedTuple):
    prompt: str
    answer: str


def read_plain(record: Record, rule: ColumnRule) -> list[PromptAndAnswer]:
    """One side for each answer, or none if the record is empty."""
    schema = rule.schema
    if schema.is_written_as_chat(record):
        raise _mixed_shapes_error("messages", "text")
    answers = [text_from(record, source) for source in schema.answers]
    rule.check(record)
    if schema.first is not None:
        prompt = text_from(record, schema.first)
        is_empty = not any(map(str.strip, answers) if schema.kind == "supervised" else answers)
        return [] if is_empty else [PromptAndAnswer(prompt, answer) for answer in answers]
    chosen, rejected = answers
    ends = [header.end() for header in _ANSWER_HEADER.finditer(chosen)]
    end = next((end for end in reversed(ends) if rejected.startswith(chosen[:end])), None)
    if end is None:
        raise RecordError(
            "no prompt",
            "the two sides share no text that ends in a line starting 'Assistant:'. "
            "Name the prompt with --prompt-column.",
        )
    return [PromptAndAnswer(answer[:end], answer[end:]) for answer in answers]


@frozen
class ChatReader:
    rule: ColumnRule
    as_chat: bool
    system: str | None
    ignored: Ignored
    takes_images: bool = False

    def read(self, record: Record) -> list[Chat]:
        """The record as one chat for each of its answers: two for a pair, and none if the record is empty."""
        schema, reader = self.rule.schema, MessageReader(self.ignored, self.takes_images)
        if not self.as_chat and not schema.is_written_as_chat(record):
            for name in schema.needed:
                required_field(record, name)
            raise _mixed_shapes_error("text", "messages")
        others = self._other_columns(record, reader) if len(record) > 1 else None
        prompt = self._prompt(record, reader)
        if schema.is_only_a_chat and not (others or reader.system or self.system):  # the usual record
            return [] if prompt in _NO_MESSAGES else [Chat(prompt, reader.tools or None, reader.variables or None)]
        sources = schema.answers
        answers = [_turns(record, source, "assistant", schema, reader) for source in sources] if sources else []
        if others:
            self.rule.check(record, others, [prompt, answers, reader.system, reader.tools], answers or [prompt])
        if all(map(_NO_MESSAGES.__contains__, answers or [prompt])):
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
        elif answers and prompt and answers[0] and same_message(prompt[-1], answers[0][0]):
            prompt = prompt[:-1]
        elif answers and schema.is_log and prompt and answers[0] and _are_answers(prompt[-1], answers[0][0]):
            raise prefill_refusal(str(schema.answers[0]))
        if schema.kind != "supervised" and not all(answer and answer[0]["role"] == "assistant" for answer in answers):
            raise RecordError("no answer", "the judged answer is not the assistant's turn. Fix or remove the record.")
        if reader.system or self.system:
            prompt = self._with_system(prompt, reader.system)
        tools, variables = reader.tools or None, reader.variables or None
        if not answers:
            return [Chat(prompt, tools, variables)]
        # The earlier answers of a chat, a request and Alpaca's history are trained. A prompt's are not.
        if schema.kind != "supervised" or schema.shape == "prompt-completion":
            prompt = [one | {IN_PROMPT: True} if one["role"] == "assistant" else one for one in prompt]
        return [Chat(_with_answer(prompt, answer), tools, variables) for answer in answers]

    def _other_columns(self, record: Record, reader: MessageReader) -> Record:
        """Has the reader take the system prompt, the tools and the variables. Gives the columns that remain."""
        others = self.rule.unread(record)
        if _REQUEST_COLUMNS.isdisjoint(map(snake_case, others)):
            return others
        return {as_written(key): value for key, value in reader.settings(others).items()}

    def _prompt(self, record: Record, reader: MessageReader) -> list[Message]:
        schema = self.rule.schema
        if schema.first is None:
            return []
        if schema.form == "prompt-completion":
            return _turns(record, schema.first, "user", schema, reader)
        name = str(schema.first)
        if schema.form != "alpaca":
            return reader.read(required_field(record, name), name)
        parts = [text_of(record, name)]
        if name != "input" and not is_blank(value_of(record, "input")):
            parts.append(text_from(record, "input"))
        history = _history(value_of(record, "history"), reader)
        return [*history, {"role": "user", "content": "\n".join(filter(None, parts))}]

    def _with_system(self, prompt: list[Message], own: Message | None) -> list[Message]:
        """`own` is the record's system prompt, if that stands outside its messages."""
        if not prompt or prompt[0]["role"] not in ("system", "developer"):
            return [own or {"role": "system", "content": self.system}, *prompt]
        if not own or own["content"].strip() in prompt[0]["content"]:
            return prompt
        if not prompt[0]["content"].strip():
            return [prompt[0] | {"content": own["content"]}, *prompt[1:]]
        if prompt[0]["role"] == "developer":
            return [own, *prompt]
        cause = "the 'system' column differs from the chat's own system message"
        raise Refusal(
            "two prompts", cause, "join them with --map", ignore_remedy(["system"], "to leave the column out")
        )


def _are_answers(*messages: Message) -> bool:
    return all(message["role"] == "assistant" for message in messages)


def _with_answer(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer's column may start with the results of calls that end the prompt."""
    return with_whole_turns(prompt + answer) if answer and answer[0]["role"] == "tool" else prompt + answer


def _mixed_shapes_error(found: str, wanted: str) -> RecordError:
    message = f"this record is written as {found}, but the first ones as {wanted}. Pass --as-chat, or split the file."
    return RecordError("another shape", message)


def _turns(
    record: Record, source: ColumnOrFormat, role: str, schema: RecordSchema, reader: MessageReader
) -> list[Message]:
    if isinstance(source, str) and schema.has_messages(record, source):
        return reader.read_column(required_field(record, source), source, is_answer=role == "assistant")
    return [{"role": role, "content": text_from(record, source)}]


def _history(given: Any, reader: MessageReader) -> list[Message]:
    if is_blank(given):
        return []
    if holds_messages(given):
        return reader.read(given, "history")
    rounds = decode_json_string(given, "'history'")
    if not isinstance(rounds, list) or not all(
        isinstance(one, list) and list(map(type, one)) == [str, str] for one in rounds
    ):
        raise RecordError("wrong type", "'history' is not a list of [question, answer] texts. Fix the record.")
    return [
        {"role": role, "content": text} for one in rounds for role, text in zip(("user", "assistant"), one, strict=True)
    ]


def _share_prompt(prompt: list[Message], sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Sides that are whole chats hold the prompt themselves: it is the whole turns that they have in common."""
    if prompt and all(side and side[0]["role"] == "assistant" for side in sides):
        ends_in_chosen = len(sides[0]) == 1 and same_message(prompt[-1], sides[0][0])
        return (prompt[:-1] if ends_in_chosen else prompt), sides
    chosen, rejected = sides
    asked = [index + 1 for index, message in enumerate(chosen) if message["role"] == "user"]
    if asked and rejected and all(message["role"] in ("assistant", "tool") for message in rejected):
        # As in ms-swift, a bare rejected answer stands for all that follows the last question.
        return _prompt_missing_from_sides(prompt, chosen[: asked[-1]]) + chosen[: asked[-1]], [
            chosen[asked[-1] :],
            rejected,
        ]
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and same_message(chosen[shared], rejected[shared]):
        shared += 1
    if all(len(side) > shared for side in sides):
        one, other = (side[shared].get(UNKNOWN, {}) for side in sides)
        differing = [key for key in one | other if one.get(key) != other.get(key)]
        if (
            differing
            and shared < min(len(chosen), len(rejected)) - 1
            and chosen[shared]["content"] == rejected[shared]["content"]
        ):
            raise unused_keys_error("the prompt of one side", differing)
    if not shared or any(side[shared]["role"] != "assistant" for side in sides):
        raise RecordError(
            "no prompt", "the two sides answer different turns. Fix the record, or name a --prompt-column."
        )
    return _prompt_missing_from_sides(prompt, chosen[:shared]) + chosen[:shared], [side[shared:] for side in sides]


def _prompt_missing_from_sides(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The part of a prompt column that whole chats beside it lack. Usually it only repeats their start."""
    contents = {message["content"].strip() for message in shared}
    lacking = list(itertools.takewhile(lambda message: message["content"].strip() not in contents, prompt))
    is_lost = any(
        message["content"].strip() not in contents
        for message in prompt[len(lacking) :]
        if message["role"] != "assistant"
    )
    if is_lost or (lacking and (lacking[-1]["role"] == shared[0]["role"] or shared[0]["role"] == "system")):
        raise RecordError(
            "two prompts", "both sides hold another prompt than the record's own column. --ignore that column."
        )
    return lacking
