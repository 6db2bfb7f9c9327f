"""Learns how assistant turns start. A header is as much of the generation prompt as the turn starts with."""

import re
from collections.abc import Callable
from os.path import commonprefix

from varprep.encode.template.dialect import Message
from varprep.encode.template.samples import Probe, Unsure

_THINKING = re.compile(r"[<\[][^<\[]*(think|thought|reason|analysis)", re.IGNORECASE)
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")

Prompter = Callable[[list[Message], bool], str]
"""Renders messages with or without the generation prompt; gives "" if the template rejects them."""


def learn_headers(probes: list[Probe], render: Prompter) -> dict[str, tuple[str, ...]]:
    """The headers by the role of the message before, longest first. Raises Unsure."""
    usual = _usual_prompt(probes[0], render)
    found: dict[str, set[str]] = {"user": {usual}}
    for probe in probes:
        for index, start, end in probe.turns:
            role, turn = probe.messages[index - 1]["role"], probe.text[start:end]
            prompts = [usual]
            if role == "tool":
                prompts.append(_prompt_before(probe, index, start, render))
            header = max((_shared(prompt, turn) for prompt in prompts), key=len)
            # A turn that follows a user's and lacks the header is the template's mistake, and will be refused.
            if header.strip() or role != "user" or not _without_thinking(usual).strip():
                found.setdefault(role, set()).add(header)
    return {role: tuple(sorted(headers, key=lambda each: (-len(each), each))) for role, headers in found.items()}


def _shared(prompt: str, turn: str) -> str:
    """What both start with, short of a tag in which they part."""
    if turn.startswith(prompt):
        return prompt
    return _OPEN_TAG.sub("", commonprefix([prompt, turn]))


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
    index, start, _ = plain.turns[0]
    lead = plain.text[start : plain.text.index(plain.messages[index]["content"])]
    prompted, bare = render(plain.messages[:index], True), render(plain.messages[:index], False)
    if prompted in (bare, ""):
        # With no generation prompt to go by, the header is all that comes before the answer.
        return _without_thinking(lead) if lead.strip() else ""
    prompt = _prompt_before(plain, index, start, render)
    added = prompted[len(_shared(prompted, bare)) :]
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
