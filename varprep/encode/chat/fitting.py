"""Puts a chat as one template wants it, and refuses what that template has no place for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from varprep.encode.chat.habits import THINKING_VARIABLES, Habits
from varprep.encode.chat.losses import VARIABLE, Loss, refusal
from varprep.encode.records.chats import (
    CUT_OFF,
    DATE,
    IN_PROMPT,
    METADATA,
    PARTS,
    ROLES,
    UNKNOWN,
    WEIGHT,
    Chat,
    Message,
    Tools,
)
from varprep.encode.records.keys import is_blank, snake_case
from varprep.encode.records.refusals import Refusal, Remedy, ignore_remedy
from varprep.encode.records.tools import read_tools
from varprep.encode.records.unused_keys import Ignored, unused_keys_error
from varprep.errors import RecordError

_STAND_INS = {"developer": "system", "ipython": "tool", "environment": "tool"}
"""For a template that doesn't know these roles."""
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)|((?:(?!<think>).)*?)\n</think>(\n.*)", re.S)
"""The opening tag is missing where the prompt supplied it."""
_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*(?=<tool_response>|\Z)", re.S)


class Marks(NamedTuple):
    """What the record says about the training of one message."""

    weight: float | None = None
    is_in_prompt: bool = False
    cut_off: tuple[str, Any] | None = None


def fit_to_template(chat: Chat, habits: Habits, ignored: Ignored) -> tuple[Chat, dict[int, Marks]]:
    """The chat with only what the template is to see, and the marks of the messages that have some."""
    messages: list[Message] = []
    marks: dict[int, Marks] = {}
    tools = chat.tools
    for number, given in enumerate(chat.messages):
        message = dict(given)
        own = Marks(message.pop(WEIGHT, None), message.pop(IN_PROMPT, False), message.pop(CUT_OFF, None))
        for key, value in message.pop(METADATA, {}).items():
            if key in habits.words and not key.startswith("_"):
                message.setdefault(key, value)
        if UNKNOWN in message:
            tools = _fit_unknown_keys(message, number, tools, habits, ignored)
            if message["role"] == "system" and len(message) == 2 and not message["content"]:
                continue
        role = message["role"]
        if role == "developer" and not habits.writes_both_instructions and _follows_system(message, messages):
            messages[0]["content"] = "\n\n".join(filter(None, [messages[0]["content"], message["content"]]))
            continue
        if role not in habits.words:
            message["role"] = role = _STAND_INS.get(role, role)
        if role == "assistant":
            _fit_reasoning(message, habits, ignored)
            if habits.cuts_at_think_tag and _mentions_closing_tag(message):
                raise RecordError(
                    "stray tag",
                    f"message {number + 1} has </think> within its answer, where the chat template would cut it. "
                    "If the tag ends reasoning, put <think> before that; otherwise reword or remove the record.",
                )
        if own != Marks():
            marks[len(messages)] = own
        messages += _unwrap_results(message) if role == "tool" and habits.wraps_results else [message]
    return Chat(messages, tools, chat.variables), marks


def _follows_system(message: Message, before: list[Message]) -> bool:
    """Whether only a system message comes before it, and both are nothing but text."""
    return (
        len(before) == 1 and before[0]["role"] == "system" and before[0].keys() | message.keys() == {"role", "content"}
    )


def check_roles(messages: list[Message], habits: Habits) -> None:
    for message in messages:
        if (role := message["role"]) not in ROLES and role not in habits.words:
            raise Refusal(
                "unknown role",
                f"neither varprep nor the chat template knows the role {role[:40]!r}, so it may be an answer",
                "rename it with --map",
                Remedy({"train_on": "all"}, "to train every token"),
                ignore_remedy([role], "to leave out its messages"),
            )


def check_variables(variables: Mapping[str, Any], habits: Habits) -> None:
    for name, value in variables.items():
        if name not in habits.variables and name not in THINKING_VARIABLES and name != DATE and not is_blank(value):
            raise refusal(Loss(-1, VARIABLE, name), [])


def _fit_unknown_keys(
    message: Message, number: int, tools: Tools | None, habits: Habits, ignored: Ignored
) -> Tools | None:
    """Leave on the message the keys that the template may write. Gives the chat's tools, which may stand there too."""
    unknown = dict(message.pop(UNKNOWN))
    for key in [key for key in unknown if key not in habits.words and snake_case(key) in ("tools", "functions")]:
        own = read_tools(unknown[key], ignored)
        if not tools or not own or own == tools:
            tools = tools or own or None
            del unknown[key]
    if "tools" in ignored:
        unknown.pop("functions", None)
    if unused := [key for key in unknown if key not in habits.words]:
        raise unused_keys_error(f"message {number + 1}", unused)
    if unknown:
        message[UNKNOWN] = unknown
    return tools


def _fit_reasoning(message: Message, habits: Habits, ignored: Ignored) -> None:
    """Reasoning goes where the template looks for it: under its own key, or between tags in the content."""
    content, is_ignored = message["content"], "reasoning" in ignored
    match = _THOUGHT.fullmatch(content) if "</think>" in content else None
    if match and (habits.writes_reasoning or is_ignored):
        thought, answer = (match[1], match[2]) if match[1] is not None else (match[3], match[4])
        thoughts = [message.pop("reasoning_content", "").strip("\n"), thought.strip("\n")]
        if not is_ignored and (reasoning := "\n\n".join(dict.fromkeys(filter(str.strip, thoughts)))):
            message["reasoning_content"] = reasoning
        message["content"] = answer.lstrip()
        message.pop(PARTS, None)
    elif "reasoning_content" in message and not habits.writes_reasoning and habits.knows_think_tags and not match:
        message["content"] = f"<think>\n{message.pop('reasoning_content').strip()}\n</think>\n\n{content}"
        message.pop(PARTS, None)


def _mentions_closing_tag(message: Message) -> bool:
    """Templates look for the tag only in a message that has no reasoning under its own key."""
    content = message["content"]
    if "</think>" not in content or "reasoning_content" in message:
        return False
    match = _THOUGHT.fullmatch(content)
    return not match or content.count("</think>") > 1


def has_reasoning(message: Message) -> bool:
    if "reasoning_content" in message:
        return True
    match = _THOUGHT.fullmatch(message["content"]) if "</think>" in message["content"] else None
    return bool(match and (match[1] or match[3] or "").strip())


def _unwrap_results(message: Message) -> Iterator[Message]:
    """Hermes data writes the tags around its results itself, and several results in one message."""
    content, results, end = message["content"], [], 0
    while match := _RESULT.match(content, end):
        results.append(match[1])
        end = match.end()
    if not results or end < len(content):
        yield message
    else:
        yield from ({key: one for key, one in message.items() if key != PARTS} | {"content": text} for text in results)
