"""fastokens in place of the slow 0.x line of `tokenizers`, for as long as their ids agree."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from varprep.base.arrays import starts_of, take_spans
from varprep.encode.tokenizer.adapted import AdaptedTokenizer
from varprep.encode.tokenizer.engine import IS_FAST, Engine, FlatIds, load_engine
from varprep.errors import VarprepError

_CHECKED_SHARE = 1 / 256
_CHECKED_AT_LEAST = 4096
_LONGEST_CHECKED = 8192
AWKWARD_TEXTS = (
    "It's 12,345.6  km,\tisn't it?\r\n\r\n  DON'T   \n",
    " e\u0301 é ﬁ Å İß 你好，世界 مرحبا हिन्दी 👩‍👩‍👧 \u00a0\u2028\u0085\x00\x04\x1c\ufeff ½²",
    "a  1\n\n23 's4's ½ ٣x 𝟗",
    "",
)


class AcceleratorDiffered(VarprepError):
    """Nothing that fastokens encoded can be trusted, since only a sample of it was checked."""


class Accelerator:
    def __init__(self, engine: Engine, core: Any, name: str, adapted: AdaptedTokenizer | None) -> None:
        self.name = name
        self.has_differed = False
        self._engine = engine
        self._core = core
        self._adapted = adapted

    @property
    def complaint(self) -> str:
        return f"{self.name} gave other ids than tokenizers, so none of its work is kept. Pass --accelerator off."

    def encode(self, texts: Sequence[str], *, literal: bool = False) -> FlatIds:
        """The ids of `Engine.encode`. A sample is compared; after one difference the engine does all the work."""
        if texts and not self.has_differed:
            with _ignoring_failure():
                tokens = self._encode(texts, literal)
                if self._agrees(texts, tokens, literal):
                    return tokens
                self.has_differed = True
        return self._engine.encode(texts, literal=literal)

    def _encode(self, texts: Sequence[str], literal: bool) -> FlatIds:
        ids, offsets = self._core.encode_batch_flat(list(texts), False, literal)
        tokens = FlatIds(np.frombuffer(ids, "<i4").copy(), np.diff(np.frombuffer(offsets, "<i8")))
        if not self._adapted:
            return tokens
        return self._adapted.restored(
            tokens, lambda some: self._engine.encode([texts[n] for n in some], literal=literal)
        )

    def encode_one(self, text: str) -> list[int]:
        """Unchecked, and with no thread."""
        tokens = FlatIds.of([self._core.encode(text).ids])
        if self._adapted:
            tokens = self._adapted.restored(
                tokens, lambda some: FlatIds.of([self._engine.encode_one(text) for _ in some])
            )
        return list(tokens.ids.tolist())

    def _agrees(self, texts: Sequence[str], tokens: FlatIds, literal: bool) -> bool:
        """Compares texts spread over the block. Of a long one, an excerpt is encoded again by both."""
        if len(tokens.lengths) != len(texts):
            return False
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        mean = max(float(np.minimum(sizes, _LONGEST_CHECKED).mean()), 1)
        count = max(sizes.sum() * _CHECKED_SHARE, _CHECKED_AT_LEAST) / mean
        chosen = np.linspace(0, len(texts) - 1, min(len(texts), int(count) + 1)).astype(np.int64)
        whole = chosen[sizes[chosen] <= _LONGEST_CHECKED]
        got = FlatIds(
            take_spans(tokens.ids, starts_of(tokens.lengths)[whole], tokens.lengths[whole]), tokens.lengths[whole]
        )
        long = [texts[place] for place in chosen[sizes[chosen] > _LONGEST_CHECKED].tolist()]
        excerpts = [text[(len(text) - _LONGEST_CHECKED) // 2 :][:_LONGEST_CHECKED] for text in long]
        return _equal(got, self._engine.encode([texts[place] for place in whole.tolist()], literal=literal)) and (
            not excerpts or _equal(self._encode(excerpts, literal), self._engine.encode(excerpts, literal=literal))
        )


@functools.lru_cache(maxsize=8)
def load_accelerator(definition: bytes) -> Accelerator | None:
    """None on the fast line, and if fastokens is not installed, can't load this tokenizer or fails the probes."""
    engine = load_engine(definition)
    if IS_FAST or not engine.is_bpe:
        return None
    with _ignoring_failure():
        import fastokens

        # It reads this once. Each core has a process of its own, and idle threads would spin.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        bare = orjson.loads(definition) | dict.fromkeys(["truncation", "padding", "post_processor"])
        bare["model"]["dropout"] = None
        adapted = AdaptedTokenizer.of(bare, engine)
        core = fastokens.Tokenizer.from_json_str(orjson.dumps(adapted.definition if adapted else bare).decode())
        accelerator = Accelerator(engine, core, f"fastokens {_version()}", adapted)
        some = [token.content for token in engine.added.values()]
        probes = [*AWKWARD_TEXTS, *(f"a{token}b {token} c\n{token}{token}" for token in some[:8] + some[8:][-8:])]
        if all(accelerator.encode_one(probe) == engine.encode_one(probe) for probe in probes):
            return accelerator
    return None


def _version() -> str:
    from importlib.metadata import version

    return version("fastokens")


@contextlib.contextmanager
def _ignoring_failure() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in Rust is not an Exception
        pass


def _equal(one: FlatIds, other: FlatIds) -> bool:
    return np.array_equal(one.lengths, other.lengths) and np.array_equal(one.ids, other.ids)
