"""Puts messages in the form that one template reads."""

import json

from varprep.base.frozen import frozen
from varprep.encode.records.chats import IMAGES, PARTS, UNKNOWN, Message


@frozen
class MessageForm:
    """The default is what transformers passes: no null values, and reasoning under `thinking` as well."""

    parts: bool = False
    """Content is a list of typed parts."""
    joins_parts: bool = False
    """Content may be such a list, which the template then joins in its own way."""
    reasoning_key: str | None = None
    """One more key for the reasoning."""
    writes_reasoning: bool = False
    no_content: tuple[str | None, ...] = ()
    """What stands for a missing content, if the template needs something there."""
    arguments_as_text: bool = False
    """A tool call's arguments are a JSON string."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The messages for the template. Those given are never changed."""
        parts = self.parts
        return [
            message if len(message) == 2 and not parts and message.get("content") is not None else self._adapt(message)
            for message in messages
        ]

    def _adapt(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        parts = message.pop(PARTS, None)
        if UNKNOWN in message:
            message = message.pop(UNKNOWN) | message
        if "reasoning_content" in message:
            message.setdefault("thinking", message["reasoning_content"])
            if self.reasoning_key:
                message[self.reasoning_key] = message["reasoning_content"]
        if "tool_calls" in message and not message.get("content") and self.no_content == (None,):
            message["content"] = None
        if self.no_content:
            message.setdefault("content", *self.no_content)
        if message.pop(IMAGES, None) is not None or (parts and self.joins_parts):
            message["content"] = parts
        elif self.parts and message.get("content") is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return message


def _with_text_arguments(call: Message) -> Message:
    if "function" in call:
        return {**call, "function": _with_text_arguments(call["function"])}
    arguments = call.get("arguments", {})
    return call if isinstance(arguments, str) else {**call, "arguments": json.dumps(arguments, ensure_ascii=False)}
