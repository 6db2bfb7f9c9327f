"""How `tokenize` turns a record into an example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from varprep.options.declare import ASSIGNMENTS, SWITCH, PathLike, choice, option, path, several, text
from varprep.options.tokenizer import TokenizerOptions


@dataclass(frozen=True, kw_only=True)
class EncodeOptions(TokenizerOptions):
    shape: str | None = option(
        choice("text", "tokenized", "prompt-completion", "alpaca", "messages", "sharegpt", "pairs", "unpaired"),
        "What the records are, when their keys fit more than one shape.",
    )
    text_column: str | None = option(text("COLUMN"), "The column that holds plain text.")
    prompt_column: str | None = option(text("COLUMN"), "The column that holds the prompt, which is not trained.")
    completion_column: str | None = option(text("COLUMN"), "The column that holds the answer.")
    messages_column: str | None = option(text("COLUMN"), "The column that holds a chat.")
    keep: Sequence[str] = option(several(text("COLUMN")), "Keep a column, to sort or filter by. May be repeated.", ())
    weight_column: str | None = option(
        text("COLUMN"), "The column that holds each example's weight in the loss. A record of weight 0 is left out."
    )
    token_column: Sequence[str] = option(
        several(text("COLUMN")),
        "For records that are ids: carry along a number, or a list of numbers, for each token. May be repeated.",
        (),
    )
    prompt_format: str | None = option(text("TEXT"), r"Build the prompt from fields, as in 'Q: {question}\nA:'.")
    completion_format: str | None = option(text("TEXT"), "Build the answer from fields, as in ' {answer}'.")
    as_chat: bool = option(SWITCH, "Render prompt and answer with the chat template.", False)
    system: str | None = option(text("TEXT"), "A system message for every chat that has none.")
    chat_template: PathLike | None = option(
        path("FILE|MODEL|chatml", or_name=True),
        "A Jinja file, a model to borrow from, or chatml. Default: the tokenizer's.",
    )
    template_arg: Mapping[str, Any] | Sequence[str] = option(
        ASSIGNMENTS, "A variable for the chat template; the value is JSON or text. May be repeated.", ()
    )
    train_on: str = option(
        choice("assistant", "last", "all", "each"),
        "What a chat trains: every answer, the last, all tokens, or each answer after its prompt at inference.",
        "assistant",
    )
    chosen_column: str | None = option(text("COLUMN"), "The column that holds the better answer of a pair.")
    rejected_column: str | None = option(text("COLUMN"), "The column that holds the worse answer of a pair.")
