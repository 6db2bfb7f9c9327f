"""Puts messages in the form that one template reads."""

import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class MessageForm:
    """The default is what transformers passes: no null values, and reasoning under `thinking` as well."""

    parts: bool = False
    """Content is a list of typed parts."""
    reasoning_key: str | None = None
    """One more key for the reasoning."""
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
        for key in _REASONING_KEYS:
            if key in message:
                reasoning = message[key]
                message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
                if self.reasoning_key:
                    message[self.reasoning_key] = reasoning
                break
        if self.no_content:
            message.setdefault("content", *self.no_content)
        if self.parts and message.get("content") is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return message


def reasoning_of(message: Message) -> Any:
    return message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")


def _with_text_arguments(call: Message) -> Message:
    if "function" in call:
        return {**call, "function": _with_text_arguments(call["function"])}
    arguments = call.get("arguments", {})
    return call if isinstance(arguments, str) else {**call, "arguments": json.dumps(arguments, ensure_ascii=False)}
