"""The tokenizer that a dataset carries, against its manifest and against the trainer's."""

from collections.abc import Iterator, Mapping

from varprep.encode.engine import load_engine
from varprep.encode.tokenizer import Tokenizer
from varprep.encode.tokenizer_files import TOKENIZER, find_tokenizer
from varprep.errors import VarprepError
from varprep.inspection.verify.problems import Problem
from varprep.store.contents import TOKENIZER_FOLDER
from varprep.store.manifest import Manifest


def stored_tokenizer(manifest: Manifest, others: Mapping[str, bytes]) -> tuple[Tokenizer | None, list[Problem]]:
    """The other checks rely on the manifest's vocabulary size and pad id, so these are compared with its own."""
    found = {
        name.removeprefix(TOKENIZER_FOLDER): data for name, data in others.items() if name.startswith(TOKENIZER_FOLDER)
    }
    try:
        tokenizer = Tokenizer.from_files(found, manifest.tokenizer.name)
    except VarprepError:
        return None, [Problem("tokenizer", f"{TOKENIZER_FOLDER} holds no tokenizer that loads")]
    # The sources of a mix share a vocabulary, but each has its own special tokens.
    facts = ("digest", "vocab_size", *(("eos_id", "pad_id") if len(manifest.sources) == 1 else ()))
    wrong = [fact for fact in facts if getattr(manifest.tokenizer, fact) != tokenizer.facts[fact]]
    return tokenizer, [
        Problem("tokenizer", f"the manifest's {fact} is not that of {TOKENIZER_FOLDER}") for fact in wrong[:1]
    ]


def vocabulary_of(name: str) -> list[str]:
    try:
        return list(load_engine(find_tokenizer(name).files[TOKENIZER]).vocabulary)
    except ValueError as error:
        raise VarprepError(f"--tokenizer {name} doesn't load ({error}). Give a {TOKENIZER}, or its folder.") from None


def check_vocabulary(stored: Tokenizer, name: str, expected: list[str]) -> Iterator[Problem]:
    held = list(stored.engine.vocabulary)
    if held != expected:
        index = next((i for i, (ours, theirs) in enumerate(zip(held, expected, strict=False)) if ours != theirs), None)
        how = f"it has {len(held):,} tokens, and that has {len(expected):,}"
        how = how if index is None else f"id {index} is {held[index]!r} here and {expected[index]!r} there"
        yield Problem("tokenizer", f"it was made with {stored.name}, not --tokenizer {name}: {how}")
