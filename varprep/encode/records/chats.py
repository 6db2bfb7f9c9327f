"""The one form of a chat. Every dialect is read into it, and `chat/fitting.py` adapts it to a template.

A message is a dict in the form that transformers passes to templates, so a plain one needs no copy:

| key | holds |
|---|---|
| `role` | `system`, `developer`, `user`, `assistant`, `tool`, or a role that only the template may know |
| `content` | its text, always a string |
| `reasoning_content` | an answer's reasoning, never blank |
| `tool_calls` | `{"id", "type": "function", "function": {"name", "arguments"}}`, with decoded arguments |
| `tool_call_id` | the call that a result follows |

The keys below begin with an underscore, which no record's keys do once they are read. No template sees them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]
Tools = list[dict[str, Any]]

ROLES = frozenset(["system", "developer", "user", "assistant", "tool"])

PARTS = "_parts"
"""The content as `{"type": "text", "text": ...}` parts, if it had several, for a template that joins them itself."""
IMAGES = "_images"
"""Its images, one for each `IMAGE_PART` among its `PARTS`: as the record gives them, and once loaded, their ids."""
IMAGE_PART = {"type": "image"}
WEIGHT = "_weight"
IN_PROMPT = "_in_prompt"
"""Marks an answer that the record gives only as a part of the prompt."""
CUT_OFF = "_cut_off"
"""The key and the value which say that the model didn't finish the answer."""
METADATA = "_metadata"
"""Its bookkeeping. A template may write that, and need not."""
UNKNOWN = "_skip_or_refuse"
"""The keys that no dialect knows. Unless the template writes them, the record is bad."""

DATE = "conversation_start_date"
"""The variable for the day of a chat, in ISO form. A template that writes today's date gets this one instead."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: Tools | None = None
    variables: Mapping[str, Any] | None = None
    """The record's own variables for the template."""


def same_message(one: Message, other: Message) -> bool:
    """Whether two messages say the same, whatever their ids and marks."""
    said = ("role", "content", "reasoning_content", "tool_calls", UNKNOWN, IMAGES)
    return one == other or all(one.get(key) == other.get(key) for key in said)
