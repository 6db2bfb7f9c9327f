"""OpenAI's Responses, as in `openai.types.responses`. A call, a result and a thought are each an item of their own."""

from varprep.encode.records.keys import Fields, drop, drop_setting, is_blank, rename

COLUMNS = ("instructions",)
SIGNS_OF_A_REQUEST = ("previous_response_id", "object", "text", "reasoning")
_UNFINISHED = ("incomplete", "failed", "cancelled", "in_progress", "queued")


def request(fields: Fields) -> None:
    is_request = "input" in fields and not fields.keys().isdisjoint(["model", "instructions", "previous_response_id"])
    is_response = fields.get("object") == "response" or ("status" in fields and isinstance(fields.get("output"), list))
    rename(fields, "system", "instructions")
    rename(fields, "stored_prompt", "previous_response_id")
    drop_setting(fields, "text", "format", "verbosity")
    drop_setting(fields, "reasoning", "effort", "summary", "generate_summary", "context", "mode", "experimental")
    if is_request or is_response:
        rename(fields, "stored_prompt", *(key for key in ("conversation", "prompt") if _is_an_id(fields.get(key))))
    if is_response:
        rename(fields, "messages", "output")
        _cut_off(fields)
        drop(fields, "incomplete_details")
    elif is_request and not {"messages", "contents"} & fields.keys():
        rename(fields, "messages", "input")
        if isinstance(question := fields.get("messages"), str):
            fields["messages"] = [{"role": "user", "content": question}]


def _is_an_id(value: object) -> bool:
    return (isinstance(value, dict) and "id" in value) or (isinstance(value, str) and value.startswith("conv_"))


def message(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "message":
        drop(fields, "type", "phase")
    elif "role" in fields:
        if fields.get("phase") in ("commentary", "final_answer"):
            drop(fields, "phase")
        return
    elif kind == "function_call":
        call = {key: fields.pop(key) for key in ("name", "arguments") if key in fields}
        fields.update(role="assistant", tool_calls=[call | {"id": fields.pop("call_id", None)}])
    elif kind == "function_call_output":
        fields["role"] = "tool"
        rename(fields, "tool_call_id", "call_id")
        rename(fields, "content", "output")
    elif kind == "reasoning":
        thought = fields.pop("summary" if is_blank(fields.get("content")) else "content", [])
        fields.update(role="assistant", content=[{"type": "reasoning", "text": thought}])
    else:
        return
    drop(fields, "type")
    _cut_off(fields)


def _cut_off(fields: Fields) -> None:
    if fields.get("status") in _UNFINISHED:
        rename(fields, "finish_reason", "status")


def part(fields: Fields) -> None:
    if fields.get("type") in ("input_text", "output_text", "summary_text", "reasoning_text"):
        fields["type"] = "text"
