"""From places in a text to places among its tokens, without the offsets that tokenizers 1.x doesn't give.

Every token has a width: the bytes it spells. Where the tokens spell the text exactly, a place is its count of bytes.
Otherwise (a normalizer, an added space, a dropped byte) it is the width of the tokens that the text before it gets.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from varprep.base.arrays import Ints, ends_of, run_sums, starts_of
from varprep.encode.tokenizer.engine import Engine, FlatIds

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that finds tokens as a tokenizer does, the longest first."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class Ruler:
    def __init__(self, engine: Engine, literal: bool) -> None:
        spelled = "".join(engine.vocabulary[index] for index in engine.encode_one("a é"))
        widths = map(len, engine.vocabulary) if "Ġ" in spelled else (_width(one, engine) for one in engine.vocabulary)
        self._widths = np.maximum(np.fromiter(widths, np.int32), 1)
        self._widths[list(engine.added)] = [len(token.content.encode()) for token in engine.added.values()]
        self._widest = int(self._widths.max())
        self._spells_bytes = spelled == "aĠÃ©"
        self._normalizes = engine.normalizes
        anchors = {
            index: token.content
            for index, token in engine.added.items()
            if not (literal and token.special) and index not in engine.unknown_ids
        }
        self._anchor = re.compile(any_of(anchors.values()))
        self._is_anchor = np.zeros(len(self._widths), bool)
        self._is_anchor[list(anchors)] = True

    def locate(
        self,
        texts: Sequence[str],
        cuts: Sequence[Sequence[int]],
        tokens: FlatIds,
        encode: Callable[[Sequence[str]], FlatIds],
    ) -> Ints:
        """Each text's cuts (start, end, start, end...) in tokens. A token that straddles a cut is inside the span."""
        dtype: Any = np.int32 if len(tokens.ids) * self._widest < 2**30 else np.int64  # int32 is twice as fast
        edges = np.zeros(len(tokens.ids) + 1, dtype)
        np.cumsum(self._widths.take(tokens.ids), dtype=dtype, out=edges[1:])
        starts, ends = starts_of(tokens.lengths), ends_of(tokens.lengths)
        places: list[int] = []
        unmeasured: dict[int, str] = {}
        sizes = (edges[ends] - edges[starts]).tolist()
        for index, (text, own, size) in enumerate(zip(texts, cuts, sizes, strict=True)):
            if self._spells_bytes and size == len(text) and text.isascii():
                places += own
            elif self._spells_bytes and not self._normalizes and size == len(text.encode()):
                places += itertools.accumulate(len(text[a:b].encode()) for a, b in itertools.pairwise([0, *own]))
            else:
                start, end = starts[index], ends[index]
                for place, rest in self._anchored(text, own, tokens.ids[start:end], edges[start : end + 1]):
                    unmeasured[len(places)] = rest
                    places.append(place)
        found = np.fromiter(places, dtype, len(places))
        if unmeasured:
            rests = {rest: number for number, rest in enumerate(dict.fromkeys(unmeasured.values()))}
            measured = encode(list(rests))
            widths = run_sums(self._widths.take(measured.ids), measured.lengths)
            found[list(unmeasured)] += widths[list(map(rests.__getitem__, unmeasured.values()))]
        owners = np.repeat(np.arange(len(texts)), np.fromiter(map(len, cuts), np.int64, len(cuts)))
        found += edges[starts[owners]]
        found[0::2] = np.searchsorted(edges, found[0::2], "right") - 1
        found[1::2] = np.searchsorted(edges, found[1::2], "left")
        return np.asarray(np.minimum(found - starts[owners], tokens.lengths[owners]))

    def _anchored(self, text: str, cuts: Sequence[int], ids: Ints, edges: Ints) -> Iterable[tuple[int, str]]:
        """For each cut, the place of the last added token that starts by then, and the text from there to the cut.

        What follows an added token is tokenized apart from what precedes it, so long chats need no quadratic time.
        """
        in_text = [match.start() for match in self._anchor.finditer(text)]
        in_tokens = (edges[:-1][self._is_anchor[ids]] - edges[0]).tolist()
        if len(in_text) != len(in_tokens):
            in_text, in_tokens = [], []
        for cut in cuts:
            before = bisect.bisect_right(in_text, cut) - 1
            if cut == len(text):
                yield int(edges[-1] - edges[0]), ""
            else:
                yield (0, text[:cut]) if before < 0 else (in_tokens[before], text[in_text[before] : cut])


@functools.lru_cache(maxsize=8)
def ruler_for(engine: Engine, literal: bool) -> Ruler:
    return Ruler(engine, literal)


def _width(token: str, engine: Engine) -> int:
    if _BYTE_TOKEN.fullmatch(token):
        return 1
    return len(token.removeprefix(engine.continuation).removesuffix("</w>").replace("▁", " ").encode())
