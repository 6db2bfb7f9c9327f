"""Checks that what a message says reached the text."""

import json
import re
from typing import Any

from varprep.encode.chat.message_form import Message, reasoning_of

_WORD = re.compile(r"[0-9A-Za-z]+")
START_OF_THOUGHT = re.compile(r"<think>|<\|channel>thought|\[THINK\]")
END_OF_THOUGHT = re.compile(r"</think>|<channel\|>|\[/THINK\]")


def holds(text: str, said: str, start: int, end: int) -> bool:
    """Whether `said` is in text[start:end], as it is, trimmed, escaped or with other spacing."""
    if text.find(said.strip(), start, end) >= 0:
        return True
    for escape in (False, True):
        if text.find(json.dumps(said.strip(), ensure_ascii=escape)[1:-1], start, end) >= 0:
            return True
    words = _WORD.findall(said) or said.split()
    return _holds_in_order(text, words, start, end)


def _holds_in_order(text: str, parts: list[str], start: int, end: int) -> bool:
    for part in parts:
        start = text.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


def holds_tools(text: str, tools: list[Any], *, are_read: bool) -> bool:
    """Whether every tool is described in the text. If the template doesn't read them, a message may still do that."""
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        # A name alone proves less, since a call writes it too.
        description = str(function.get("description") or "").strip()
        if are_read:
            if not holds(text, description or str(function.get("name", "")), 0, len(text)):
                return False
        elif not description or description not in text:
            return False
    return True


def lost_from_turn(text: str, message: Message, start: int, end: int) -> list[str]:
    """The kinds of an assistant message's content that are not in text[start:end]."""
    lost = []
    content = message.get("content")
    if content and not holds(text, content, start, end):
        # Templates cut reasoning that is written inside the content.
        *thoughts, answer = END_OF_THOUGHT.split(content)
        if not holds(text, answer, start, end):
            lost.append("content")
        if thoughts and not holds(text, thoughts[0].rpartition("<think>")[2], start, end):
            lost.append("reasoning")
    reasoning = reasoning_of(message)
    if reasoning and not holds(text, str(reasoning), start, end):
        lost.append("reasoning")
    if calls := message.get("tool_calls"):
        names = [str(call.get("function", call).get("name", "")) for call in calls]
        if not _holds_in_order(text, names, start, end):
            lost.append("tool calls")
    return lost
