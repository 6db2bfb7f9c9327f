"""`--train-on each`: every answer once, after the prompt that the model would get for it at inference.

Many templates rewrite a turn once a later one follows: Qwen3's removes its reasoning. So each answer is rendered as
the last turn of the chat so far, and shares a later answer's text only if that text starts with all of its own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from varprep.encode.chat import Rendered, Template
from varprep.encode.chat.losses import END_OF_THOUGHT, START_OF_THOUGHT, holds, lost_from_turn
from varprep.encode.chat.message_form import Message

OWN_PROMPT = "generation prompt"
"""In `Rendered.lost`: an answer can't follow its generation prompt, so it stands as the template writes it."""

_OPENS = re.compile(rf"(?:{START_OF_THOUGHT.pattern})\s*\Z")
_CLOSES = re.compile(rf"(?:{END_OF_THOUGHT.pattern})\s*\Z")
_THOUGHT = re.compile(rf"(\s*(?:{START_OF_THOUGHT.pattern})?\s*)(.*(?:{END_OF_THOUGHT.pattern})\s*)(.*)", re.S)
_PROMPT_END = 64  # characters, enough for a tag and the white space after it


def render_each(
    template: Template,
    messages: list[Message],
    turns: Sequence[int],
    tools: list[Any] | None,
    arguments: Mapping[str, Any] | None,
) -> list[Rendered]:
    """The fewest texts that train the answers `turns`, in the chat's order. Their spans are only the trained ones."""
    texts: list[Rendered] = []
    for turn in reversed(turns):
        own = _as_last_turn(template, messages[: turn + 1], tools, arguments)
        needed = own.text[: own.spans[-1][2]] if own.spans else ""
        for place, later in enumerate(texts):
            if later.text.startswith(needed) and all(len(needed) <= start for _, start, _ in later.spans[:1]):
                texts[place] = Rendered(later.text, own.spans + later.spans, own.lost + later.lost)
                break
        else:
            texts.insert(0, own)
    return texts


def _as_last_turn(
    template: Template, messages: list[Message], tools: list[Any] | None, arguments: Mapping[str, Any] | None
) -> Rendered:
    turn, message = len(messages) - 1, messages[-1]
    text, spans, lost = template.render(messages, tools, arguments)
    spans = [span for span in spans if span[0] == turn]
    lost = tuple(kind for kind in lost if kind != "reasoning")  # that of earlier turns is trained in their own texts
    if not spans:
        return Rendered(text, [], lost)
    start = spans[0][1]
    prompt = template.prompt(messages[:-1], tools, arguments) if turn else text[:start]
    if text.startswith(prompt) and len(prompt) <= start:
        # White space stays with the header, as in the other modes, since it may be part of the header's last token.
        start = len(prompt) if text[len(prompt) : start].strip() else start
        prompt = text[:start]
    written = text[start:]
    answer = next(filter(lambda one: _follows(prompt, one), _with_thought(prompt, written, message)), None)
    if answer is None:
        lost += (OWN_PROMPT,) * (prompt != text[:start])
    else:
        shift, start, text = len(prompt) + len(answer) - len(text), len(prompt), prompt + answer
        spans = [(turn, low + shift if place else start, high + shift) for place, (_, low, high) in enumerate(spans)]
    if "reasoning" in lost_from_turn(text, message, start, len(text)):
        lost += ("reasoning",)
    return Rendered(text, spans, lost)


def _with_thought(prompt: str, answer: str, message: Message) -> list[str]:
    """The ways to write the answer, best first. DeepSeek-R1's template cuts the thought even from the last turn."""
    parts = _THOUGHT.fullmatch(message.get("content") or "")
    if not parts or holds(answer, parts[2], 0, len(answer)) or not answer.lstrip().startswith(parts[3].strip()):
        return [answer]
    opening = "" if _OPENS.search(prompt[-_PROMPT_END:]) else parts[1]
    return [opening + parts[2] + answer.lstrip(), answer]


def _follows(prompt: str, answer: str) -> bool:
    """Whether the answer closes a thought that the prompt opens, and has none if the prompt has closed one."""
    opened, closed = START_OF_THOUGHT.search(answer), END_OF_THOUGHT.search(answer)
    closes_first = closed is not None and (opened is None or closed.start() < opened.start())
    if _OPENS.search(prompt[-_PROMPT_END:]):
        return closes_first
    return not (closed and _CLOSES.search(prompt[-_PROMPT_END:]))
