"""Amazon Bedrock's Converse, as in botocore's model of `bedrock-runtime`. A part's one key says what it holds."""

import json

from varprep.encode.records.keys import Fields, drop, lift, rename

COLUMNS = ("tool_config",)


def request(fields: Fields) -> None:
    if isinstance(config := fields.get("tool_config"), dict) and "tools" in config:
        lift(fields, "tool_config")


def message(fields: Fields) -> None:
    if "role" not in fields and isinstance(output := fields.get("output"), dict) and "message" in output:
        lift(fields, "output")
        lift(fields, "message")


def part(fields: Fields) -> None:
    if "type" in fields:
        return
    if lift(fields, "tool_use"):
        fields["type"] = "tool_call"
        rename(fields, "id", "tool_use_id")
        rename(fields, "arguments", "input")
    elif lift(fields, "tool_result"):
        fields["type"] = "tool_result"
        rename(fields, "tool_call_id", "tool_use_id")
        if isinstance(fields.get("content"), list):
            fields["content"] = list(map(_result_part, fields["content"]))
    elif lift(fields, "reasoning_content"):
        lift(fields, "reasoning_text")
        drop(fields, "redacted_content")
        fields["type"] = "reasoning"
    elif "cache_point" in fields:
        drop(fields, "cache_point")
        fields["type"] = "settings"


def _result_part(block: object) -> object:
    if not isinstance(block, dict):
        return block
    given = {key: value for key, value in block.items() if value is not None}
    if given.keys() == {"json"}:
        return {"type": "text", "text": json.dumps(given["json"], ensure_ascii=False, default=str)}
    return {"type": next(iter(given), "text"), **given}


def tool(fields: Fields) -> None:
    if "cache_point" in fields:
        drop(fields, "cache_point")
    if lift(fields, "tool_spec"):
        if isinstance(schema := fields.get("input_schema"), dict) and schema.keys() == {"json"}:
            fields["input_schema"] = schema["json"]
        rename(fields, "parameters", "input_schema")
