"""ShareGPT, and what LLaMA-Factory, ms-swift, Axolotl, verl, slime and torchtune add to it or to OpenAI's form."""

import math
import re
from typing import Any

from varprep.encode.records.field_values import decode_json_string, truth_of, weight_of
from varprep.encode.records.keys import Fields, is_blank, put, rename, snake_case
from varprep.errors import RecordError

COLUMNS = ("system_prompt", "system_message")

_CALL_ROLES = ("function_call", "tool_call")  # LLaMA-Factory, ms-swift
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "observations", "function_response", "tool_response"), "tool"),
}
_PLAIN_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
_WEIGHTS = (
    "weight",  # OpenAI, Axolotl
    "loss_weight",  # LLaMA-Factory
    "loss_scale",  # ms-swift
)
_SWITCHES = {
    "train": True,  # Axolotl
    "training": True,  # Axolotl
    "trainable": True,
    "loss": True,  # ms-swift
    "loss_mask": True,  # verl
    "step_loss_mask": True,  # slime
    "masked": False,  # torchtune
}
"""Keys that hold true or false, and the value that lets a message be trained."""
MARKS = frozenset([*_WEIGHTS, *_SWITCHES])

_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?(?:(.*?)(<tool_call>.*</tool_call>)\s*|(.*))", re.S)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>(?=\s*(?:<tool_call>|\Z))", re.S)


def request(fields: Fields) -> None:
    rename(fields, "system", "system_prompt", "system_message")


def message(fields: Fields) -> None:
    rename(fields, "role", "from", "speaker")
    rename(fields, "content", "value", "text")
    if fields.get("eot") is True:  # torchtune
        del fields["eot"]
    if fields.get("ipython") is False:
        del fields["ipython"]
    if not isinstance(written := fields.get("role"), str):
        return
    role = snake_case(written)
    fields["role"] = ROLES.get(role, written.strip().lower())
    if role in _CALL_ROLES and "content" in fields:
        _split_call(fields)


def plain_message(written: dict[str, Any]) -> dict[str, str] | None:
    """What `message` makes of the commonest ShareGPT messages, in a tenth of the time. None for any other."""
    role, text = written.get("from"), written.get("value")
    if type(text) is str and type(role) is str and role in _PLAIN_ROLES:
        return {"role": _PLAIN_ROLES[role], "content": text}
    return None


def _split_call(fields: Fields) -> None:
    """As LLaMA-Factory allows, a call may have reasoning and text before it, and <tool_call> tags around it."""
    content = fields.pop("content")
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        put(fields, "tool_calls", content)
        return
    match = _CALL_TEXT.fullmatch(content)
    assert match is not None
    thought, text, tagged, bare = match.groups()
    if thought and thought.strip():
        put(fields, "reasoning_content", thought.strip("\n"))
    put(fields, "tool_calls", (_TAGGED_CALL.findall(tagged) or [tagged]) if tagged else bare)
    fields["content"] = (text or "").strip()


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind in ("text", "reasoning", "thinking"):
        rename(fields, "text", "value", "content")  # LLaMA-Factory; torchtune
    elif kind == "tool_call" and "value" in fields:
        rename(fields, "tool_calls", "value")
    if kind in ("tool_call", "function") and isinstance(fields.get("function"), str):
        fields["function"] = decode_json_string(fields["function"], "a tool call")


def take_weight(fields: Fields) -> float | None:
    """Remove the marks of a message or a part, and give the weight that they make together. None if it has none."""
    marks: dict[str, Any] = {key: fields.pop(key) for key in sorted(MARKS & fields.keys())}
    if is_blank(marks):
        return None
    weight = math.prod(weight_of(marks[key], f"a message's {key!r}") for key in _WEIGHTS if key in marks)
    for key in sorted(_SWITCHES.keys() & marks.keys()):
        if (truth := truth_of(marks[key])) is None:
            raise RecordError("wrong weight", f"a message's {key!r} is {str(marks[key])[:40]!r}. Write true or false.")
        if truth != _SWITCHES[key]:
            weight = 0.0
    return weight_of(weight, "the product of a message's weights")
