"""Whether the ids of two datasets mean the same: one vocabulary is the other, or only adds tokens at its end."""

import functools
from collections.abc import Callable, Mapping

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.model.contents import Contents
from varprep.model.manifest import TokenizerFacts
from varprep.store.memory_store import MemoryStore


@frozen
class Vocabulary:
    facts: TokenizerFacts
    files: Callable[[], Mapping[str, bytes]]
    """The tokenizer's files, which are read only if the digests differ."""

    @classmethod
    def of(cls, contents: Contents) -> "Vocabulary":
        return cls(contents.manifest.tokenizer, MemoryStore(contents).tokenizer_files)


def ids_agree(first: Vocabulary, second: Vocabulary) -> bool:
    if first.facts.digest == second.facts.digest:
        return True
    from varprep.encode.tokenizer.finding import TOKENIZER

    smaller, larger = sorted((first, second), key=lambda vocabulary: vocabulary.facts.vocab_size)
    return _digest_of_first(larger.files()[TOKENIZER], smaller.facts.vocab_size) == smaller.facts.digest


@functools.lru_cache(2)
def _digest_of_first(definition: bytes, tokens: int) -> str:
    from varprep.encode.tokenizer.engine import load_engine

    return digests.of_bytes("\0".join(load_engine(definition).vocabulary[:tokens]).encode())


def both_named(first: TokenizerFacts, second: TokenizerFacts) -> str:
    """Two tokenizers in words that tell them apart."""
    if first.name != second.name:
        return f"{first.name} and {second.name}"
    return f"{first.name} with different added tokens: {first.vocab_size:,} and {second.vocab_size:,} tokens in all"
