"""Messages as people write them, in the one form that chat templates read.

That form is OpenAI's: `role`, `content` as a string, `reasoning_content`, and `tool_calls` with decoded arguments.
A message's weight stays on it as `weight`, a boolean, until `dialogues` takes it off.
"""

from typing import Any

from varprep.encode.records.fields import decoded, fold, listed, truth_of, wrong_type
from varprep.errors import RecordError

Message = dict[str, Any]

ROLES = frozenset(["system", "developer", "user", "assistant", "tool", "function", "ipython"])
_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
_MEDIA = ("image", "audio", "video")
_RENAMED = {"from": "role", "value": "content"}
_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_mask", "masked")
_PARTIAL = ("train_detail", "training_detail")
_TRAINING_KEYS = frozenset(_WEIGHTS + _PARTIAL)
_KNOWN_KEYS = frozenset(
    ["role", "content", "tool_calls", "function_call", "reasoning_content", *_RENAMED, *_TRAINING_KEYS]
)


def read_messages(written: Any, name: str) -> list[Message]:
    """The messages of a list, of one message, or of either as JSON text."""
    value = decoded(written, repr(name))
    if not isinstance(value, list | dict):
        raise wrong_type(repr(name), value, "a list of messages")
    return [_message(one) for one in (value if isinstance(value, list) else [value])]


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is meant as messages rather than text."""
    return isinstance(value, list | dict) or is_chat(value)


def is_chat(value: Any) -> bool:
    """Whether a value is well-formed messages, or spells them as JSON, as a CSV cell does."""
    if isinstance(value, str) and not value[:20].lstrip().startswith(("[", "{")):
        return False
    try:
        messages = read_messages(value, "")
    except RecordError as error:
        return error.reason == "not text"
    return bool(messages) and all(message["role"] in ROLES for message in messages)


def read_tools(written: Any, *, wrap: bool) -> list[Any] | None:
    """A record's tools. ShareGPT lists bare functions, which `wrap` puts in OpenAI's envelope."""
    tools = decoded(written, "'tools'") if written != "" else None
    tools = [tools] if isinstance(tools, dict) else tools
    if not tools:
        return None
    if not isinstance(tools, list):
        raise wrong_type("'tools'", tools, "a list")
    tools = [decoded(tool, "a tool") for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise wrong_type("a tool", next(tool for tool in tools if not isinstance(tool, dict)), "an object")
    return [{"type": "function", "function": tool} if wrap and "function" not in tool else tool for tool in tools]


def not_text(what: str) -> RecordError:
    return RecordError("not text", f"this chat has {what}, and varprep prepares only text. Remove such records.")


def _message(written: Any) -> Message:
    if not isinstance(written, dict):
        raise wrong_type("a message", written, "an object with a role and content")
    role, content = written.get("role"), written.get("content")
    if len(written) == 2 and type(content) is str and type(role) is str and role in ROLES:
        return written
    # Parquet gives every message the keys of all the others, as nulls.
    message = {_key(key): value for key, value in written.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str):
        raise RecordError("missing field", f"a message has no 'role' or 'from' among {listed(written)}. Add one.")
    role = fold(role)
    message["role"] = _ALIASES.get(role, role)
    content = message.get("content")
    calls = [*_as_list(message.pop("tool_calls", None)), *_as_list(message.pop("function_call", None))]
    if role in ("function_call", "tool_call") and content is not None:
        calls, content = calls + _as_list(content), ""
    elif isinstance(content, dict | list):
        content = _join_parts(content if isinstance(content, list) else [content], message, calls)
    elif content is None and not calls and "reasoning_content" not in message:
        raise RecordError(
            "null field", f"a message of the role {role!r} has no content. Add it, or remove the message."
        )
    elif not isinstance(content, str | None):
        raise wrong_type("a message's content", content, "text")
    message["content"] = content or ""
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if isinstance(message.get("reasoning"), str):
        message.setdefault("reasoning_content", message["reasoning"])
    if len(message) > 2 and not _TRAINING_KEYS.isdisjoint(message):
        if any(message.pop(key, None) for key in _PARTIAL):
            raise _partly_trained()
        if weights := [_weight(key, message.pop(key)) for key in _WEIGHTS if key in message]:
            message["weight"] = all(weights)
    return message


def _key(key: str) -> str:
    name = key if key in _KNOWN_KEYS else fold(key)
    return _RENAMED.get(name, name) if name in _KNOWN_KEYS else key


def _as_list(written: Any) -> list[Any]:
    value = decoded(written, "a tool call") if written else []
    return value if isinstance(value, list) else [value]


def _join_parts(parts: list[Any], message: Message, calls: list[Any]) -> str:
    """The text parts end to end. Reasoning goes to `message`, and tool calls to `calls`."""
    texts = []
    for part in parts:
        if not isinstance(part, dict | str):
            raise wrong_type("a part of a message", part, "text or an object")
        fields = {"text": part} if isinstance(part, str) else {fold(k): v for k, v in part.items() if v is not None}
        kind = fold(fields.get("type", next(iter(fields), "text")))
        if any(medium in kind for medium in _MEDIA):
            raise not_text(f"a part of the type {kind[:40]!r}")
        if len(fields) > 2 and not all(_weight(key, fields[key]) for key in _WEIGHTS if key in fields):
            raise _partly_trained()
        value = next((fields[key] for key in ("text", "value", "content", kind) if key in fields), None)
        if kind == "tool_call":
            calls += _as_list(value or fields)
        elif kind not in ("text", "input_text", "output_text", "reasoning", "thinking"):
            raise RecordError("unknown part", f"a message has a part of the type {kind[:40]!r}. Write it as text.")
        elif not isinstance(value, str):
            raise wrong_type(f"a part of the type {kind!r}", value, "text")
        elif kind.endswith("text"):
            texts.append(value)
        else:
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{value}"
    return "".join(texts)


def _call(written: Any) -> dict[str, Any]:
    call = decoded(written, "a tool call")
    if not isinstance(call, dict):
        raise wrong_type("a tool call", call, "an object")
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError("missing field", "a tool call has no function name. Add it, or remove the call.")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if arguments in (None, "") else decoded(arguments, "a tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise wrong_type("a tool call's 'arguments'", arguments, "an object")
    return {**call, "function": {**function, "arguments": arguments}}


def _partly_trained() -> RecordError:
    return RecordError("wrong weight", "a message marks only some of its text as trained. Mark the whole message.")


def _weight(key: str, written: Any) -> bool:
    """Whether the key lets its message be trained."""
    weight = truth_of(written)
    if weight is None:
        message = f"a message has the {key} {str(written)[:40]!r}, but it is either trained or not. Use 0 or 1."
        raise RecordError("wrong weight", message)
    return weight != (key == "masked")
