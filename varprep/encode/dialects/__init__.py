"""The ways in which APIs and trainers write a chat, each as functions into one form.

A dialect is a module with any of the four functions below. Each gets one object as `Fields`, changes it in place if it
recognises it, and leaves alone every key that it doesn't know. So dialects may be mixed, as when a LangChain message
holds Anthropic's parts, and none can lose a key unseen: `records/unused_keys.py` judges whatever remains.

| function | turns | into |
|---|---|---|
| `request` | a request, or other columns | `messages`, `system`, `tools`, `chat_template_kwargs`, `stored_prompt` |
| `message` | a message | `role`, `content`, `reasoning_content`, `tool_calls` and so on |
| `part` | an item of a content, or of `tool_calls` | a `type` and its keys, as below |
| `tool` | an item of `tools` | `name`, `description`, `parameters`; or `tools`, for a group of them |

| type of part | keys |
|---|---|
| `text`, `reasoning` | `text` |
| `tool_call` | `name`, `arguments`, `id` |
| `tool_result` | `content`, `tool_call_id`, `name` |
| `settings` | `tools`, `chat_template_kwargs`; with neither, it is a part that holds only bookkeeping |

`stored_prompt` names a part of the prompt that only the provider has, and makes the record a bad one.

A module with a `request` lists in `COLUMNS` the columns whose text it reads, and in `SIGNS_OF_A_REQUEST` any other
columns that it must see.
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
SIGNS_OF_A_REQUEST = frozenset(name for dialect in DIALECTS for name in getattr(dialect, "SIGNS_OF_A_REQUEST", ()))


def _translator(function: str) -> Callable[[Mapping[Any, Any]], Fields]:
    steps = [getattr(dialect, function) for dialect in DIALECTS if hasattr(dialect, function)]

    def translate(written: Mapping[Any, Any]) -> Fields:
        fields = fields_of(written)
        for step in steps:
            step(fields)
        return fields

    return translate


request, message, part, tool = map(_translator, ("request", "message", "part", "tool"))
