"""Renders a chat once, and works out which part of the text the template wrote for each assistant message."""

from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import Any

from jinja2 import TemplateError

from varprep.encode.chat.budget import STEPS, Budget, OverBudget
from varprep.encode.chat.compiler import Loops, Marks, Program, Tags
from varprep.encode.records.chats import Message
from varprep.errors import RecordError

Span = tuple[int, int, int]
"""A message's index, and a start and an end in characters."""

ENDLESS = "endless template"


def unreliable_mask_error(cause: str) -> RecordError:
    return RecordError(
        "no reliable mask",
        f"can't tell which text to train on: {cause}. Fix the chat, or pass another --chat-template.",
    )


class Trace:
    """One render. Raises RecordError if the template rejects the chat."""

    __slots__ = ("joined", "loops", "messages", "offsets", "pieces", "tags", "text")

    def __init__(self, program: Program, variables: dict[str, Any]) -> None:
        self.messages: list[Message] = variables["messages"]
        self.loops: Loops = []
        self.tags: Tags = []
        self.joined = False
        """Whether `turns` found that the template made one turn of several assistant messages."""
        try:
            self.pieces = program.run(variables, Budget(variables), self.loops, self.tags)
            self.text = "".join(self.pieces)
        except (OverBudget, RecursionError, MemoryError):
            raise RecordError(
                ENDLESS,
                f"the chat template renders without end (over {STEPS:,} steps, or calls nested too deep). "
                "Fix it, or pass another --chat-template.",
            ) from None
        except Exception as error:
            # A template is a program, and can fail in any way that Python can.
            cause = str(error) if isinstance(error, TemplateError) else f"{type(error).__name__}: {error}"
            cause = " ".join(cause.split())[:300].rstrip(".")
            raise RecordError(
                "rejected by the chat template",
                f"the chat template rejects this chat: {cause}. Fix the chat, or pass another --chat-template.",
            ) from None
        self.offsets = [0, *accumulate(map(len, self.pieces))]

    def turns(self, chosen: Collection[int]) -> list[Span]:
        """What the chosen loops wrote for each assistant message, with its header and whatever follows its stop."""
        messages = self.messages
        written: list[tuple[Message, int, int]] = []
        for number, sink, marks in self.loops:
            if number in chosen:
                if sink is self.pieces:
                    offsets = self.offsets
                    for (item, start), (_, end) in pairwise(marks):
                        if type(item) is dict and item.get("role") == "assistant":
                            written.append((item, offsets[start], offsets[end]))
                else:
                    written += self._locate(sink, marks)
        turns = []
        index = -1
        try:
            for item, start, end in written:
                index += 1
                while messages[index] is not item:
                    index += 1
                turns.append((index, start, end))
        except IndexError:
            return self._match_copies(written)
        return turns

    def _locate(self, sink: Any, marks: Marks) -> list[tuple[Message, int, int]]:
        """Find the text that a loop wrote to a macro, a block or a variable. It must fit in only one way."""
        text = self.text
        found = []
        position = 0
        for (item, start), (_, end) in pairwise(marks):
            written = sink[start:end]
            piece = "".join(part for part in written if isinstance(part, str)) if type(sink) is list else written
            # The template may trim the whole.
            for form in (piece, piece.lstrip(), piece.rstrip(), piece.strip()):
                if (at := text.find(form, position)) >= 0:
                    break
            else:
                raise unreliable_mask_error("the template changes a turn after writing it")
            found.append((item, form, at))
            position = at + len(form)
        turns = []
        position = len(text)
        for item, form, at in reversed(found):
            position = text.rfind(form, 0, position)
            if form and type(item) is dict and item.get("role") == "assistant":
                if position != at:
                    raise unreliable_mask_error("the text of a turn occurs twice")
                turns.append((item, at, at + len(form)))
        return turns[::-1]

    def _match_copies(self, written: list[tuple[Message, int, int]]) -> list[Span]:
        """For a template that rebuilds the messages, match by order. Where it joined a run of them, name the last."""
        roles = [message["role"] for message in self.messages]
        indexes = [index for index, role in enumerate(roles) if role == "assistant"]
        self.joined = len(indexes) != len(written)
        if self.joined:
            indexes = [index for index in indexes if roles[index + 1 : index + 2] != ["assistant"]]
        if len(indexes) != len(written):
            raise unreliable_mask_error("the template adds, drops or repeats assistant turns")
        return [(index, start, end) for index, (_, start, end) in zip(indexes, written, strict=True)]

    def tagged(self) -> list[tuple[int, int]]:
        """The start and end of each `generation` block."""
        return [(self.offsets[start], self.offsets[end]) for _, start, end in self.tags]
