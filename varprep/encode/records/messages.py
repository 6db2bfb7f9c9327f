"""Messages as people write them, in the one form that chat templates read.

That form is OpenAI's: `role`, `content` as a string, `reasoning_content`, and `tool_calls` with decoded arguments.
A message's weight stays on it as `weight` until `dialogues` takes it off.
"""

import json
import math
import re
from typing import Any

from varprep.encode.records.dialects import (
    CALL_ROLES,
    MESSAGE_KEYS,
    PARTIAL_MARKS,
    PARTS,
    ROLE_NAMES,
    SWITCHES,
    WEIGHTS,
)
from varprep.encode.records.fields import decoded, fold, listed, truth_of, weight_of, wrong_type
from varprep.encode.records.tools import Tools, read_calls
from varprep.errors import RecordError

Message = dict[str, Any]

ROLES = frozenset(["system", "developer", "user", "assistant", "tool", "ipython"])
_MEDIA = ("image", "audio", "video")
_MARKS = frozenset([*WEIGHTS, *SWITCHES, *PARTIAL_MARKS])
_KNOWN_KEYS = frozenset(["role", "content", "tool_calls", "function_call", "reasoning_content", *MESSAGE_KEYS, *_MARKS])
_OPENS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(['"])(role|from|content)\1\s*:(?=.*['"](content|value|role)['"])""", re.S
)
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?(?:(.*?)(<tool_call>.*</tool_call>)\s*|(.*))", re.S)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>(?=\s*(?:<tool_call>|\Z))", re.S)


def read_messages(written: Any, name: str, tools: Tools | None = None) -> list[Message]:
    """The messages of a list, of one message, of an API request that has `messages`, or of any of these as text."""
    value = decoded(written, repr(name))
    if isinstance(value, dict):
        value = value.get("messages") or [value]
    if not isinstance(value, list):
        raise wrong_type(repr(name), value, "a list of messages")
    messages: list[Message] = []
    for one in value:
        if not isinstance(one, dict):
            raise wrong_type("a message", one, "an object with a role and content")
        if len(one) == 2 and type(one.get("content")) is str and type(role := one.get("role")) is str and role in ROLES:
            messages.append(one)
        else:
            _add(messages, one, tools)
    return messages


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is meant as messages rather than text."""
    return isinstance(value, list | dict) or is_chat(value)


def is_chat(value: Any) -> bool:
    """Whether a value is well-formed messages, or text that spells them, as a CSV cell does."""
    if isinstance(value, str) and not value[:20].lstrip().startswith(("[", "{")):
        return False
    try:
        messages = read_messages(value, "")
    except RecordError as error:
        # Damaged messages must become a bad record, and not be trained as text.
        return error.reason == "not text" or (isinstance(value, str) and bool(_OPENS_MESSAGES.match(value)))
    # As text, {"user": ..., "assistant": ...} or {"messages": ...} may well be an answer in JSON.
    is_answer = isinstance(value, str) and not re.search(r"""(?i)['"]\s*(role|from)\s*['"]""", value)
    return bool(messages) and not is_answer and all(message["role"] in ROLES for message in messages)


def not_text(what: str) -> RecordError:
    return RecordError("not text", f"this chat has {what}, and varprep prepares only text. Remove such records.")


def _add(messages: list[Message], written: Message, tools: Tools | None) -> None:
    """Append the messages that `written` stands for. A call that is a message of its own joins the answer before it."""
    # Parquet gives every message the keys of all the others, as nulls.
    message = {_key(key): value for key, value in written.items() if value is not None}
    if not isinstance(message.get("role"), str):
        messages += _round(message, tools)
        return
    role = fold(message["role"])
    is_call = role.replace("-", "_") in CALL_ROLES
    message["role"] = ROLE_NAMES.get(role.replace("-", "_"), role)
    content, results = message.get("content"), list[Message]()
    calls = [
        call
        for key in ("tool_calls", "function_call")
        if key in message
        for call in read_calls(message.pop(key), tools)
    ]
    if is_call and content is not None:
        content = _split_call(content, message, calls, tools)
    elif message["role"] == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, dict | list):
        content = _join_parts(content if isinstance(content, list) else [content], message, calls, results, tools)
    elif content is None and not calls and "reasoning_content" not in message:
        raise RecordError(
            "null field", f"a message of the role {role!r} has no content. Add it, or remove the message."
        )
    elif not isinstance(content, str | None):
        raise wrong_type("a message's content", content, "text")
    message["content"] = content or ""
    if calls:
        message["tool_calls"] = calls
    if isinstance(message.get("reasoning"), str):
        message.setdefault("reasoning_content", message["reasoning"])
    if len(message) > 2 and not _MARKS.isdisjoint(message):
        message["weight"] = _take_weight(message)
    if is_call and messages and messages[-1]["role"] == "assistant":
        message = _joined(messages.pop(), message)
    messages += results if results and not content and not calls else [*results, message]


def _key(key: str) -> str:
    name = key if key in _KNOWN_KEYS else fold(key)
    return MESSAGE_KEYS.get(name, name) if name in _KNOWN_KEYS else key


def _round(written: Message, tools: Tools | None) -> list[Message]:
    """The messages of an object whose keys are roles, such as {"human": ..., "assistant": ...}."""
    said = {ROLE_NAMES.get(fold(key), fold(key)): value for key, value in written.items()}
    roles = [role for role in ("system", "user", "assistant") if role in said]
    if not {"user", "assistant"} <= said.keys() or len(said) < len(written):
        raise RecordError("missing field", f"a message has no 'role' or 'from' among {listed(written)}. Add one.")
    # Its other keys, such as a weight, are the answer's.
    turns: list[Message] = [{"role": role, "content": said.pop(role)} for role in roles]
    return read_messages([*turns[:-1], said | turns[-1]], "", tools)


def _split_call(content: Any, message: Message, calls: list[Any], tools: Tools | None) -> str:
    """The text before a call. As LLaMA-Factory allows, it may have reasoning first, and <tool_call> tags."""
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        calls += read_calls(content, tools)
        return ""
    match = _CALL_TEXT.fullmatch(content)
    assert match is not None
    thought, text, tagged, bare = match.groups()
    if thought and thought.strip():
        message["reasoning_content"] = thought.strip("\n")
    for call in (_TAGGED_CALL.findall(tagged) or [tagged]) if tagged else [bare]:
        calls += read_calls(call, tools)
    return (text or "").strip()


def _joined(answer: Message, call: Message) -> Message:
    """One turn of an answer and the call that follows it. In ms-swift, the first call's mark holds for all calls."""
    weight = answer.get("weight", 1)
    if call.get("weight", weight if "tool_calls" in answer else 1) != weight:
        raise _partly_trained()
    both = {
        key: answer[key] + call[key]
        for key in ("content", "reasoning_content", "tool_calls")
        if type(answer.get(key)) is type(call.get(key)) in (str, list)
    }
    return answer | call | both


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is typed parts, and not just any JSON."""
    parts = content if isinstance(content, list) else [content]
    kinds = [fold(part.get("type")) if isinstance(part, dict) else "" for part in parts]
    return bool(kinds) and all(kind in PARTS or kind.startswith(_MEDIA) for kind in kinds)


def _join_parts(
    parts: list[Any], message: Message, calls: list[Any], results: list[Message], tools: Tools | None
) -> str:
    """The text parts end to end. Reasoning goes to `message`, and tool calls and their results to the two lists."""
    texts = []
    for part in parts:
        if not isinstance(part, dict | str):
            raise wrong_type("a part of a message", part, "text or an object")
        fields = {"text": part} if isinstance(part, str) else {fold(k): v for k, v in part.items() if v is not None}
        kind = fold(fields.get("type", next(iter(fields), "text")))
        if any(medium in kind for medium in _MEDIA):
            raise not_text(f"a part of the type {kind[:40]!r}")
        if kind not in PARTS:
            raise RecordError("unknown part", f"a message has a part of the type {kind[:40]!r}. Write it as text.")
        if not _MARKS.isdisjoint(fields) and _take_weight(fields) != 1:
            raise _partly_trained()
        value = next((fields[key] for key in ("text", "value", "content", kind) if key in fields), None)
        if PARTS[kind] == "call":
            calls += read_calls(value or fields, tools)
        elif PARTS[kind] == "result":
            _add(results, {"role": "tool", "tool_call_id": fields.get("tool_use_id"), "content": value or ""}, tools)
        elif not isinstance(value, str):
            raise wrong_type(f"a part of the type {kind!r}", value, "text")
        elif PARTS[kind] == "text":
            texts.append(value)
            # These may be marks that we don't know, which `drafts` warns of.
            message |= {key: one for key, one in fields.items() if isinstance(one, int | float) and key not in message}
        else:
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{value}"
    return "".join(texts)


def _partly_trained() -> RecordError:
    return RecordError("wrong weight", "only a part of one turn is marked as trained. Give the whole turn one mark.")


def _take_weight(message: Message) -> float:
    """Remove a message's marks, and give the weight that they make together."""
    if [key for key in PARTIAL_MARKS if message.pop(key, None)]:
        raise _partly_trained()
    weight = math.prod(weight_of(message.pop(key), f"a message's {key!r}") for key in WEIGHTS if key in message)
    for key in sorted(SWITCHES.keys() & message.keys()):
        if (truth := truth_of(written := message.pop(key))) is None:
            raise RecordError("wrong weight", f"a message's {key!r} is {str(written)[:40]!r}. Write true or false.")
        weight *= truth == SWITCHES[key]
    return weight_of(weight, "the product of a message's weights")
