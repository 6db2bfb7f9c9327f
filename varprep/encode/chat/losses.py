"""Checks that what a message says reached the text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from varprep.encode.records.chats import UNKNOWN, Message
from varprep.encode.records.keys import texts_in
from varprep.encode.records.refusals import Refusal, Remedy, ignore_remedy, quote_names
from varprep.encode.records.tools import FUNCTION_KEYS
from varprep.encode.records.unused_keys import count_words, unused_keys_error
from varprep.errors import RecordError

START_OF_THOUGHT = re.compile(r"<think>|<\|channel>thought|\[THINK\]")
END_OF_THOUGHT = re.compile(r"</think>|<channel\|>|\[/THINK\]")

CONTENT, REASONING, CALLS, TOOLS, KEY, VARIABLE = "content", "reasoning", "tool calls", "tools", "key", "variable"

_WORD = re.compile(r"[^\W_]+")
_GAP = 40  # characters of markup that a template may put between two words
_STARTS_TRIED = 50


class Loss(NamedTuple):
    """Something that the template left out."""

    message: int
    """The message's index, or -1 for what belongs to the whole chat."""
    kind: str
    key: str = ""


def holds(text: str, said: str, start: int, end: int) -> bool:
    """Whether `said` is in text[start:end], as it is, trimmed, escaped or with other spacing."""
    said = said.strip()
    return text.find(said, start, end) >= 0 or find_said(text, said, start, end) is not None


def find_said(text: str, said: str, start: int, end: int) -> tuple[int, int] | None:
    """Where `holds` first finds `said`, which is trimmed."""
    if (at := text.find(said, start, end)) >= 0:
        return at, at + len(said)
    for escaped in (json.dumps(said, ensure_ascii=escape)[1:-1] for escape in (False, True)):
        if (at := text.find(escaped, start, end)) >= 0:
            return at, at + len(escaped)
    words = list(_WORD.finditer(said)) or list(re.finditer(r"\S+", said))
    for _ in range(_STARTS_TRIED):
        if (start := text.find(words[0][0], start, end)) < 0:
            return None
        if stop := _end_of_words(text, words, start, end):
            return start, stop
        start += 1
    return None


def _end_of_words(text: str, words: list[re.Match[str]], start: int, end: int) -> int | None:
    """Where the words end, if they stand close together from `start` on."""
    before = words[0].start()
    for word in words:
        # An escape makes up to twelve characters of one.
        reach = start + _GAP + 12 * (word.start() - before) + len(word[0])
        if (at := text.find(word[0], start, min(reach, end))) < 0:
            return None
        start, before = at + len(word[0]), word.end()
    return start


def _holds_all(text: str, value: Any, start: int, end: int) -> bool:
    return all(holds(text, said, start, end) for said in texts_in(value))


def lost_from_tools(text: str, tools: list[Any], *, are_read: bool) -> Iterator[Loss]:
    """Every tool must be described in the text. If the template doesn't read them, a message may still do that."""
    for tool in tools:
        function = tool.get("function")
        if not isinstance(function, dict):
            if not are_read or not _holds_all(text, [*tool.keys() - {"type"}, tool], 0, len(text)):
                yield Loss(-1, TOOLS)
            continue
        # A name alone proves less, since a call writes it too.
        description, schema = function.get("description"), function.get("parameters")
        properties = schema.get("properties") if isinstance(schema, dict) else None
        said = [function.get("name"), description, *(properties if isinstance(properties, dict) else ())]
        if not (are_read or description) or not _holds_all(text, said, 0, len(text)):
            yield Loss(-1, TOOLS)
        for key in function.keys() - FUNCTION_KEYS:
            if not _holds_all(text, function[key], 0, len(text)):
                yield Loss(-1, KEY, key)


def lost_variable(text: str, value: Any) -> bool:
    """A variable that holds sentences is there to be written. A word or a number may only choose what is."""
    return any(count_words(said) > 2 and not holds(text, said, 0, len(text)) for said in texts_in(value))


def lost_keys(text: str, message: Message, index: int, start: int, end: int) -> list[Loss]:
    """The keys that no dialect knows, and whose text is not in text[start:end]."""
    unknown = message.get(UNKNOWN, {})
    return [Loss(index, KEY, key) for key, value in unknown.items() if not _holds_all(text, value, start, end)]


def lost_from_turn(text: str, message: Message, index: int, start: int, end: int) -> list[Loss]:
    """What an assistant message says that is not in text[start:end]."""
    lost = lost_keys(text, message, index, start, end)
    content = message.get("content") or ""
    if content and not holds(text, content, start, end):
        # Templates cut reasoning that is written inside the content.
        *thoughts, answer = END_OF_THOUGHT.split(content)
        if not holds(text, answer, start, end):
            lost.append(Loss(index, CONTENT))
        if not all(holds(text, part, start, end) for one in thoughts for part in START_OF_THOUGHT.split(one)):
            lost.append(Loss(index, REASONING))
    reasoning = message.get("reasoning_content") or ""
    if reasoning and not holds(text, reasoning, start, end):
        lost.append(Loss(index, REASONING))
    if "tool_calls" in message:
        dropped = {loss.kind for loss in lost}
        prose = ("" if CONTENT in dropped else content) + " " + ("" if REASONING in dropped else reasoning)
        if not _holds_calls(text, message["tool_calls"], prose, start, end):
            lost.append(Loss(index, CALLS))
    return lost


def _holds_calls(text: str, calls: list[Any], prose: str, start: int, end: int) -> bool:
    """`prose` is the turn's other text, which may well mention the tool."""
    functions = [call["function"] for call in calls]
    names = [function["name"] for function in functions]
    if any(text.count(name, start, end) < names.count(name) + prose.count(name) for name in set(names)):
        return False
    return all(_holds_all(text, [*one["arguments"], one["arguments"]], start, end) for one in functions)


def refusal(loss: Loss, messages: list[Message], *, could_train_each: bool = False) -> RecordError:
    """With `could_train_each`, the loss may come only of the template's rewriting of earlier turns."""
    if loss.kind == KEY:
        return unused_keys_error("a tool" if loss.message < 0 else f"message {loss.message + 1}", [loss.key])
    what, name = "the tools", "tools"
    if loss.kind == VARIABLE:
        what, name = f"the variable {quote_names([loss.key])}", loss.key
    elif loss.kind == REASONING:
        what, name = f"the reasoning of message {loss.message + 1}", "reasoning"
    elif loss.kind == CALLS:
        what, name = f"tool calls of message {loss.message + 1}", ""
    elif loss.kind == CONTENT:
        role = messages[loss.message]["role"]
        what = f"the {'tool result' if role == 'tool' else role[:40] + ' text'} of message {loss.message + 1}"
        name = ""
    ways_out: list[str | Remedy] = ["pass a --chat-template that writes such parts"]
    if could_train_each:
        ways_out = [Remedy({"train_on": "each"}, "to train every answer as the last turn")]
    if name:
        ways_out.append(ignore_remedy([name]))
    return Refusal(f"{loss.kind} left out by the chat template", f"the chat template leaves out {what}", *ways_out)
