"""The ways in which APIs and trainers write a chat, each as functions into one form.

A dialect is a module with any of the four functions below. Each gets one object as `Fields`, changes it in place if it
recognises it, and leaves alone every key that it doesn't know. So dialects may be mixed, as when a LangChain message
holds Anthropic's parts, and none can lose a key unseen: `records/unused_keys.py` judges whatever remains.

| function | turns | into |
|---|---|---|
| `request` | the other columns, or a whole request | `messages`, `system`, `tools`, `chat_template_kwargs` |
| `message` | a message | `role`, `content`, `reasoning_content`, `tool_calls` and so on |
| `part` | an item of a content, or of `tool_calls` | a `type` and its keys, as below |
| `tool` | an item of `tools` | `name`, `description`, `parameters`; or `tools`, for a group of them |

| type of part | keys |
|---|---|
| `text`, `reasoning` | `text` |
| `tool_call` | `name`, `arguments`, `id` |
| `tool_result` | `content`, `tool_call_id`, `name` |
| `settings` | `tools`, `chat_template_kwargs`; with neither, it is a part that holds only bookkeeping |

A module with a `request` lists the columns that it reads in `COLUMNS`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from varprep.encode.dialects import anthropic, atif, bedrock, gemini, harmony, langchain, openai, responses, trainers
from varprep.encode.records.keys import Fields, fields_of

# Those that take an object out of its wrapper come before those that read what is inside.
DIALECTS = (
    langchain,
    atif,
    trainers,
    openai,
    responses,
    anthropic,
    gemini,
    bedrock,
    harmony,
)

COLUMNS = frozenset(name for dialect in DIALECTS for name in getattr(dialect, "COLUMNS", ()))


def _translator(function: str) -> Callable[[Mapping[Any, Any]], Fields]:
    steps = [getattr(dialect, function) for dialect in DIALECTS if hasattr(dialect, function)]

    def translate(written: Mapping[Any, Any]) -> Fields:
        fields = fields_of(written)
        for step in steps:
            step(fields)
        return fields

    return translate


request, message, part, tool = map(_translator, ("request", "message", "part", "tool"))
