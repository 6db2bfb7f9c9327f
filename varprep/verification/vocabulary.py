"""The tokenizer that a dataset carries, against its manifest and against the trainer's."""

from collections.abc import Iterator, Mapping

import orjson

from varprep.base import digests
from varprep.encode.tokenizer.finding import TOKENIZER
from varprep.model.contents import TOKENIZER_FOLDER
from varprep.model.manifest import TokenizerFacts
from varprep.verification.problems import Problem


def tokenizer_files(others: Mapping[str, bytes]) -> dict[str, bytes]:
    inside = (name for name in others if name.startswith(TOKENIZER_FOLDER))
    return {name.removeprefix(TOKENIZER_FOLDER): others[name] for name in inside}


def stored_vocabulary(facts: TokenizerFacts, stored: Mapping[str, bytes]) -> list[str] | None:
    """Each id's token, if the stored tokenizer is the manifest's. The check of the ids relies on its size."""
    # Compiling a tokenizer takes longer than checking a shard, and nearly all say their ids plainly.
    for read in (_as_written, _as_compiled):
        try:
            tokens = read(stored[TOKENIZER])
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        if len(tokens) == facts.vocab_size and digests.of_bytes("\0".join(tokens).encode()) == facts.digest:
            return tokens
    return None


def _as_written(definition: bytes) -> list[str]:
    written = orjson.loads(definition)
    vocab = written["model"]["vocab"]
    tokens = dict(
        zip(vocab.values(), vocab, strict=True) if isinstance(vocab, dict) else enumerate(v[0] for v in vocab)
    )
    tokens |= {added["id"]: added["content"] for added in written["added_tokens"]}
    return [tokens[index] for index in range(len(tokens))]


def _as_compiled(definition: bytes) -> list[str]:
    from varprep.encode.tokenizer.engine import load_engine

    return load_engine(definition).vocabulary


def check_special_ids(facts: TokenizerFacts, tokens: list[str], stored: dict[str, bytes]) -> Iterator[Problem]:
    from varprep.encode.tokenizer.loading import Tokenizer, named_tokens

    stated = {"bos": facts.bos_id, "eos": facts.eos_id, "pad": facts.pad_id}
    named = named_tokens(stored, tokens, TOKENIZER_FOLDER)
    named.setdefault("pad_token", named.get("eos_token", ""))
    if any(named.get(f"{role}_token") != (None if index is None else tokens[index]) for role, index in stated.items()):
        real = Tokenizer.from_files(stored, TOKENIZER_FOLDER).facts  # its post-processor may name them
        for role, index in stated.items():
            if index != (found := real[f"{role}_id"]):
                yield Problem("tokenizer", f"the manifest's {role}_id is {index}, but {TOKENIZER_FOLDER} gives {found}")


def vocabulary_of(name: str) -> list[str]:
    from varprep.encode.tokenizer.loading import files_as_loaded

    return _as_compiled(files_as_loaded(name)[TOKENIZER])


def check_vocabulary(facts: TokenizerFacts, held: list[str], name: str, expected: list[str]) -> Iterator[Problem]:
    if held != expected:
        index = next((i for i, (ours, theirs) in enumerate(zip(held, expected, strict=False)) if ours != theirs), None)
        how = f"it has {len(held):,} tokens, and that has {len(expected):,}"
        how = how if index is None else f"id {index} is {held[index]!r} here and {expected[index]!r} there"
        made_with = f"{facts.name}, not --tokenizer {name}"
        if facts.name == name:
            only_adds = held[: len(expected)] == expected
            made_with = f"tokens added to {name}" if only_adds else f"another version of {name}"
        yield Problem("tokenizer", f"it was made with {made_with}: {how}")
