"""Finds each message in a chat's rendered text. All that is no message is the template's, and so are the tools."""

import bisect
from collections.abc import Iterator
from typing import Any

from varprep.encode.chat.losses import find_said
from varprep.encode.records.chats import PARTS, UNKNOWN, Chat, Message
from varprep.encode.records.keys import texts_in
from varprep.encode.records.unused_keys import count_words
from varprep.model.segments import Role

_USER, _SYSTEM, _HEADER, _ANSWER = (int(role) for role in (Role.USER, Role.SYSTEM, Role.HEADER, Role.ANSWER))
_ROLES = {"user": _USER, "tool": int(Role.RESULT), "system": _SYSTEM, "developer": _SYSTEM}
_EXCHANGE = bytes([_USER, _HEADER, _ANSWER])

_SHORT = 24  # characters, which the markup could hold by chance
_TRIES = 8

_Part = tuple[int, int, int]
"""A start, an end and a role."""


def find_roles(
    text: str, answers: list[tuple[int, int, int]], chat: Chat, count: int, header: str
) -> tuple[list[int], bytearray]:
    """The start and the end of each message, header and answer in `text`, in order, and the role of each.

    `answers` are as in `Rendered.spans`. The text holds the first `count` messages, which `losses.py` has checked.
    """
    messages = chat.messages
    cuts: list[int] = []
    roles = bytearray()
    moved: list[tuple[str, int]] = []
    position = waiting = 0  # the messages before `waiting` have been placed in text[:position]
    for index, start, end in answers:
        # The header takes in a thought that the prompt opens, or that the template doesn't train.
        if (opening := text.rfind(header, position, start)) < 0:
            opening = start
        # Most turns are one question and its answer, and need no more than this.
        if index == waiting + 1 and len(message := messages[waiting]) == 2 and message["role"] == "user":
            said = message["content"]
            if len(said) >= _SHORT and (at := text.rfind(said, position, opening)) >= 0:
                cuts += (at, at + len(said), opening, start, start, end)
                roles += _EXCHANGE
                position, waiting = end, index + 1
                continue
        # A turn that has the results of its calls inside it comes twice.
        stop = index if index >= waiting else _after_results(messages, waiting)
        parts = _between(text, messages[waiting:stop], position, opening, moved)
        for low, high, role in (*parts, (opening, start, _HEADER), (start, end, _ANSWER)):
            cuts += (low, high)
            roles.append(role)
        position, waiting = end, max(stop, index + 1)
    if waiting < count:
        for low, high, role in _between(text, messages[waiting:count], position, len(text), moved):
            cuts += (low, high)
            roles.append(role)
    if chat.variables:
        moved += [(said, _SYSTEM) for said in texts_in(dict(chat.variables)) if count_words(said) > 2]
    if chat.tools and len(answers) > 1 and (name := _tool_name(chat.tools[0])) not in text[: answers[0][1]]:
        moved.append((name, _SYSTEM))  # the template has the tools in a later turn, which a window must keep
    for said, role in moved:
        _insert(text, said, role, cuts, roles)
    return cuts, roles


def _tool_name(tool: Any) -> str:
    return str(tool.get("function", tool).get("name", ""))


def _after_results(messages: list[Message], first: int) -> int:
    return next((at for at in range(first, len(messages)) if messages[at]["role"] != "tool"), len(messages))


def _between(text: str, messages: list[Message], low: int, high: int, moved: list[tuple[str, int]]) -> list[_Part]:
    """Where these messages are in text[low:high]. What may be elsewhere is added to `moved`.

    They are found from the last one back, since the tools and the system prompt before them may hold the same words.
    """
    parts = []
    for message in reversed(messages):
        role = _ROLES.get(message["role"], int(Role.PROMPT))
        if UNKNOWN in message:
            moved += [(said, role) for said in texts_in(message[UNKNOWN])]
        for said in _said_backwards(message):
            if span := _find_last(text, said, low, high):
                parts.append((*span, role))
                high = span[0]
            elif message["role"] != "assistant":  # whose reasoning a prompt may well lack
                moved.append((said, role))
    return parts[::-1]


def _said_backwards(message: Message) -> Iterator[str]:
    if "tool_calls" in message:
        for call in reversed(message["tool_calls"]):
            yield from texts_in(call["function"]["arguments"])
    if PARTS in message:
        yield from texts_in([part["text"] for part in message[PARTS] if "text" in part])
    elif said := message["content"].strip():
        yield said
    if "reasoning_content" in message:
        yield message["reasoning_content"].strip()


def _find_last(text: str, said: str, low: int, high: int) -> tuple[int, int] | None:
    """Of a short text, the last place where it is no part of a longer word or of a tag such as <|im_end|>."""
    last = at = text.rfind(said, low, high)
    if last < 0:
        return find_said(text, said, low, high)
    for _ in range(_TRIES if len(said) < _SHORT else 0):
        neighbours = text[at - 1 : at] + text[at + len(said) : at + len(said) + 1]
        if not any(one.isalnum() or one in "_|" for one in neighbours):
            return at, at + len(said)
        if (at := text.rfind(said, low, at + len(said) - 1)) < 0:
            break
    return last, last + len(said)


def _insert(text: str, said: str, role: int, cuts: list[int], roles: bytearray) -> None:
    """Add `said` where it first stands outside all parts. Some templates put the system prompt in the last turn."""
    for low, high in zip([0, *cuts[1::2]], [*cuts[0::2], len(text)], strict=True):
        if 2 * (high - low) >= len(said) and (span := find_said(text, said, low, high)):
            place = bisect.bisect_right(cuts, span[0]) // 2
            cuts[2 * place : 2 * place] = span
            roles.insert(place, role)
            return
