"""Tool definitions and tool calls in OpenAI's form, with decoded arguments.

A table gives each object the keys of all the others in its column, as nulls. Those nulls are removed here. What was
stored as JSON text has only the nulls that its author wrote, and keeps them.
"""

from typing import Any

from varprep.encode.records.dialects import ARGUMENTS, TOOL_KEYS
from varprep.encode.records.fields import decoded, wrong_type
from varprep.errors import RecordError

Tools = list[dict[str, Any]]


def read_tools(written: Any, *, wrap: bool) -> Tools | None:
    """A record's tools. With `wrap`, bare functions are put in OpenAI's envelope, as Anthropic's always are."""
    tools = decoded(_without_nulls(written), "'tools'") if written != "" else None
    tools = [tools] if isinstance(tools, dict) else tools
    if not tools:
        return None
    if not isinstance(tools, list):
        raise wrong_type("'tools'", tools, "a list")
    return [_tool(decoded(tool, "a tool"), wrap) for tool in tools]


def _tool(tool: Any, wrap: bool) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise wrong_type("a tool", tool, "an object")
    if "function" in tool or (not wrap and TOOL_KEYS.keys().isdisjoint(tool)):
        return tool
    return {"type": "function", "function": {TOOL_KEYS.get(key, key): value for key, value in tool.items()}}


def _without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {key: one if type(one) is str else _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if type(value) is list else value


def read_calls(written: Any, tools: Tools | None) -> list[dict[str, Any]]:
    """The calls of a list, of one call, or of either as JSON text."""
    value = decoded(written, "a tool call") if written else []
    is_text = isinstance(written, str)
    return [_call(one, tools, is_text or isinstance(one, str)) for one in (value if type(value) is list else [value])]


def _call(written: Any, tools: Tools | None, is_text: bool) -> dict[str, Any]:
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
    given: Any = next((function[key] for key in ARGUMENTS if function.get(key) not in (None, "")), {})
    arguments = decoded(given, "a tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise wrong_type("a tool call's 'arguments'", arguments, "an object")
    if arguments is given and not is_text:
        functions = (tool.get("function", tool) for tool in tools or ())
        declared = next((one for one in functions if _get(one, "name") == function["name"]), None)
        arguments = _without_undeclared_nulls(arguments, _get(declared, "parameters"))
    others = {key: value for key, value in function.items() if value is not None and key not in ARGUMENTS[1:]}
    return {**call, "function": {**others, "arguments": arguments}}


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
