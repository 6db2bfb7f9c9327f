"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` of `langchain_core` save them."""

from varprep.encode.records.keys import Fields, as_parts, drop, fields_of, is_blank, lift, put, rename

_CALL_KEYS = {"id", "type", "function", "index"}
_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}


def message(fields: Fields) -> None:
    if fields.get("type") == "constructor" and isinstance(fields.get("kwargs"), dict):
        drop(fields, "lc", "type", "id")
        lift(fields, "kwargs")
    if isinstance(kind := fields.get("type"), str) and kind in _ROLES:
        lift(fields, "data")
        drop(fields, "type", "artifact")  # an artifact is the part of a result that the model is not sent
        if role := _ROLES[kind]:
            fields.setdefault("role", role)
        if fields.get("example") is False:
            drop(fields, "example")
    if not is_blank(fields.get("tool_calls")):
        _drop_repeated_calls(fields)
    lift(fields, "additional_kwargs")
    if isinstance(fields.get("response_metadata"), dict):
        metadata = fields_of(fields["response_metadata"])
        for key in ("finish_reason", "stop_reason", "done_reason"):
            if key in metadata:
                put(fields, "finish_reason", metadata[key])


def _drop_repeated_calls(fields: Fields) -> None:
    """`tool_calls` is parsed from the provider's own form, which stays in `additional_kwargs`."""
    provided = fields.get("additional_kwargs")
    if not isinstance(provided, dict) or _ids(calls := provided.get("tool_calls")) != _ids(fields["tool_calls"]):
        return
    if all(map(_is_only_a_call, as_parts(calls))):
        fields["additional_kwargs"] = {key: value for key, value in provided.items() if key != "tool_calls"}


def _is_only_a_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) and call.keys() <= _CALL_KEYS else None
    return isinstance(function, dict) and function.keys() <= {"name", "arguments"}


def _ids(calls: object) -> list[object]:
    return [call.get("id") if isinstance(call, dict) else call for call in as_parts(calls)]


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "tool_call":
        rename(fields, "arguments", "args")
    elif kind == "reasoning":
        rename(fields, "text", "reasoning")
    if isinstance(extras := fields.get("extras"), dict) and extras.keys() <= {"signature"}:
        drop(fields, "extras")
