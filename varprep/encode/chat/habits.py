"""What a template understands: which roles, keys and variables, and how it wants reasoning."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from varprep.base.frozen import frozen
from varprep.errors import RecordError

if TYPE_CHECKING:
    from varprep.encode.chat.renderer import Renderer

_SWITCHES = (("enable_thinking", True, False), ("thinking", True, False), ("reasoning_effort", "high", "none"))
"""The variables that may switch thinking, with their values for on and for off."""
THINKING_VARIABLES = frozenset([*(name for name, _, _ in _SWITCHES), "thinking_mode", "thinking_budget"])
"""They say how an answer was made and hold none of its text, so a template that lacks them loses nothing."""


@frozen
class Habits:
    words: frozenset[str]
    """The roles and the keys that it may know."""
    variables: frozenset[str]
    writes_reasoning: bool
    """It has a form of its own for `reasoning_content`."""
    knows_think_tags: bool
    cuts_at_think_tag: bool
    """It takes all that comes before a </think> in an answer's content for reasoning."""
    wraps_results: bool
    """It puts <tool_response> around a result."""
    writes_both_instructions: bool
    """It writes a developer's message that follows a system message."""
    prompts_every_answer: bool
    """Its generation prompt says where an answer starts. It has one, and no `generation` blocks that say otherwise."""
    switches: frozenset[str]
    """The variables by which a user or a record switches its thinking."""
    switch: tuple[Mapping[str, Any], Mapping[str, Any]] | None
    """The variables for an answer without reasoning and for one with it. None if the user has set them."""


def learn_habits(renderers: Sequence["Renderer"], sources: Collection[str], arguments: Mapping[str, Any]) -> Habits:
    first = renderers[0]
    words = frozenset[str]().union(*(renderer.words for renderer in renderers))
    variables = frozenset[str]().union(*(renderer.variables for renderer in renderers))
    switches = frozenset(name for name in THINKING_VARIABLES & variables if _is_switch(name, words))
    return Habits(
        words,
        variables,
        first.markup.form.writes_reasoning,
        any("think>" in source for source in sources),
        any("</think>" in source for source in sources) and _cuts_at_think_tag(first),
        any("<tool_response>" in source for source in sources),
        "developer" in words and _writes_both_instructions(first),
        first.reads("add_generation_prompt") and not first.markup.tagged,
        switches,
        _find_switch(first) if switches.isdisjoint(arguments) else None,
    )


def _is_switch(name: str, words: Collection[str]) -> bool:
    """An effort switches thinking only where it can be none."""
    return name != "thinking_budget" and (name != "reasoning_effort" or "none" in words)


def _writes_both_instructions(renderer: "Renderer") -> bool:
    roles = ("system", "developer", "user", "assistant")
    with contextlib.suppress(RecordError):
        return not renderer.render([{"role": role, "content": f"Qz{role}"} for role in roles], None, None)[2]
    return False


def _cuts_at_think_tag(renderer: "Renderer") -> bool:
    answer = "Qzbefore `</think>` Qzafter"
    messages = [{"role": "user", "content": "Qzasked"}, {"role": "assistant", "content": answer}]
    with contextlib.suppress(RecordError):
        return renderer.render(messages * 2, None, None)[0].count(answer) < 2
    return True


def _find_switch(renderer: "Renderer") -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
    question = [{"role": "user", "content": "Qzasked"}]
    for name, on, off in _SWITCHES:
        if renderer.reads(name) and _is_switch(name, renderer.words):
            with contextlib.suppress(RecordError):
                usual, *prompts = (renderer.prompt(question, None, one) for one in (None, {name: off}, {name: on}))
                if prompts[0] != prompts[1]:
                    # Where the template's default is a stronger or weaker "on", it stays.
                    return {name: off}, ({name: on} if usual in prompts else {})
    return None
