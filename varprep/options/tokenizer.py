"""Which tokenizer `tokenize` uses, and how."""

from dataclasses import dataclass

from varprep.options.declare import Options, PathLike, choice, option, path, text


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Options):
    tokenizer: PathLike = option(
        path("NAME|DIR|FILE", or_name=True), "A model on the Hub, a folder or a tokenizer.json.", required=True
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
