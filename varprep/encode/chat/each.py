"""Every answer once, after the prompt that the model would get for it at inference.

Many templates rewrite a turn once a later one follows: Qwen3's removes its reasoning. The sure way is to render each
answer as the last turn of the chat so far, and to let it share a later answer's text only if that starts with all of
its own. But that takes time in the square of the turns. So it is done on a short sample chat with the same kinds of
turn. Answers that share a text there share one in the record too, as long as that text holds all that they say.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from varprep.encode.chat import Template
from varprep.encode.chat.fitting import has_reasoning
from varprep.encode.chat.losses import (
    CONTENT,
    END_OF_THOUGHT,
    REASONING,
    START_OF_THOUGHT,
    Loss,
    holds,
    lost_from_turn,
    refusal,
)
from varprep.encode.chat.samples import TOOLS, sample
from varprep.encode.records.chats import Chat, Message
from varprep.encode.records.refusals import Refusal, Remedy, ignore_remedy
from varprep.errors import RecordError

Variables = Mapping[str, Any] | None

_OPENS = re.compile(rf"(?:{START_OF_THOUGHT.pattern})\s*\Z")
_CLOSES = re.compile(rf"(?:{END_OF_THOUGHT.pattern})\s*\Z")
_THOUGHT = re.compile(rf"(\s*(?:{START_OF_THOUGHT.pattern})?\s*)(.*(?:{END_OF_THOUGHT.pattern})\s*)(.*)", re.S)
_PROMPT_END = 64  # characters, enough for a tag and the white space after it
_SHORT_CHAT = 32  # messages
_NEIGHBOURS = 4  # the later examples that one may be the start of
_REPEATS = 3  # a sample has one kind of exchange, in one kind of place, fewer times than this


class Example(NamedTuple):
    text: str
    spans: list[tuple[int, int, int]]
    """Those of all its answers, as in `Rendered`."""
    turns: Sequence[int]
    """The answers that it trains."""
    end: int
    """How many of the chat's messages it holds."""


def kinds_of(messages: list[Message]) -> tuple[str, ...]:
    """Each message as `samples.sample` names it."""
    return tuple(map(_kind, messages))


def _kind(message: Message) -> str:
    role = message["role"]
    if role != "assistant":
        return str(role) if role in ("system", "developer", "user") else "tool"
    if "tool_calls" not in message:
        return "reasoned" if "reasoning_content" in message else "thought" if has_reasoning(message) else role
    parts = ["reasoned"] if has_reasoning(message) else []
    if message["content"].strip():
        parts.append("said")
    return "+".join([*parts, "calls" if len(message["tool_calls"]) > 1 else "call"])


def thinking_variables(template: Template, variables: Variables, thinks: bool) -> Variables:
    """The variables for an answer with or without reasoning, unless the user or the record has set the switch."""
    habits = template.habits
    if habits.switch is None or (variables and not habits.switches.isdisjoint(variables)):
        return variables
    return {**habits.switch[thinks], **variables} if variables else habits.switch[thinks]


def render_each(template: Template, chat: Chat, kinds: tuple[str, ...], turns: tuple[int, ...]) -> list[Example]:
    """The examples that train the answers `turns`, in the chat's order. Raises RecordError if anything is lost."""
    switch = template.habits.switch
    if switch is None or (chat.variables and not template.habits.switches.isdisjoint(chat.variables)):
        examples = _render_group(template, chat, kinds, turns, turns)
    else:
        examples = []
        for thinks in (False, True):
            if group := tuple([turn for turn in turns if kinds[turn].startswith(("reasoned", "thought")) == thinks]):
                own = Chat(chat.messages, chat.tools, thinking_variables(template, chat.variables, thinks))
                examples += _render_group(template, own, kinds, group, turns)
    return examples if len(examples) == 1 else _fewest(examples)


def _render_group(
    template: Template, chat: Chat, kinds: tuple[str, ...], turns: tuple[int, ...], trained: tuple[int, ...]
) -> list[Example]:
    """`turns` are those of the `trained` answers that have the chat's variables."""
    if turns[-1] == trained[-1] and (whole := _render_whole_chat(template, chat, kinds, turns, trained)):
        return [whole]
    examples: list[Example] = []
    waiting = list(turns)
    while waiting:
        last = waiting[-1]
        so_far = Chat(chat.messages[: last + 1], chat.tools, chat.variables)
        question = _last_question(kinds, last)
        # All the answers so far, or else those since the user last spoke, or else this one.
        groups = dict.fromkeys([tuple(waiting), tuple(turn for turn in waiting if turn >= question), (last,)])
        found = (_render_whole_chat(template, so_far, kinds[: last + 1], group, trained) for group in groups)
        own = next(filter(None, found), None) or _alone(template, so_far, trained)
        del waiting[-len(own.turns) :]
        examples.append(own)
    return examples


def _last_question(kinds: tuple[str, ...], turn: int) -> int:
    return next((index for index in range(turn, -1, -1) if kinds[index] == "user"), 0)


def _fewest(examples: list[Example]) -> list[Example]:
    """In the chat's order, and without those that are the start of a later one, which trains their answers instead."""
    kept: list[Example] = []
    for example in sorted(examples, key=lambda example: -example.turns[-1]):
        for place in reversed(range(max(len(kept) - _NEIGHBOURS, 0), len(kept))):
            if both := _merge_examples(example, kept[place]):
                kept[place] = both
                break
        else:
            kept.append(example)
    return kept[::-1]


def _merge_examples(earlier: Example, later: Example) -> Example | None:
    own = [span for span in earlier.spans if span[0] in earlier.turns]
    if not own or not later.text.startswith(earlier.text[: own[-1][2]]):
        return None
    spans = sorted(own + [span for span in later.spans if span[0] not in earlier.turns])
    if any(before[2] > after[1] for before, after in itertools.pairwise(spans)):
        return None
    return Example(later.text, spans, sorted([*earlier.turns, *later.turns]), later.end)


def _render_whole_chat(
    template: Template, chat: Chat, kinds: tuple[str, ...], turns: tuple[int, ...], trained: tuple[int, ...]
) -> Example | None:
    """The chat as the template writes it, if there each of `turns` stands after its own prompt and has lost nothing."""
    variables = _Hashable(chat.variables) if chat.variables else None
    if len(kinds) <= _SHORT_CHAT:
        is_shared = _shares_in_short_chat(template, kinds, turns, chat.tools is not None, variables)
    else:
        is_shared = _shares_in_sample(template, *_shorten_chat(kinds, turns), chat.tools is not None, variables)
    if not is_shared:
        return None
    text, spans, lost = template.render(*chat)
    if lost and any(_matters(loss, chat.messages, turns, trained) for loss in lost):
        return None
    # The template is rewriting this chat, so the sample's word is not taken for the last answer.
    if lost and turns[-1] and not text.startswith(template.prompt(chat.messages[: turns[-1]], *chat[1:])):
        return None
    return Example(text, spans, turns, len(chat.messages))


def _matters(loss: Loss, messages: list[Message], turns: Sequence[int], trained: Sequence[int]) -> bool:
    """Whether the example that trains `turns` must have it: a message must be in that of the next trained answer."""
    if loss.message < 0 or loss.message in turns:
        return True
    if messages[loss.message]["role"] == "assistant":
        # A prompt at inference lacks what the template takes for an earlier turn's reasoning.
        is_thought = loss.kind == REASONING or (loss.kind == CONTENT and "tool_calls" in messages[loss.message])
        if is_thought or loss.message in trained:
            return False
    return next((turn for turn in trained if turn > loss.message), trained[-1]) in turns


class _Hashable:
    """A record's variables as the key of a cache."""

    __slots__ = ("shown", "variables")

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables, self.shown = variables, repr(variables)

    def __hash__(self) -> int:
        return hash(self.shown)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashable) and self.shown == other.shown


@functools.lru_cache(maxsize=4096)
def _shares_in_short_chat(
    template: Template, kinds: tuple[str, ...], turns: tuple[int, ...], has_tools: bool, variables: _Hashable | None
) -> bool:
    return _shares_in_sample(template, *_shorten_chat(kinds, turns), has_tools, variables)


def _shorten_chat(kinds: tuple[str, ...], turns: tuple[int, ...]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The kinds and the trained turns of a chat with each kind of exchange only a few times. An exchange is an answer
    and the messages up to the next one."""
    starts = [index for index, kind in enumerate(kinds) if kind not in ("system", "developer", "user", "tool")]
    chosen, seen = set(turns), Counter[object]()
    question = _last_question(kinds, turns[-1])
    before: tuple[str, ...] = ()
    short, short_turns = list(kinds[: starts[0]]), []
    for start, end in zip(starts, [*starts[1:], len(kinds)], strict=True):
        following = kinds[start + 1 : end]
        exchange = (kinds[start], *(kind for at, kind in enumerate(following) if at < 2 or following[at - 1] != kind))
        seen[place := (before, exchange, start in chosen, start > question)] += 1
        before = exchange
        if seen[place] < _REPEATS or start >= turns[-1]:
            if start in chosen:
                short_turns.append(len(short))
            short += exchange
    return tuple(short), tuple(short_turns)


@functools.lru_cache(maxsize=4096)
def _shares_in_sample(
    template: Template, kinds: tuple[str, ...], turns: tuple[int, ...], has_tools: bool, variables: _Hashable | None
) -> bool:
    messages = [{"content": ""} | message for message in sample(" ".join(kinds))]
    rest = TOOLS if has_tools else None, variables.variables if variables else None
    try:
        text, spans, _ = template.render(messages, *rest)
        for turn in turns:
            own, _ = _as_last_turn(template, Chat(messages[: turn + 1], *rest))
            if [span for span in own.spans if span[0] == turn] != [span for span in spans if span[0] == turn]:
                return False
            if own.spans and not text.startswith(own.text[: own.spans[-1][2]]):
                return False
    except RecordError:
        return False
    return True


def _alone(template: Template, chat: Chat, trained: Sequence[int]) -> Example:
    example, lost = _as_last_turn(template, chat)
    for loss in sorted(lost, key=lambda loss: loss.message < 0):
        if _matters(loss, chat.messages, example.turns, trained):
            raise refusal(loss, chat.messages)
    return example


def _as_last_turn(template: Template, chat: Chat) -> tuple[Example, Sequence[Loss]]:
    """The chat's last answer after its generation prompt. Raises RecordError if it can't stand there."""
    turn, message = len(chat.messages) - 1, chat.messages[-1]
    text, spans, lost = template.render(*chat)
    own = [span for span in spans if span[0] == turn]
    if not own:
        return Example(text, spans, (turn,), turn + 1), lost
    start = own[0][1]
    prompt = template.prompt(chat.messages[:-1], chat.tools, chat.variables) if turn else text[:start]
    if text.startswith(prompt):
        # The model writes all that follows the prompt. White space stays with the header, though, since it may be
        # part of the header's last token.
        if len(prompt) > start or (text[len(prompt) : start].strip() and template.habits.prompts_every_answer):
            start = len(prompt)
        prompt = text[:start]
    answer = next((one for one in _with_thought(prompt, text[start:], message) if _follows(prompt, one)), None)
    if answer is None:
        raise _other_prompt(turn, has_reasoning(message), bool(_OPENS.search(prompt[-_PROMPT_END:])))
    if prompt + answer == text and start == own[0][1]:
        return Example(text, spans, (turn,), turn + 1), lost
    shift = len(prompt) + len(answer) - len(text)
    earlier = [span for span in spans if span[0] < turn and prompt.startswith(text[: span[2]])]
    own = [(turn, low + shift if place else len(prompt), high + shift) for place, (_, low, high) in enumerate(own)]
    text = prompt + answer
    lost = [loss for loss in lost if loss.message != turn] + lost_from_turn(
        text, message, turn, max(len(prompt) - _PROMPT_END, 0), len(text)
    )
    return Example(text, earlier + own, (turn,), turn + 1), lost


def _other_prompt(turn: int, has_thought: bool, is_opened: bool) -> RecordError:
    without_prompt = Remedy({"train_on": "assistant"}, "to train it without that prompt")
    ways_out: list[str | Remedy]
    if has_thought == is_opened:
        cause = f"the chat template writes message {turn + 1} in a way that can't follow its own generation prompt"
        ways_out = ["pass another --chat-template", without_prompt]
    elif has_thought:
        cause = f"message {turn + 1} has reasoning, but its prompt switches thinking off"
        ways_out = ["leave the switch unset, so that it follows each record", ignore_remedy(["reasoning"])]
    else:
        cause = f"message {turn + 1} has no reasoning, but the chat template's prompt always opens a thought"
        ways_out = ["add reasoning", "pass another --chat-template", without_prompt]
    return Refusal("answer can't follow its prompt", cause, *ways_out)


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
