"""The text of many tokens at once. A table of each token's bytes is hundreds of times faster than decoding."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Ints, ends_of
from varprep.base.frozen import frozen
from varprep.encode.tokenizer.engine import Engine
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.model.contents import TOKENIZER_FOLDER

END = "\0"
"""Follows each example. Where a text has this character itself, it is spelt as a space."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256))
"""Byte-level vocabularies write the bytes that aren't visible as the characters from 256 on."""


@frozen
class TokenBytes:
    table: pa.Array
    """The UTF-8 bytes of each id, then a line break and last `END`. A character may span tokens."""

    @classmethod
    def of(cls, attachments: Mapping[str, bytes], *, markup: bool) -> "TokenBytes":
        """For the tokenizer among a dataset's attachments. Without `markup`, a special token is a line break."""
        engine = stored_tokenizer(attachments).engine
        spell = _speller(engine)
        spelt = [b"" if index in engine.added else spell(token) for index, token in enumerate(engine.vocabulary)]
        for index, token in engine.added.items():
            spelt[index] = token.content.encode() if markup or not token.special else b"\n"
        return cls(arrow.strings([*(token.replace(END.encode(), b" ") for token in spelt), b"\n", END.encode()]))

    @property
    def line_break(self) -> int:
        """An id for a line break. The vocabulary's own ids are all below it."""
        return len(self.table) - 2

    def spell(self, ids: Ints, lengths: Ints) -> tuple[bytes, Ints]:
        """The bytes of examples that lie end to end, with `END` after each, and where each token or `END` starts."""
        spelt = self.table.take(arrow.flat(np.insert(ids.astype(np.int32), ends_of(lengths), len(self.table) - 1)))
        _, offsets, data = spelt.buffers()
        starts = np.frombuffer(offsets, np.int64, len(spelt) + 1)
        return data[: starts[-1]].to_pybytes(), starts[:-1]


def stored_tokenizer(attachments: Mapping[str, bytes]) -> Tokenizer:
    return Tokenizer.from_files({name.removeprefix(TOKENIZER_FOLDER): data for name, data in attachments.items()})


def _speller(engine: Engine) -> Callable[[str], bytes]:
    """How this kind of vocabulary writes a token, judged by what it makes of two words."""
    try:
        sample = "".join(engine.vocabulary[index] for index in engine.encode_one("a b"))
    except Exception:  # a vocabulary of whole words that has no token for unknown ones
        sample = ""
    if "Ġ" in sample:
        return lambda token: token.translate(_BYTE_OF).encode("latin-1", "replace")
    if "</w>" in sample:
        return lambda token: token.replace("</w>", " ").encode()
    if "▁" in sample or " " in sample:
        return _with_byte_fallback
    prefix = engine.continuation
    return lambda token: (token[len(prefix) :] if prefix and token.startswith(prefix) else f" {token}").encode()


def _with_byte_fallback(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
