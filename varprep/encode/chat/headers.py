"""Learns how assistant turns start. A header is as much of the generation prompt as the turn starts with."""

import re
from collections.abc import Callable

from varprep.encode.chat.samples import Probe, Unsure, words_of
from varprep.encode.records.chats import Message

_THINKING = re.compile(r"[<\[][^<>\[\]]*(think|thought|reason|channel)", re.IGNORECASE)
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")

Prompter = Callable[[list[Message], bool], str]
"""Renders messages with or without the generation prompt; gives "" if the template rejects them."""


def learn_headers(probes: list[Probe], render: Prompter) -> dict[str, tuple[str, ...]]:
    """The headers by the role of the message before ("" for none), longest first. Raises Unsure."""
    plain = probes[0]
    usual, usual_lead = _usual_prompt(plain, render), _lead(plain, *plain.turns[0])
    base = _without_thinking(usual).strip()
    found: dict[str, set[str]] = {"user": {usual}}
    for probe in probes:
        for index, start, end in probe.turns:
            role = probe.messages[index - 1]["role"] if index else ""
            turn, lead = probe.text[start:end], _lead(probe, index, start, end)
            prompt = _prompt_before(probe, index, start, render) if role == "tool" else ""
            if base and base in (shared := _common_header(usual, turn)):
                header = shared
            elif prompt.strip() and turn.startswith(prompt):
                header = prompt
            elif base and (at := lead.rfind(base)) >= 0:
                # Such as a default system message, which the loop's first turn writes.
                header = lead[:at] + _common_header(usual.lstrip(), turn[at:])
            elif role == "user":
                if base:
                    # The template's mistake. Records with such a turn will be refused.
                    continue
                header = _common_header(usual, turn)
            elif "tool_calls" in probe.messages[index] or lead == usual_lead:
                header = "" if base else _common_header(usual, turn)
            else:
                header = _without_thinking(lead) if lead.strip() else ""
            found.setdefault(role, set()).add(header)
    # Whatever came before, a turn that does start with the usual header is not trained on it.
    anywhere = {header for header in found["user"] if header.strip()}
    return {role: tuple(sorted(own | anywhere, key=lambda each: (-len(each), each))) for role, own in found.items()}


def usual_header(headers: dict[str, tuple[str, ...]]) -> str:
    """The shortest after a user's message, since a longer one may hold a default system prompt."""
    return min(filter(str.strip, map(_without_thinking, headers["user"])), key=len, default="")


def _lead(probe: Probe, index: int, start: int, end: int) -> str:
    """The text that the template writes in a turn before the message's own words."""
    turn = probe.text[start:end]
    said = [at for message in probe.messages[: index + 1] for word in words_of(message) if (at := turn.find(word)) >= 0]
    return turn[: min(said, default=0)]


def _common_header(prompt: str, turn: str) -> str:
    """The common prefix of both texts. If they differ inside a tag, it stops before that tag."""
    if not turn.startswith(prompt):
        same = next((at for at, (a, b) in enumerate(zip(prompt, turn, strict=False)) if a != b), len(turn))
        return _OPEN_TAG.sub("", prompt[:same])
    # The two newlines of an empty thought are one token, which can't follow a prompt that has the first of them.
    return prompt + "\n" if prompt.endswith("<think>\n") and turn.startswith("\n", len(prompt)) else prompt


def _without_thinking(header: str) -> str:
    match = _THINKING.search(header)
    return header[: match.start()] if match else header


def _prompt_before(probe: Probe, index: int, start: int, render: Prompter) -> str:
    """The part of the generation prompt for this turn that falls inside it. Some templates write the rest earlier."""
    word = probe.messages[index - 1]["content"]
    _, found, prompt = render(probe.messages[:index], True).rpartition(word)
    between = probe.text[:start].rpartition(word)[2]
    return prompt[len(between) :] if found and prompt.startswith(between) else ""


def _usual_prompt(plain: Probe, render: Prompter) -> str:
    index, start, end = plain.turns[0]
    lead = _lead(plain, index, start, end)
    prompted, bare = render(plain.messages[:index], True), render(plain.messages[:index], False)
    if prompted in (bare, ""):
        # With no generation prompt to go by, the header is all that comes before the answer.
        return _without_thinking(lead) if lead.strip() else ""
    prompt = _prompt_before(plain, index, start, render)
    added = prompted[len(_common_header(prompted, bare)) :]
    if prompt.strip():
        if lead.startswith(_without_thinking(prompt).rstrip()):
            return prompt
    elif not lead.strip() or plain.text[:start].rstrip().endswith(_without_thinking(added).strip()):
        return prompt
    before, found, _ = lead.partition(_without_thinking(added).strip() or added)
    if found:
        return before + added.lstrip()
    raise Unsure(
        f"starts an assistant turn with {lead!r}, but its generation prompt is {added!r}", "Make the two agree"
    )
