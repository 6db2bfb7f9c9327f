"""One interface to `tokenizers` 0.x and 1.x: texts in, flat ids out, never cut, padded or post-processed."""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from varprep.base.arrays import Ints, total
from varprep.base.large import stretches
from varprep.encode.tokenizer import compiling

VERSION: str = tokenizers.__version__
IS_FAST = compiling.IS_FAST

_OLD_BATCH = 1 << 18
"""Characters for each call on the 0.x line, which holds over 100 bytes for each."""
_COPIED = 1 << 15
"""The ids that are taken from the 1.x line at once. So many stay in the processor's cache."""
_SHORT_TEXT = 400
_JOINED = 256
_RARE_TEXT = "\U00013000 \U0001f9ff \U0002a6d6"
_JOIN_PROBES = ("a", "b c", " d ", "", "\n\n", "é1", "2", "'s", "  ")


class FlatIds(NamedTuple):
    """The ids of several texts, end to end."""

    ids: Ints
    lengths: Ints

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "FlatIds":
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls(np.fromiter(itertools.chain.from_iterable(lists), np.int32, total(lengths)), lengths)


class Added(NamedTuple):
    """A token that is matched in the text before the model runs."""

    content: str
    special: bool
    lstrip: bool
    rstrip: bool
    single_word: bool
    normalized: bool


def set_threads(count: int) -> None:
    """Bound the threads that tokenize in this process. A forked process calls this before it encodes."""
    if IS_FAST:
        tokenizers.set_max_threads(count)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = str(count > 1).lower()
        os.environ["RAYON_NUM_THREADS"] = str(count)


@functools.lru_cache(maxsize=8)
def load_engine(definition: bytes, extra: tuple[Added, ...] = ()) -> "Engine":
    """The engine of a tokenizer.json, compiled once in each process. Raises `ValueError` if it is not one."""
    try:
        return Engine(definition, extra)
    except Exception as error:  # the 0.x line raises plain exceptions
        raise ValueError(" ".join(str(error).split())[:200]) from error


class Engine:
    """Only `encode` may start threads, so a process that has not called it can fork."""

    def __init__(self, definition: bytes, extra: Sequence[Added]) -> None:
        self._core, self.normalizes, self.continuation, self.is_bpe, self.saved_pad_token = compiling.compile_tokenizer(
            definition, extra
        )
        added = self._core.added_tokens if IS_FAST else self._core.get_added_tokens_decoder()
        self.added: dict[int, Added] = {
            index: Added(*operator.attrgetter(*Added._fields)(added[index])) for index in sorted(added)
        }

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        """Each id's token. An id that has none gets an empty string."""
        tokens = list(map(self._core.id_to_token, range(self._core.get_vocab_size())))
        if None not in tokens:
            return tokens
        size = max(self._core.get_vocab().values()) + 1
        return [self._core.id_to_token(index) or "" for index in range(size)]

    @functools.cached_property
    def unknown_ids(self) -> frozenset[int]:
        """The added token that the model gives for text it can't spell, if it has one."""
        with contextlib.suppress(Exception):  # a model with no such token may reject the text
            return frozenset(self.added.keys() & self.encode_one(_RARE_TEXT))
        return frozenset()

    def id_of(self, token: str) -> int | None:
        index: int | None = self._core.token_to_id(token)
        return index

    def decode(self, ids: list[int]) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def encode_one(self, text: str, *, post_process: bool = False) -> list[int]:
        if not IS_FAST:
            self._core.encode_special_tokens = False
        return list(self._core.encode(text, add_special_tokens=post_process).ids)

    def encode(self, texts: Sequence[str], *, literal: bool = False) -> FlatIds:
        """The ids of each text. With `literal`, a special token typed in a text is read as ordinary characters."""
        if not IS_FAST:
            self._core.encode_special_tokens = literal
            return _concatenate([self._encode_old(batch) for batch in _batches(texts, _OLD_BATCH)])
        some = texts[:: len(texts) // 64 + 1]
        if not literal and sum(map(len, some)) < _SHORT_TEXT * len(some) and self._separator is not None:
            return self._encode_joined(texts, self._separator)
        return self._encode_new(texts, literal)

    def _encode_old(self, texts: Sequence[str]) -> FlatIds:
        return FlatIds.of([encoding.ids for encoding in self._core.encode_batch_fast(texts, add_special_tokens=False)])

    def _encode_new(self, texts: Sequence[str], literal: bool = False) -> FlatIds:
        encodings = self._core.encode_batch(texts, add_special_tokens=False, encode_special_tokens=literal)
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids, end = np.empty(total(lengths), np.int32), 0
        for first, stop in stretches(lengths, _COPIED):
            # An encoding keeps the int64 copy that it hands out. Dropped at once, its memory serves the next ones.
            parts = [np.from_dlpack(encoding.ids_dlpack) for encoding in filter(len, encodings[first:stop])]
            encodings[first:stop] = [None] * (stop - first)
            if parts:
                start, end = end, end + total(lengths[first:stop])
                np.concatenate(parts, out=ids[start:end], casting="unsafe")
            del parts
        return FlatIds(ids, lengths)

    def _encode_joined(self, texts: Sequence[str], separator: int) -> FlatIds:
        """Short texts cost more to hand over than to tokenize, so they go in as one, with a special token between."""
        mark = self.added[separator].content
        groups = [texts[start : start + _JOINED] for start in range(0, len(texts), _JOINED)]
        encodings = self._core.encode_batch([mark.join(group) + mark for group in groups], add_special_tokens=False)
        parts = []
        for group, encoding in zip(groups, encodings, strict=True):
            ids = np.from_dlpack(encoding.ids_dlpack).astype(np.int32)
            is_mark = ids == separator
            ends = is_mark.nonzero()[0]
            if len(ends) == len(group):
                ends[1:] -= ends[:-1] + 1
                parts.append(FlatIds(ids[~is_mark], ends))
            else:  # a text holds the token itself
                parts.append(self._encode_new(group))
        return _concatenate(parts)

    @functools.cached_property
    def _separator(self) -> int | None:
        """A special token that leaves the text on both sides of it tokenized as if it stood alone."""
        if any(token.single_word for token in self.added.values()):
            return None
        for index, token in itertools.islice(self.added.items(), 4):
            mark = token.content
            overlaps = any(
                mark[0] in other.content[1:] or (other is not token and other.content.startswith(mark))
                for other in self.added.values()
            )
            if overlaps or not token.special or token.lstrip or token.rstrip or (token.normalized and self.normalizes):
                continue
            apart = [one for text in _JOIN_PROBES for one in (*self.encode_one(text), index)]
            if index not in self.unknown_ids and self.encode_one(mark.join(_JOIN_PROBES) + mark) == apart:
                return index
        return None


def _batches(texts: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    start = held = 0
    for end, text in enumerate(texts, 1):
        held += len(text) + 8
        if held >= size or end == len(texts):
            yield texts[start:end]
            start, held = end, 0


def _concatenate(parts: Sequence[FlatIds]) -> FlatIds:
    if not parts:
        return FlatIds(np.empty(0, np.int32), np.empty(0, np.int64))
    return FlatIds(np.concatenate([part.ids for part in parts]), np.concatenate([part.lengths for part in parts]))
