"""Gemini, as in `google.genai.types`. A part has no type: its one key says what it holds."""

import json
from typing import Any

from varprep.encode.records.keys import Fields, as_parts, drop, drop_setting, fields_of, lift, put, rename

COLUMNS = ("system_instruction",)
SIGNS_OF_A_REQUEST = ("config", "cached_content")
_OF_THE_PROMPT = ("system_instruction", "tools", "cached_content")


def request(fields: Fields) -> None:
    if isinstance(fields.get("config"), dict):  # the SDK keeps parts of the prompt among its settings
        config = fields_of(fields["config"])
        if "contents" in fields or _is_of_the_sdk(config):
            for key in [key for key in config if key in _OF_THE_PROMPT]:
                put(fields, key, config.pop(key))
            fields["config"] = config
            rename(fields, "generation_config", "config")
    rename(fields, "messages", "contents", "candidates")
    rename(fields, "stored_prompt", "cached_content")
    drop(fields, "prompt_feedback")
    drop_setting(fields, "tool_config", "function_calling_config")
    rename(fields, "system", "system_instruction")


def _is_of_the_sdk(config: Fields) -> bool:
    tools = [fields_of(tool) for tool in as_parts(config.get("tools")) if isinstance(tool, dict)]
    has_functions = any("function_declarations" in tool for tool in tools)
    return has_functions or "system_instruction" in config or "cached_content" in config


def message(fields: Fields) -> None:
    if "role" not in fields and isinstance(content := fields.get("content"), dict) and "parts" in content:
        lift(fields, "content")  # a candidate
    if "parts" in fields:
        rename(fields, "content", "parts")
        fields.setdefault("role", "user")
    if fields.get("role") == "model":
        fields["role"] = "assistant"


def part(fields: Fields) -> None:
    if "type" in fields:
        return
    if lift(fields, "function_call"):
        fields["type"] = "tool_call"
        rename(fields, "arguments", "args")
    elif lift(fields, "function_response"):
        fields["type"] = "tool_result"
        rename(fields, "tool_call_id", "id")
        fields["response"] = json.dumps(fields.get("response", {}), ensure_ascii=False, default=str)
        rename(fields, "content", "response")
    elif "inline_data" in fields or "file_data" in fields:
        fields["type"] = "media"
    elif isinstance(fields.get("thought"), bool):
        fields["type"] = "reasoning" if fields.pop("thought") else "text"


def tool(fields: Fields) -> None:
    rename(fields, "tools", "function_declarations")
    rename(fields, "parameters", "parameters_json_schema")
    if isinstance(schema := fields.get("parameters"), dict) and schema.get("type") == "OBJECT":
        fields["parameters"] = _json_schema(schema)


def _json_schema(schema: Any) -> Any:
    """Gemini writes the names of types in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
    }
