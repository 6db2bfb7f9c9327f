"""The chats that a template is probed with. Everything said in them is a word that occurs nowhere else."""

from typing import Any, NamedTuple

from varprep.encode.records.chats import Message

PLAIN = "user assistant user assistant"
OTHERS = (
    "user assistant",
    "system user assistant user assistant",
    "user assistant user",
    "assistant user assistant",
    "system assistant user assistant",
    "user reasoned user reasoned",
    "user assistant assistant user assistant assistant",
    "user assistant system user assistant",
    "user call tool assistant user assistant",
    "user call tool call tool reasoned",
    "user reasoned+call tool reasoned",
    "user calls tool tool assistant",
    "user said+call tool assistant",
    "user call tool user assistant",
    "user call",
)

TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Look a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]


class Probe(NamedTuple):
    """A sample as the template rendered it."""

    messages: list[Message]
    text: str
    turns: list[tuple[int, int, int]]


class Unsure(Exception):
    """Probing failed. The cause reads on from "the chat template", and the remedy leads up to "or pass another"."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"the chat template {cause}. {remedy}, or pass another --chat-template.")


def sample(kinds: str) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, kind in enumerate(kinds.split()):
        message: Message = {"role": kind if kind in ("system", "developer", "user", "tool") else "assistant"}
        if "call" not in kind or "said" in kind:
            message["content"] = f"Qz{index}said"
        if kind == "thought":
            message["content"] = f"<think>\nQz{index}mused\n</think>\n\nQz{index}said"
        if "reasoned" in kind:
            message["reasoning_content"] = f"Qz{index}mused"
        if kind == "tool":
            message.update(name="look_up", tool_call_id=unanswered.pop(0) if unanswered else "call00000")
        if "call" in kind:
            # Mistral's templates demand nine characters.
            unanswered = [f"call{index}000{number}" for number in range(2 if "calls" in kind else 1)]
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": "look_up", "arguments": {"word": f"Qz{id_}"}}}
                for id_ in unanswered
            ]
        messages.append(message)
    return messages


def words_of(message: Message) -> list[str]:
    """The words that mark a sample's message in the text."""
    asked = [call["function"]["arguments"]["word"] for call in message.get("tool_calls", ())]
    return [word for word in (message.get("reasoning_content"), message.get("content"), *asked) if word]
