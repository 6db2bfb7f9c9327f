"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` of `langchain_core` save them."""

from varprep.encode.records.keys import Fields, drop, fields_of, lift, put, rename

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}


def message(fields: Fields) -> None:
    if fields.get("type") == "constructor" and isinstance(fields.get("kwargs"), dict):
        drop(fields, "lc", "type", "id")
        lift(fields, "kwargs")
    written_type = str(fields.get("type"))
    if (kind := written_type.removesuffix("MessageChunk").lower()) in _ROLES:
        lift(fields, "data")
        if written_type.endswith("MessageChunk"):
            drop(fields, "chunk_position")
            fields["is_chunk"] = True
        drop(fields, "type", "artifact")  # an artifact is the part of a result that the model is not sent
        if role := _ROLES[kind]:
            fields.setdefault("role", role)
        if fields.get("example") is False:
            drop(fields, "example")
    lift(fields, "additional_kwargs")
    if isinstance(fields.get("response_metadata"), dict):
        metadata = fields_of(fields["response_metadata"])
        for key in ("finish_reason", "stop_reason", "done_reason"):
            if key in metadata:
                put(fields, "finish_reason", metadata[key])


def part(fields: Fields) -> None:
    kind = fields.get("type")
    if kind == "tool_call":
        rename(fields, "arguments", "args")
    elif kind == "reasoning":
        rename(fields, "text", "reasoning")
