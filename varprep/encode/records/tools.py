"""Tool definitions and tool calls in OpenAI's form, with decoded arguments.

A table gives each object the keys of all the others in its column, as nulls. Those nulls are removed here. What was
stored as JSON text has only the nulls that its author wrote, and keeps them.
"""

from typing import Any

from varprep.encode import dialects
from varprep.encode.records.chats import Tools
from varprep.encode.records.field_values import decode_json_string, wrong_type
from varprep.encode.records.keys import Fields, as_written, drop, is_blank, rename, snake_case
from varprep.encode.records.unused_keys import Ignored, is_ignored, refuse_unread
from varprep.errors import RecordError

FUNCTION_KEYS = ("name", "description", "parameters")


def read_tools(given: Any, ignored: Ignored) -> Tools:
    """The tools of a list, of one tool, of a group of them, or of any of these as JSON text."""
    if "tools" in ignored or (isinstance(given, str) and is_blank(given)):
        return []
    value = decode_json_string(_without_nulls(given), "'tools'")
    if not isinstance(value, list | dict | None):
        raise wrong_type("'tools'", value, "a list")
    listed = [value] if isinstance(value, dict) else value or []
    return [tool for one in listed for tool in _tools(decode_json_string(one, "a tool"), ignored)]


def _tools(tool: Any, ignored: Ignored) -> Tools:
    if not isinstance(tool, dict):
        raise wrong_type("a tool", tool, "an object")
    function = tool.get("function")
    if isinstance(function, dict) and tool.keys() == {"type", "function"} and function.keys() <= {*FUNCTION_KEYS}:
        return [tool]
    fields = dialects.tool(tool)
    if "tools" in fields:
        group = read_tools(fields.pop("tools"), ignored)
        if fields.get("name") == "functions":  # harmony's namespace
            del fields["name"]
        others = {key: value for key, value in fields.items() if not is_ignored(key, ignored)}
        return [*group, {as_written(key): value for key, value in others.items()}] if others else group
    if "name" not in fields:  # a provider's built-in tool, which only a template can make sense of
        return [tool] if fields else []
    if isinstance(schema := fields.get("parameters"), str) and schema.lstrip().startswith("{"):
        fields["parameters"] = decode_json_string(schema, "a tool's 'parameters'")
    function = {
        str(key) if snake_case(as_written(key)) in FUNCTION_KEYS or key in FUNCTION_KEYS else as_written(key): value
        for key, value in fields.items()
        if key in FUNCTION_KEYS or not is_ignored(key, ignored)
    }
    return [{"type": "function", "function": function}]


def holds_tools(value: Any) -> bool:
    """Whether a list is of tool definitions."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and {"name", "parameters"} <= dialects.tool(first).keys()


def _without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {key: one if type(one) is str else _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if type(value) is list else value


def read_calls(given: Any, tools: Tools, ignored: Ignored) -> list[dict[str, Any]]:
    """The calls of a list, of one call, or of either as JSON text."""
    value = decode_json_string(given, "a tool call") if given else []
    calls = []
    for one in value if type(value) is list else [value]:
        call = decode_json_string(one, "a tool call")
        if not isinstance(call, dict):
            raise wrong_type("a tool call", call, "an object")
        fields = dialects.part(call)
        if isinstance(kind := fields.get("type"), str) and " " not in kind:
            drop(fields, "type")
        calls.append(read_call(fields, tools, ignored, is_text=isinstance(given, str) or isinstance(one, str)))
    return calls


def read_call(fields: Fields, tools: Tools, ignored: Ignored, *, is_text: bool = False) -> dict[str, Any]:
    rename(fields, "arguments", "parameters", "input", "args")
    rename(fields, "id", "call_id", "tool_call_id")
    name, given, call_id = fields.pop("name", None), fields.pop("arguments", ""), fields.pop("id", "")
    if not isinstance(name, str) or not name.strip():
        raise RecordError("missing field", "a tool call has no function name. Add it, or remove the call.")
    arguments = {} if given == "" else decode_json_string(given, "a tool call's 'arguments'")
    refuse_unread(fields, ignored, "a tool call", lambda value: value == arguments)
    if not isinstance(arguments, dict):
        raise wrong_type("a tool call's 'arguments'", arguments, "an object")
    if not isinstance(call_id, str | int):
        raise wrong_type("a tool call's 'id'", call_id, "text")
    if arguments is given and not is_text:
        declared = next((tool["function"] for tool in tools if _get(tool.get("function"), "name") == name), None)
        arguments = _without_undeclared_nulls(arguments, _get(declared, "parameters"))
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id == "" else {"id": call_id, **call}


def same_call(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two calls that have been read name one function with the same arguments, nulls aside."""
    return bool(_without_nulls(one["function"]) == _without_nulls(other["function"]))


def _without_undeclared_nulls(value: Any, schema: Any) -> Any:
    if type(value) is list:
        return [_without_undeclared_nulls(item, _get(schema, "items")) for item in value]
    if type(value) is not dict:
        return value
    properties = _get(schema, "properties") or schema
    return {
        key: _without_undeclared_nulls(item, _get(properties, key))
        for key, item in value.items()
        if item is not None or isinstance(_get(properties, key), dict)
    }


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None
