"""Which tokenizer `tokenize` uses, and how."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.options.declare import Kind, Options, PathLike, choice, option, path, several, text

_PATH = path("NAME|DIR|FILE", or_name=True)


class SavedTokenizer(str):
    """A name for a tokenizer object, which carries the files that the object saved."""

    files: dict[str, bytes]


def _tokenizer(value: Any) -> Any:
    if isinstance(value, SavedTokenizer):
        return value
    if hasattr(value, "save_pretrained"):
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            value.save_pretrained(folder)
            saved = sorted(file for file in Path(folder).rglob("*") if file.is_file())
            files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in saved}
    elif hasattr(value, "to_str"):
        files = {"tokenizer.json": value.to_str().encode()}
    else:
        files = {}
    if "tokenizer.json" not in files:
        if isinstance(value, str | os.PathLike):
            return _PATH.convert(value)
        raise ValueError("a name, a path, a fast transformers tokenizer or a tokenizers.Tokenizer")
    digest = digests.of_values({file: digests.of_bytes(data) for file, data in files.items()})
    name = SavedTokenizer(f"<{type(value).__name__} {digest[:8]}>")
    name.files = files
    return name


def _tokens(value: Any) -> tuple[str, ...]:
    items = several(text("")).convert(value)
    return tuple(dict.fromkeys(token for item in items for token in item.replace(",", " ").split()))


@frozen(kw_only=True)
class TokenizerOptions(Options):
    tokenizer: PathLike | Any = option(
        dataclasses.replace(_PATH, convert=_tokenizer),
        "A model on the Hub, a folder or a tokenizer.json; in Python also a tokenizer object.",
        required=True,
    )
    revision: str | None = option(text("REV"), "The branch, tag or commit of a tokenizer on the Hub.")
    eos_token: str | None = option(text("TOKEN"), "The token that ends an example. Default: the tokenizer's.")
    pad_token: str | None = option(text("TOKEN"), "The token that fills rows. Default: the tokenizer's, or EOS.")
    special_tokens: str | None = option(
        choice("parse", "text"),
        "What a special token typed in the data becomes. Default: text in messages, parsed elsewhere.",
    )
    accelerator: str = option(
        choice("auto", "off"), "Whether to use fastokens, if it is installed beside tokenizers 0.x.", "auto"
    )
    add_tokens: Sequence[str] = option(
        Kind("TOKEN,...", _tokens, repeats=True), "New tokens for the vocabulary. The dataset keeps the tokenizer.", ()
    )
