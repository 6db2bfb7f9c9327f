"""Harmony, gpt-oss's format, as `openai_harmony` saves it. A message's channel and recipient say what it is."""

import re

from varprep.encode.records.chats import DATE
from varprep.encode.records.keys import Fields, as_parts, drop, lift, rename
from varprep.errors import RecordError

_FUNCTIONS = "functions."
_DEFAULT_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."


def message(fields: Fields) -> None:
    if "role" not in fields and isinstance(author := fields.get("author"), dict) and "role" in author:
        _from_model_dump(fields)
    role, recipient, channel = fields.get("role"), fields.get("recipient"), fields.get("channel")
    if role == "tool" and isinstance(name := fields.get("name"), str):
        fields["name"] = name.removeprefix(_FUNCTIONS)
    if recipient in ("assistant", "all"):
        drop(fields, "recipient")
    if channel in ("analysis", "commentary", "final"):
        drop(fields, "channel")
    if role != "assistant":
        return
    if isinstance(recipient, str) and recipient.startswith(_FUNCTIONS):
        arguments = _only_text(as_parts(fields.get("content")))
        fields["content"] = [{"type": "tool_call", "name": recipient.removeprefix(_FUNCTIONS), "arguments": arguments}]
        drop(fields, "recipient", "content_type")
    elif channel == "analysis":
        fields["content"] = [{"type": "reasoning", "text": fields.get("content")}]


def _from_model_dump(fields: Fields) -> None:
    """Pydantic's dump of a message has its role under `author`, and parts with no type."""
    lift(fields, "author")
    if fields.get("content") == [{}]:
        raise RecordError(
            "null field",
            "a message's content is [{}]: harmony's model_dump() has lost the text. Save the chats with to_dict().",
        )
    if fields.get("role") in ("system", "developer") and isinstance(fields.get("content"), list):
        kind = f"{fields['role']}_content"
        fields["content"] = [
            {"type": kind, **part} if isinstance(part, dict) and "text" not in part else part
            for part in fields["content"]
        ]


def _only_text(parts: list[object]) -> object:
    """Anything but one text is left as it is, and is then refused as arguments."""
    if len(parts) != 1:
        return parts or None
    (only,) = parts
    if isinstance(only, dict):
        return only["text"] if {key for key, value in only.items() if value} in ({"text"}, {"type", "text"}) else parts
    return only


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "system_content":
        variables: Fields = {key: fields.pop(key) for key in ("model_identity", "reasoning_effort") if key in fields}
        if variables.get("model_identity") == _DEFAULT_IDENTITY:  # gpt-oss's template writes it unasked
            del variables["model_identity"]
        if re.fullmatch(r"\d{4}-\d\d-\d\d", str(fields.get(DATE))):
            variables[DATE] = fields.pop(DATE)
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = str(variables["reasoning_effort"]).lower()
        drop(fields, "knowledge_cutoff", "channel_config")  # the template writes its own
        fields.update(type="settings", chat_template_kwargs=variables)
    elif kind == "developer_content":
        fields["type"] = "text"
        rename(fields, "text", "instructions")
    else:
        return
    if isinstance(namespaces := fields.get("tools"), dict):
        # Built-in namespaces, such as the browser, have no place in a list of functions.
        fields["tools"] = namespaces.get("functions")
        fields.update({f"{name}_tools": one for name, one in namespaces.items() if name != "functions"})
