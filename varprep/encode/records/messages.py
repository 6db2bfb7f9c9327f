"""Reads a record's messages, their parts and the requests around them into the form of `chats.py`."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from varprep.encode import dialects
from varprep.encode.dialects import trainers
from varprep.encode.records.chats import (
    CUT_OFF,
    IMAGE_PART,
    IMAGES,
    METADATA,
    PARTS,
    ROLES,
    UNKNOWN,
    WEIGHT,
    Message,
    Tools,
)
from varprep.encode.records.column_names import is_setting
from varprep.encode.records.field_values import decode_json_string, list_names, truth_of, wrong_type
from varprep.encode.records.image_fields import image_column, is_image_part, source_of_part, sources_in
from varprep.encode.records.keys import (
    Fields,
    as_parts,
    as_written,
    fields_of,
    is_blank,
    rename,
    snake_case,
    written_key,
)
from varprep.encode.records.refusals import RESHAPE, Refusal, ignore_remedy, not_text, quote_names
from varprep.encode.records.tools import read_call, read_calls, read_tools, same_call
from varprep.encode.records.turns import check_first_result, partly_trained, with_speakers, with_whole_turns
from varprep.encode.records.unused_keys import (
    Ignored,
    is_bookkeeping,
    is_ignored,
    is_unfinished,
    names_media,
    refuse_unread,
    unread,
)
from varprep.errors import RecordError

VARIABLE_COLUMNS = ("enable_thinking", "reasoning_effort", "thinking_budget", "documents")
SETTING_COLUMNS = frozenset(["system", "tools", "chat_template_kwargs", *VARIABLE_COLUMNS, *dialects.COLUMNS])
"""The columns that any chat may have beside its messages."""

_PLAIN_ROLES = ROLES - {"tool"}
_NEVER_IGNORED = frozenset(
    [
        "role",
        "from",
        "content",
        "value",
        "type",
        "text",
        "name",
        "arguments",
        "output",
        "id",
        "tool_call_id",
        "messages",
    ]
)
"""`--ignore text` is about a column, and must not empty every message."""
_FAILURES = (("is_error", True), ("status", "error"))
_NAMES_A_ROLE = re.compile(r"""(?i)['"]\s*(role|from)\s*['"]""")
_OPENS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(['"])(role|from|content)\1\s*:(?=.*['"](content|value|role)['"])""", re.S
)


@dataclass
class _Content:
    """What some parts hold, up to a tool's result."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    images: list[tuple[int, Any]] = field(default_factory=list)
    """Each with the number of `texts` before it."""
    is_cited: bool = False
    """Citations cut a text into parts, even within a sentence."""


class MessageReader:
    """Reads one record. Tools, a system prompt and variables may stand in many places, and it gathers them."""

    __slots__ = ("ignored", "system", "takes_images", "tools", "variables")

    def __init__(self, ignored: Ignored, takes_images: bool = False) -> None:
        self.ignored, self.takes_images = ignored, takes_images
        self.system: Message | None = None
        self.tools: Tools = []
        self.variables: dict[str, Any] = {}

    def read_column(self, given: Any, name: str, *, is_answer: bool) -> list[Message]:
        """The messages of a prompt's or an answer's column."""
        if is_answer:
            _refuse_alternatives(name, decode_json_string(given, repr(name)))
        return self.read(given, name, is_answer=is_answer)

    def read(self, given: Any, name: str, *, is_answer: bool = False) -> list[Message]:
        """The messages of a list, of one message, of a whole request or response, or of any of these as text."""
        value = decode_json_string(given, repr(name)) if type(given) is str else given
        if isinstance(value, dict):
            return self._request(value, name, is_answer)
        if not isinstance(value, list):
            raise wrong_type(repr(name), value, "a list of messages")
        messages: list[Message] = []
        is_plain = True
        for one in value:
            if not isinstance(one, dict):
                raise wrong_type("a message", one, "an object with a role and content")
            role = one.get("role")
            if len(one) == 2 and type(one.get("content")) is str and type(role) is str and role in _PLAIN_ROLES:
                messages.append(one)
            elif len(one) == 2 and (plain := trainers.plain_message(one)):
                messages.append(plain)
            else:
                messages += self._message(one)
                is_plain = False
        if is_plain:
            return messages
        if not is_answer:
            check_first_result(messages)
        return with_whole_turns(messages if "name" in self.ignored else with_speakers(messages))

    def settings(self, columns: Mapping[str, Any]) -> Fields:
        """Take the system prompt, the tools and the variables from a request's keys. Gives the other keys."""
        fields = self._without_ignored(dialects.request(columns))
        if not is_blank(fields.get("stored_prompt")):
            key = written_key(fields, "stored_prompt")
            raise Refusal(
                "missing history",
                f"{quote_names([key])} names a part of the prompt that the provider keeps, and that the record lacks",
                "add that part with --map",
                ignore_remedy([key], "if the record holds all of it"),
            )
        if not is_blank(system := fields.pop("system", None)):
            self._set_system(system)
        for name in VARIABLE_COLUMNS:
            if not is_blank(value := fields.pop(name, None)):
                if name == "enable_thinking" and (value := truth_of(given := value)) is None:
                    raise wrong_type(repr(name), given, "true or false")
                self._set_variables({name: decode_json_string(value, repr(name)) if name == "documents" else value})
        self._take_tools_and_variables(fields)
        return fields

    def _request(self, request: dict[str, Any], name: str, is_answer: bool) -> list[Message]:
        if not _is_request(request):
            return self.read([request], name, is_answer=is_answer)
        fields = self.settings(request)
        _refuse_alternatives(written_key(fields, "messages"), fields["messages"])
        messages = self.read(fields.pop("messages"), name, is_answer=is_answer)
        if messages and is_unfinished(reason := fields.get("finish_reason")):
            messages[-1] = messages[-1] | {CUT_OFF: (written_key(fields, "finish_reason"), reason)}
        texts = [message["content"] for message in messages]
        others = {key: value for key, value in fields.items() if not is_setting(key, value)}
        refuse_unread(others, self.ignored, repr(name), texts.__contains__)
        return messages

    def _without_ignored(self, fields: Fields) -> Fields:
        if not self.ignored:
            return fields
        return {k: value for k, value in fields.items() if k in _NEVER_IGNORED or not is_ignored(k, self.ignored)}

    def _has_ignored(self, given: Mapping[str, Any]) -> bool:
        return any(snake_case(key) in self.ignored for key in given)

    def _set_system(self, given: Any) -> None:
        if not isinstance(given, str | list | dict):
            raise wrong_type("'system'", given, "text")
        is_message = isinstance(given, dict) and ("parts" in given or "role" in given)
        message = dict(given) if isinstance(given, dict) and is_message else {"content": given}
        messages = self._message(message | {"role": "system"})
        if len(messages) > 1 or (messages and self.system and self.system["content"] != messages[0]["content"]):
            raise RecordError("two prompts", "the record has two system prompts that differ. Keep one, with --map.")
        self.system = messages[0] if messages else self.system

    def _set_variables(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            if value is None or snake_case(name) in self.ignored:
                continue
            if self.variables.setdefault(name, value) != value:
                raise RecordError("two prompts", f"the record sets {name!r} to two values. Keep one, with --map.")

    def _take_tools_and_variables(self, fields: Fields) -> None:
        if "tools" in fields and (tools := read_tools(fields.pop("tools"), self.ignored)):
            if self.tools and self.tools != tools:
                raise RecordError("two prompts", "the record has two lists of tools that differ. Keep one, with --map.")
            self.tools = tools
        if not is_blank(given := fields.pop("chat_template_kwargs", None)):
            if not isinstance(variables := decode_json_string(given, "'chat_template_kwargs'"), dict | None):
                raise wrong_type("'chat_template_kwargs'", variables, "an object")
            self._set_variables(variables or {})

    def _message(self, given: Mapping[str, Any]) -> list[Message]:
        """The messages that one stands for: several if it holds tools' results, or a question with its answer."""
        # Before the dialects too, since they may turn a key into parts.
        fields = self._without_ignored(
            dialects.message(self._without_ignored(fields_of(given)) if self.ignored else given)
        )
        role = fields.pop("role", None)
        if not isinstance(role, str):
            return self._from_role_keys(given)
        if role not in ROLES and snake_case(role) in self.ignored:
            return []
        weight = None if trainers.MARKS.isdisjoint(fields) else trainers.take_weight(fields)
        content, reasoning = fields.pop("content", None), fields.pop("reasoning_content", "")
        calls = read_calls(fields.pop("tool_calls"), self.tools, self.ignored) if "tool_calls" in fields else []
        if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        pieces = [_Content([content] if content else [])] if isinstance(content, str) else self._parts(content)
        first = pieces[0]
        assert isinstance(first, _Content)
        if fields and self.takes_images and (key := image_column(fields)):  # as Ollama writes them
            first.images[:0] = [(0, source) for source in sources_in(fields.pop(key), as_written(key), self.ignored)]
        if reasoning and "reasoning" not in self.ignored:
            _add_thought(first, self._text(reasoning, "a message's reasoning"))
        # LangChain lists a call both among the parts and in `tool_calls`.
        first.calls += [call for call in calls if "id" not in call or call not in first.calls]
        details = self._other_keys(fields, role, content, first)
        if content is None and not (
            calls or reasoning or first.images or UNKNOWN in details or self._has_ignored(given)
        ):
            raise RecordError(
                "null field", f"a message of the role {role[:40]!r} has no content. Add it, or remove the message."
            )
        if weight is not None:
            details[WEIGHT] = weight
        messages = []
        is_kept_blank = UNKNOWN in details or (len(pieces) == 1 and not _holds_only_settings(role, content))
        for piece in pieces:
            if isinstance(piece, dict):
                messages.append(piece)
            elif _says_something(message := _message_from(role, piece)) or (piece is first and is_kept_blank):
                messages.append(message | details)
        return messages

    def _other_keys(self, fields: Fields, role: str, content: Any, said: _Content) -> Message:
        """A message's keys beside what it says. `content` is as the record wrote it, and `said` as it was read."""
        details: Message = {}
        if role == "tool":
            rename(fields, "tool_call_id", "call_id")
            if isinstance(fields.get("tool_call_id"), str | int):
                details["tool_call_id"] = fields.pop("tool_call_id")
        if not fields:
            return details
        if role == "assistant" and is_unfinished(fields.get("finish_reason")):
            details[CUT_OFF] = written_key(fields, "finish_reason"), fields.pop("finish_reason")
        lost = unread(fields, self.ignored, lambda value: value == content or _repeats(value, said))
        if role == "tool" and not any(map(str.strip, said.texts)):  # only these say what became of the call
            lost |= {key: value for key, value in fields.items() if (key, value) in _FAILURES}
        if unknown := {as_written(key): value for key, value in lost.items()}:
            details[UNKNOWN] = unknown
        if metadata := {as_written(key): value for key, value in fields.items() if is_bookkeeping(key, value)}:
            details[METADATA] = metadata
        return details

    def _from_role_keys(self, given: Mapping[str, Any]) -> list[Message]:
        """The messages of an object whose keys are roles, such as {"human": ..., "assistant": ...}."""
        said = {trainers.ROLES.get(snake_case(key), snake_case(key)): v for key, v in given.items() if v is not None}
        is_round = {"user", "assistant"} <= said.keys() and said.keys().isdisjoint(["role", "content"])
        if not is_round or len(said) < sum(value is not None for value in given.values()):
            # An item that has text may be a turn of the chat, which nothing should leave out.
            if isinstance(kind := given.get("type"), str) and (
                is_blank(given.get("content")) or snake_case(kind) in self.ignored
            ):
                return self._skip_or_refuse("an item", kind)
            raise RecordError(
                "missing field", f"a message has no 'role' among {list_names(given)}. Add one, with --map."
            )
        turns = [{"role": role, "content": said.pop(role)} for role in ("system", "user", "assistant") if role in said]
        # Its other keys, such as a weight, are the answer's.
        return [message for turn in (*turns[:-1], said | turns[-1]) for message in self._message(turn)]

    def _skip_or_refuse(self, what: str, kind: str) -> list[Message]:
        if snake_case(kind) in self.ignored:
            return []
        if kind == "media" or names_media(snake_case(kind)):
            raise not_text(f"{what} of the type {kind[:40]!r}", [kind])
        cause = f"{what} of the type {kind[:40]!r} would not reach the example"
        raise Refusal("unknown part", cause, RESHAPE, ignore_remedy([kind]))

    def _parts(self, content: Any) -> list[_Content | Message]:
        """What the parts hold, in order: a content, and after each tool's result another."""
        if not isinstance(content, list | dict | str | None):
            raise wrong_type("a message's content", content, "text")
        current = _Content()
        pieces: list[_Content | Message] = [current]
        for part in as_parts(content):
            if isinstance(part, str):
                current.texts.append(part)
                continue
            if not isinstance(part, dict):
                raise wrong_type("a part of a message", part, "text or an object")
            fields = self._without_ignored(dialects.part(part))
            kind = str(fields.pop("type", "text" if "text" in fields or not fields else as_written(next(iter(fields)))))
            kind = snake_case(kind) if snake_case(kind) == "text" else kind
            if kind != "text" and not self.ignored.isdisjoint(map(snake_case, (kind, str(part.get("type") or kind)))):
                continue
            if kind == "tool_call" and "tool_calls" in self.ignored:
                continue
            if not trainers.MARKS.isdisjoint(fields) and trainers.take_weight(fields) not in (None, 1):
                raise partly_trained()
            if kind == "tool_call" and "tool_calls" not in fields:
                current.calls.append(read_call(fields, self.tools, self.ignored))
                continue
            if kind == "tool_call":
                current.calls += read_calls(fields.pop("tool_calls"), self.tools, self.ignored)
            elif kind == "tool_result":
                rename(fields, "part_role", "role")
                result = self._message({"content": "", **fields, "role": "tool"})
                pieces += [*result, current := _Content()]
                continue
            elif kind == "text":
                current.texts.append(self._text(fields.pop("text", ""), "a part's text"))
                current.is_cited |= bool(fields.get("citations"))
            elif kind == "reasoning":
                current.thoughts.append(self._text(fields.pop("text", ""), "a part's reasoning"))
            elif self.takes_images and is_image_part(kind, fields):
                current.images.append((len(current.texts), source_of_part(fields, self.ignored)))
                continue
            elif kind != "settings":
                self._skip_or_refuse("a part", kind)
                continue
            if fields:
                self._take_tools_and_variables(fields)
                refuse_unread(fields, self.ignored, "a part of a message")
        return pieces

    def _text(self, value: Any, what: str) -> str:
        """Text, which may be written as parts in its turn."""
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            first, *others = self._parts(value)
            if isinstance(first, _Content) and not (others or first.calls or first.images):
                return "\n\n".join(first.thoughts + first.texts)
        raise wrong_type(what, value, "text")


def _refuse_alternatives(name: str, answers: Any) -> None:
    if isinstance(answers, list) and len(answers) > 1 and snake_case(name) in ("choices", "candidates"):
        cause = f"{quote_names([name])} has {len(answers)} answers to one request"
        raise Refusal("several answers", cause, "make a record of each with --map")


def _repeats(value: Any, said: _Content) -> bool:
    """Whether a key's value is another spelling of the message's text, its reasoning or its calls."""
    text = "".join(said.texts)
    if isinstance(value, str):
        return value.strip() in (text.strip(), "\n\n".join(said.thoughts).strip())
    if not isinstance(value, list | dict):
        return False
    with contextlib.suppress(RecordError):
        if text.lstrip().startswith(("{", "[")) and decode_json_string(text, "") == value:
            return True
    with contextlib.suppress(RecordError):
        if all(any(same_call(one, call) for call in said.calls) for one in read_calls(value, [], frozenset())):
            return True
    with contextlib.suppress(RecordError):
        reader = MessageReader(frozenset())
        again, *results = reader._parts(value)
        if isinstance(again, _Content) and not (results or again.calls or reader.tools or reader.variables):
            return {*again.texts, *again.thoughts} <= {*said.texts, *said.thoughts}
    return False


def _add_thought(content: _Content, reasoning: str) -> None:
    """Servers often give the same reasoning twice: as one string, and as parts."""
    if "".join(reasoning.split()) == "".join("".join(content.thoughts).split()):
        content.thoughts.clear()
    content.thoughts.insert(0, reasoning)


def _message_from(role: str, content: _Content) -> Message:
    texts = [text for text in content.texts if text]
    message: Message = {"role": role, "content": texts[0] if texts else ""}
    if len(texts) > 1 and content.is_cited:
        message["content"] = "".join(texts)
    elif len(texts) > 1:
        message["content"] = _join_parts(texts) if role == "assistant" else "\n".join(texts)
        message[PARTS] = [{"type": "text", "text": text} for text in texts]
    if content.images:
        parts = [{"type": "text", "text": text} for text in content.texts]
        for place, _ in reversed(content.images):
            parts.insert(place, IMAGE_PART)
        message[PARTS] = [part for part in parts if part.get("text") != ""]
        message[IMAGES] = [source for _, source in content.images]
    if thoughts := [thought for thought in content.thoughts if thought.strip()]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if content.calls:
        message["tool_calls"] = content.calls
    if role != "assistant" and (thoughts or content.calls):
        what = "reasoning" if thoughts else "tool_calls"
        cause = f"a message of the role {role[:40]!r} has {what}, as only an answer can"
        raise Refusal("unused field", cause, RESHAPE, ignore_remedy([what]))
    return message


def _join_parts(texts: list[str]) -> str:
    """An answer's parts may be the chunks of a stream, so a line break is added only where no space parts them."""
    joined = [texts[0]]
    for text in texts[1:]:
        joined.append(text if text[0].isspace() or joined[-1][-1].isspace() else "\n" + text)
    return "".join(joined)


def _holds_only_settings(role: str, content: Any) -> bool:
    """A system message whose parts have no text is there for its tools or variables, and is no empty prompt."""
    return role in ("system", "developer") and isinstance(content, list) and any("text" not in part for part in content)


def _says_something(message: Message) -> bool:
    return bool(message["content"] or "tool_calls" in message or "reasoning_content" in message or IMAGES in message)


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is typed parts, and not just any JSON."""
    parts = [dialects.part(part) if isinstance(part, dict) else {} for part in as_parts(content)]
    kinds = [str(part.get("type")) for part in parts]
    if any(kind == "media" or names_media(snake_case(kind)) for kind in kinds):
        return True
    return bool(kinds) and all(
        kind == "tool_result" or (kind == "text" and "text" in part) for kind, part in zip(kinds, parts, strict=True)
    )


def _is_request(value: Mapping[str, Any]) -> bool:
    return "role" not in value and "messages" in dialects.request(value)


def holds_messages(value: Any) -> bool:
    """Whether a value is messages, or text that spells them as a CSV cell does. They need not be well-formed."""
    if not isinstance(value, str):
        return isinstance(value, list | dict) and bool(roles_in(value[:3] if isinstance(value, list) else value))
    if not value[:20].lstrip().startswith(("[", "{")):
        return False
    # As text, {"user": ..., "assistant": ...} may well be an answer in JSON. But damaged messages must become a bad
    # record, and not be trained as text.
    return bool(_OPENS_MESSAGES.match(value) or (_NAMES_A_ROLE.search(value) and roles_in(value)))


def roles_in(value: Any) -> list[str]:
    """The known roles of the messages in a value, whatever else may be wrong with them."""
    roles = []
    with contextlib.suppress(RecordError, RecursionError):
        value = decode_json_string(value, "")
        if isinstance(value, dict) and _is_request(value):
            value = dialects.request(value)["messages"]
        for one in as_parts(value):
            if isinstance(one, dict):
                fields = dialects.message(one)
                if str(fields.get("role")) in ROLES and not {"content", "tool_calls"}.isdisjoint(fields):
                    roles.append(fields["role"])
                elif {"user", "assistant"} <= {trainers.ROLES.get(key, key) for key in map(snake_case, one)}:
                    roles += ["user", "assistant"]
    return roles
