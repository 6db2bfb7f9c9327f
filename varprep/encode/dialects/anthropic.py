"""Anthropic's Messages, as in `anthropic.types`. Results are parts of a user's message."""

from varprep.encode.records.keys import Fields, drop, drop_setting, rename


def request(fields: Fields) -> None:
    drop_setting(fields, "thinking", "type", "budget_tokens", "display")


def message(fields: Fields) -> None:
    rename(fields, "finish_reason", "stop_reason")


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "thinking":
        fields["type"] = "reasoning"
        rename(fields, "text", "thinking")
    elif kind == "redacted_thinking":
        fields["type"] = "settings"
        drop(fields, "data")
    elif kind == "tool_use":
        fields["type"] = "tool_call"
        rename(fields, "arguments", "input")
    elif kind == "tool_result":
        rename(fields, "tool_call_id", "tool_use_id")


def tool(fields: Fields) -> None:
    if "input_schema" in fields:
        rename(fields, "parameters", "input_schema")
        drop(fields, "cache_control")
        if fields.get("type") == "custom":
            drop(fields, "type")
