"""Special tokens typed in a message stay text, so that a record can't forge a turn.

They are hidden while the template renders. The template's own special tokens then become aliases, and the typed ones
come back. A copy of the tokenizer that knows the aliases, and reads every special token as text, encodes the result:
still in one piece, so nothing merges differently.
"""

import functools
import itertools
import re
import uuid
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import orjson

from varprep.base.arrays import Ints
from varprep.encode.chat import Template
from varprep.encode.records.chats import Chat
from varprep.encode.tokenizer.engine import Engine, load_engine
from varprep.encode.tokenizer.offsets import any_of
from varprep.errors import RecordError

_NONCE = f"{uuid.uuid4().int % 10**24:024}"
"""No record holds this, and no id depends on it. Digits pass through filters and normalizers unchanged."""
_HIDDEN = re.compile(_NONCE + r"(\d{10})")


class Shield:
    def __init__(self, definition: bytes, markers: Collection[str]) -> None:
        self._definition = definition
        added = load_engine(definition).added
        self._tokens = {index: token for index, token in added.items() if token.special or token.content in markers}
        self._ids = {token.content: index for index, token in self._tokens.items()}
        self._typed = re.compile(any_of(self._ids))
        self._typed_in_json = re.compile(any_of(orjson.dumps(text)[1:-1].decode() for text in self._ids).encode())

    def hide(self, chat: Chat) -> Chat | None:
        """The chat with its special tokens hidden, or None if it has none."""
        parts = [chat.messages, chat.tools, chat.variables]
        try:
            if not self._typed_in_json.search(orjson.dumps(parts)):
                return None
        except TypeError:  # orjson refuses some values that a template takes, such as very large integers
            pass
        messages, tools, variables = hidden = self._hidden(parts)
        return None if hidden == parts else Chat(messages, tools, variables)

    def reveal(self, text: str, cuts: Sequence[int]) -> tuple[str, list[int]]:
        """A hidden chat's rendered text, and its cuts, as `engine` reads them."""
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        pieces = [self._typed.sub(lambda match: _alias(self._ids[match[0]]), piece) for piece in pieces]
        pieces = [_HIDDEN.sub(lambda match: self._tokens[int(match[1])].content, piece) for piece in pieces]
        return "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))

    @functools.cached_property
    def engine(self) -> Engine:
        aliases = (token._replace(content=_alias(index), special=False) for index, token in self._tokens.items())
        markers = (token._replace(special=True) for token in self._tokens.values() if not token.special)
        return load_engine(self._definition, (*aliases, *markers))

    def restore(self, ids: Ints) -> Ints:
        """Turn the ids that `engine` gave into the tokenizer's own."""
        restored: Ints = self._originals[ids]
        return restored

    @functools.cached_property
    def _originals(self) -> Ints:
        originals = np.arange(len(self.engine.vocabulary), dtype=np.int32)
        for index in self._tokens:
            originals[self.engine.id_of(_alias(index))] = index
        return originals

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._typed.sub(lambda match: f"{_NONCE}{self._ids[match[0]]:010}", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=8)
def shield_for(definition: bytes, markers: frozenset[str]) -> Shield:
    return Shield(definition, markers)


def turn_markers(template: Template, engine: Engine) -> frozenset[str]:
    """The added tokens that open and close turns. Some tokenizers don't flag them as special."""
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]
    try:
        text, spans, _ = template.render(messages)
    except RecordError:
        text, spans = "", []
    opening = text[: spans[0][1]] if spans else ""
    found = re.findall(any_of(token.content for token in engine.added.values()), opening)
    # A header may hold reasoning tags or a run of spaces, and those are at home in a message too.
    return frozenset([template.stop, *(one for one in found if one[0] in "<[" and "think" not in one.lower())])


def _alias(index: int) -> str:
    return f"q{_NONCE}q{index}q"
