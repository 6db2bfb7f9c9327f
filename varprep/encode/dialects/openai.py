"""OpenAI's Chat Completions, as in `openai.types.chat`, and what compatible servers add for reasoning."""

from varprep.encode.records.keys import Fields, as_parts, drop, is_blank, lift, rename

COLUMNS = ("functions",)


def request(fields: Fields) -> None:
    if "custom_id" in fields or "status_code" in fields:  # a line of a batch
        lift(fields, "body")
    rename(fields, "tools", "functions")
    choices = fields.get("choices")
    has_several = isinstance(choices, list) and len(choices) > 1 and all(map(_is_a_choice, choices))
    if has_several or str(fields.get("object")) == "chat.completion":
        rename(fields, "messages", "choices")


def _is_a_choice(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("message"), dict)


def message(fields: Fields) -> None:
    if "role" not in fields:
        if isinstance(choices := fields.get("choices"), list) and len(choices) == 1:
            fields["choices"] = choices[0]
            lift(fields, "choices")
        lift(fields, "message")
    if fields.get("done") is True:  # Ollama
        drop(fields, "done")
        rename(fields, "finish_reason", "done_reason")
    if fields.get("role") == "tool":
        rename(fields, "name", "tool_name")  # Ollama
    if fields.get("role") == "function":
        fields["role"] = "tool"
    rename(fields, "tool_calls", "function_call")
    if "refusal" in fields and is_blank(fields.get("content")):
        rename(fields, "content", "refusal")
    rename(fields, "reasoning_content", "reasoning", "thinking")  # vLLM and OpenRouter; Ollama
    for key in ("reasoning_details", "thinking_blocks"):  # OpenRouter; LiteLLM
        if isinstance(fields.get(key), list):
            fields["content"] = fields.pop(key) + as_parts(fields.get("content"))


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "function" or (kind in (None, "tool_call") and "function" in fields):
        drop(fields, "type")
        lift(fields, "function")
        fields["type"] = "tool_call"
    elif kind == "refusal":
        fields["type"] = "text"
        rename(fields, "text", "refusal")
    elif kind in ("reasoning.text", "reasoning.summary"):
        fields["type"] = "reasoning"
        rename(fields, "text", "summary")
    elif kind == "reasoning.encrypted":
        fields["type"] = "settings"
        drop(fields, "data")


def tool(fields: Fields) -> None:
    if fields.get("type") == "function":
        drop(fields, "type")
    lift(fields, "function")
