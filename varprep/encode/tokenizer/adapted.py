"""A tokenizer as fastokens needs it, if it splits off every digit first or has no token for some bytes, as SmolLM2's.

fastokens is ten times slower with that `Digits` step than without. An added token splits a text in the same way and
costs it nothing. So it gets the tokenizer without the step, and with every numeric character as an added token.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tokenizers

from varprep.base.arrays import ends_of, span_indexes, starts_of, take_spans
from varprep.encode.tokenizer.engine import Engine, FlatIds
from varprep.encode.tokenizer.overlay import added_token

_END_OF_NUMERALS = 0x20000  # Unicode's later planes have none
_PRE_TOKENIZERS: Any = tokenizers.pre_tokenizers  # those of the 0.x line, the only one that gets an accelerator


class AdaptedTokenizer:
    """Two things get placeholders, which are ids beyond the vocabulary.

    One is a numeral other than 0 to 9, such as ½, since it may be several tokens. The other is a byte with no token:
    `tokenizers` leaves it out, but fastokens would fail.
    """

    def __init__(self, definition: dict[str, Any], engine: Engine, numerals: Sequence[str]) -> None:
        model, self._first_byte = definition["model"], len(engine.vocabulary)
        missing = _missing_bytes(model)
        self._first_numeral = self._first_byte + len(missing)
        each = list(map(engine.encode_one, numerals))  # `encode` may start threads, and this process may yet fork
        self._spelt = FlatIds.of(each)
        added = [
            added_token({"content": numeral, "normalized": False})._asdict()
            | {"id": ids[0] if numeral.isascii() and len(ids) == 1 else placeholder}
            for placeholder, (numeral, ids) in enumerate(zip(numerals, each, strict=True), self._first_numeral)
        ]
        # It takes no gap in the model's ids, where added tokens stand. No text can spell these, which have a space.
        fillers = {f" {id}": id for id in set(range(self._first_byte)).difference(model["vocab"].values())}
        placeholders = {byte: id for id, byte in enumerate(missing, self._first_byte)}
        self.definition = definition | {
            "model": model | {"vocab": model["vocab"] | fillers | placeholders},
            "added_tokens": [*definition["added_tokens"], *added],
        }
        """The tokenizer.json for fastokens."""

    @classmethod
    def of(cls, definition: dict[str, Any], engine: Engine) -> "AdaptedTokenizer | None":
        """None for a tokenizer that needs no change, or one whose ids this could change."""
        match definition.get("pre_tokenizer"):
            case {"pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"} as rest]}:
                if rest.get("add_prefix_space") or definition.get("normalizer"):
                    return None
            case {"type": "ByteLevel"} if _missing_bytes(definition["model"]):
                return cls(definition, engine, ())
            case _:
                return None
        numerals = _numerals()
        if not set(numerals).isdisjoint("".join(token.content for token in engine.added.values())):
            return None
        return cls(definition | {"pre_tokenizer": rest}, engine, numerals)

    def restored(self, tokens: FlatIds, encode_again: Callable[[list[int]], FlatIds]) -> FlatIds:
        """These tokens without placeholders. The texts that have a byte with no token are encoded again, by number."""
        if tokens.ids.max(initial=0) < self._first_byte:
            return tokens
        places = np.flatnonzero(tokens.ids >= self._first_byte)
        texts, numerals = (
            np.searchsorted(ends_of(tokens.lengths), places, "right"),
            tokens.ids[places] - self._first_numeral,
        )
        again = np.unique(texts[numerals < 0])
        fresh, is_kept = encode_again(again.tolist()), ~np.isin(texts, again)
        places, texts, numerals = places[is_kept], texts[is_kept], numerals[is_kept]
        counts = self._spelt.lengths[numerals]
        spelt = take_spans(self._spelt.ids, starts_of(self._spelt.lengths)[numerals], counts)
        old_starts, old_lengths = starts_of(tokens.lengths)[again], tokens.lengths[again]
        # The new ids go in before those that they replace, which are then deleted.
        before = np.concatenate([np.repeat(places, counts), np.repeat(old_starts, fresh.lengths)])
        replaced = np.concatenate([places, span_indexes(old_starts, old_lengths)])
        ids = np.insert(tokens.ids, before, np.concatenate([spelt, fresh.ids]))
        lengths = tokens.lengths.copy()
        np.add.at(lengths, texts, counts - 1)
        lengths[again] = fresh.lengths
        return FlatIds(np.delete(ids, replaced + np.searchsorted(np.sort(before), replaced, "right")), lengths)


def _missing_bytes(model: dict[str, Any]) -> list[str]:
    return sorted(byte for byte in _PRE_TOKENIZERS.ByteLevel.alphabet() if byte not in model["vocab"])


def _numerals() -> list[str]:
    """The characters that the step splits off. It is asked itself, since it may know a later Unicode than Python."""
    import unicodedata

    unsure = [c for c in map(chr, range(_END_OF_NUMERALS)) if unicodedata.category(c) in ("Nd", "Nl", "No", "Cn")]
    step = _PRE_TOKENIZERS.Digits(individual_digits=True)
    return [piece for piece, _ in step.pre_tokenize_str("..".join(["", *unsure, ""])) if len(piece) == 1]
