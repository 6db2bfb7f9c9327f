"""Learns a template's markup from sample chats, and tries what it learned on them before any record."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from varprep.encode.chat.compiler import Program
from varprep.encode.chat.headers import learn_headers, usual_header
from varprep.encode.chat.markup import TurnMarkup
from varprep.encode.chat.message_form import MessageForm
from varprep.encode.chat.samples import OTHERS, PLAIN, TOOLS, Probe, Unsure, sample, words_of
from varprep.encode.chat.spans import find_spans
from varprep.encode.chat.stops import learn_stops
from varprep.encode.chat.tags import narrow_to_tags
from varprep.encode.chat.trace import ENDLESS, Span, Trace
from varprep.encode.records.chats import PARTS, Message
from varprep.errors import RecordError

_Render = Callable[[list[Message], MessageForm], Trace]
_REASONED = ("user reasoned", "user reasoned+call", "user reasoned+said+call")
_ONE_LOOP = "Write each turn inside one loop over `messages`"
_RESULT_TOKENS = "Give --add-tokens the marks that it writes before and after a tool's result"


def learn_markup(program: Program, variables: dict[str, Any], added_tokens: Collection[str], tools: bool) -> TurnMarkup:
    """Raises Unsure. With `tools`, every sample has tools, as every chat of a `tool_use` template does."""

    def render(messages: list[Message], form: MessageForm, prompt: bool = False) -> Trace:
        offered = TOOLS if tools or any("tool_calls" in message for message in messages) else None
        given = {"messages": form.adapt(messages), "tools": offered, "add_generation_prompt": prompt}
        try:
            return Trace(program, variables | given)
        except RecordError as error:
            if error.reason == ENDLESS:
                raise Unsure(error.message.partition("template ")[2].partition(". ")[0], "Fix it") from None
            raise

    form = _learn_form(render)

    def prompt_after(messages: list[Message], prompt: bool) -> str:
        try:
            return render(messages, form, prompt).text
        except RecordError:
            return ""

    traces = []
    for kinds in (PLAIN, *OTHERS):
        messages = sample(kinds)
        if trace := _attempt(render, messages, form):
            traces.append((messages, trace))
    loops = _choose_loops(traces)
    probes = [Probe(messages, trace.text, _turns(trace, loops)) for messages, trace in traces]
    stops = learn_stops(probes, added_tokens, variables.get("eos_token"))
    headers = learn_headers(probes, prompt_after)
    markup = TurnMarkup(form, loops, headers, usual_header(headers), stops, tagged=False)
    for number, (messages, trace) in enumerate(traces):
        try:
            text, spans, _ = find_spans(trace, messages, markup)
        except RecordError as error:
            # A record of this kind will be refused in the same way, so only the plainest chat has to pass.
            if number == 0:
                raise Unsure(f"fails on a sample chat: {error.message.partition('. ')[0]}", _ONE_LOOP) from None
        else:
            _verify(messages, text, spans)
            if number == 0 and program.tagged and narrow_to_tags(text, spans, trace.tagged(), stops):
                markup = replace(markup, tagged=True)
    return markup


def _attempt(render: _Render, messages: list[Message], form: MessageForm) -> Trace | None:
    try:
        return render(messages, form)
    except RecordError:
        return None


def _learn_form(render: _Render) -> MessageForm:
    def shows(kinds: str, form: MessageForm, *words: str) -> bool:
        trace = _attempt(render, sample(kinds), form)
        return trace is not None and all(word in trace.text for word in words)

    said = [message["content"] for message in sample(PLAIN)]
    form = next((each for each in (MessageForm(), MessageForm(parts=True)) if shows(PLAIN, each, *said)), None)
    if form is None:
        try:
            render(sample(PLAIN), MessageForm())
        except RecordError as error:
            cause = error.message.partition(": ")[2].rpartition(". ")[0]
            raise Unsure(f"rejects a plain chat: {cause}", "Give it what it needs with --template-arg") from None
        raise Unsure("leaves turns of a plain chat out of the text", "Fix it")
    keyed = (replace(form, reasoning_key=key) for key in (None, "reasoning", "thought", "thoughts", "think"))
    keyed = (each for each in keyed if any(shows(kinds, each, "Qz1mused") for kinds in _REASONED))
    form = next((replace(each, writes_reasoning=True) for each in keyed), form)
    form = replace(form, joins_parts=_joins_parts(render, replace(form, joins_parts=True)))
    forms = [
        replace(form, no_content=content, arguments_as_text=text)
        for text in (False, True)
        for content in ((), ("",), (None,))
    ]
    accepted = [each for each in forms if shows("user call", each)]
    # Whatever transformers accepts must render as it does there, even if the call is lost.
    if not accepted or accepted[0] == form:
        return form
    (asked,) = words_of(sample("user call")[1])
    return next((each for each in accepted if shows("user call", each, asked)), accepted[0])


def _joins_parts(render: _Render, form: MessageForm) -> bool:
    """Whether the parts of every role come out as their texts, with at most white space between them."""
    for kinds in ("system user assistant", "user assistant"):
        messages = sample(kinds)
        if _attempt(render, messages, form):
            halves = [(message["content"], f"{message['content']}too") for message in messages]
            parted = [
                message | {PARTS: [{"type": "text", "text": text} for text in two]}
                for message, two in zip(messages, halves, strict=True)
            ]
            trace = _attempt(render, parted, form)
            return trace is not None and all(re.search(rf"{one}\s*{other}", trace.text) for one, other in halves)
    return False


def _turns(trace: Trace, loops: Collection[int]) -> list[Span]:
    try:
        return trace.turns(loops)
    except RecordError:
        return []


def _choose_loops(traces: list[tuple[list[Message], Trace]]) -> frozenset[int]:
    """The loops whose turns hold the answers. A template may have several, such as one for chats with tools."""
    chosen: frozenset[int] = frozenset()
    for number, (messages, trace) in enumerate(traces):
        missed = _missed_answers(messages, trace, chosen)
        # A loop that writes straight to the output gives exact positions, so it is tried first.
        for loop, _, _ in sorted(trace.loops, key=lambda loop: loop[1] is not trace.pieces):
            if missed and (fewer := _missed_answers(messages, trace, chosen | {loop})) < missed:
                chosen, missed = chosen | {loop}, fewer
        if missed and number == 0:
            raise Unsure("writes assistant turns in a way that can't be followed", _ONE_LOOP)
    return chosen


def _missed_answers(messages: list[Message], trace: Trace, loops: Collection[int]) -> int:
    written = {index: trace.text[start:end] for index, start, end in _turns(trace, loops)}
    return sum(
        message["content"] in trace.text and message["content"] not in written.get(index, "")
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and "tool_calls" not in message
    )


def _verify(messages: list[Message], text: str, spans: list[Span]) -> None:
    """Every word of an assistant message is trained as part of that message, and no other word is."""
    for index, message in enumerate(messages):
        for word in words_of(message):
            owners = [owner for owner, start, end in spans for _ in range(text.count(word, start, end))]
            if owners != ([index] * text.count(word) if message["role"] == "assistant" else []):
                remedy = _RESULT_TOKENS if message["role"] == "tool" else _ONE_LOOP
                raise Unsure(f"mixes the text of a {message['role']} message with another turn's", remedy)
