"""The text of a sequence, in stretches.

Stretches can't be decoded one by one: a character may span tokens, and many decoders drop a leading space. So the
whole is decoded once, and only the places where it is cut are worked out.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

Decode = Callable[[list[int]], str]

_BROKEN = "\ufffd"
_LOOSE = 3
"""The most tokens over which one character can be spread."""


def decode_stretches(decode: Decode, ids: list[int], cuts: Sequence[int], before: Sequence[int] = ()) -> list[str]:
    """The text between each two of 0, the ascending `cuts` and the end. Joined, they are the text of `ids`.

    A character that spans a cut goes with its last token. `before` stands for whatever `ids` continues.
    """
    text, low, high = _decode_stretch(decode, ids, list(before))
    inner = [len(before) + min(max(cut, low), high) - low for cut in cuts]
    start, *places = _places(decode, [*before, *ids[low:high]], text, [len(before), *inner])
    text = _BROKEN * low + text[start:] + _BROKEN * (len(ids) - high)
    ends = [place - start + min(cut, low) + max(cut - high, 0) for cut, place in zip(cuts, places, strict=True)]
    return [text[first:last] for first, last in itertools.pairwise([0, *ends, len(text)])]


def _decode_stretch(decode: Decode, ids: list[int], before: list[int]) -> tuple[str, int, int]:
    """The text of `before` and `ids[low:high]`, with `low` and `high`.

    A piece may begin or end within a character. Byte fallback would then give up on all the bytes around it.
    """
    text = decode(before + ids)
    if _BROKEN not in text:
        return text, 0, len(ids)
    spans = [(low, len(ids) - back) for low in range(_LOOSE + 1) for back in range(_LOOSE + 1) if low + back < len(ids)]
    tries = ((decode(before + ids[low:high]), low, high) for low, high in spans)
    return max(tries, key=lambda tried: len(tried[0]) - tried[0].count(_BROKEN))


def _places(decode: Decode, ids: list[int], text: str, cuts: Sequence[int]) -> Iterator[int]:
    """Where each cut falls in `text`. Each is decoded from two clean cuts back, so the work grows with `ids` alone."""
    context = clean = clean_place = place = 0
    for cut in cuts:
        known = len(decode(ids[context:clean]))
        for end in range(cut, max(cut - _LOOSE - 1, clean), -1):
            added = decode(ids[context:end])[known:]
            agreed = _agreement(added, text[clean_place : clean_place + len(added)])
            place = max(place, clean_place + agreed)
            if agreed == len(added):
                context, clean, clean_place = clean, end, clean_place + agreed
                break
        yield place


def _agreement(first: str, second: str) -> int:
    """How many characters both begin with."""
    if first == second:
        return len(first)
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))
