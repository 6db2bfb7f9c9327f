"""How `tokenize` turns a record into an example."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.options.declare import ASSIGNMENTS, SWITCH, Kind, PathLike, choice, option, path, several, text
from varprep.options.tokenizer import TokenizerOptions

KINDS = {
    "text": "text:Text",
    "tokenized": "supervised:Tokenized",
    "supervised": "supervised:Supervised",
    "pairs": "preference:Pairs",
    "unpaired": "preference:Unpaired",
}
"""Each kind of example, with its module and class in `varprep.model.kinds`."""
SUPERVISED_SHAPES = ("prompt-completion", "alpaca", "messages", "sharegpt")
"""The ways to write a supervised example. Every other kind is one `--shape`, of its own name."""
_SHAPES = [shape for kind in KINDS for shape in (SUPERVISED_SHAPES if kind == "supervised" else [kind])]


class MapFunction(str):
    """The name under which a dataset records a Python function. A copy is the name alone."""

    function: Callable[[Any], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _map(value: Any) -> str:
    if isinstance(value, MapFunction):
        return value
    if callable(value):
        own = getattr(value, "__name__", "")
        name = MapFunction(f"python:{own if own.isidentifier() else 'function'}")
        name.function = value
        return name
    file, _, function = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not file or not function.isidentifier():
        raise ValueError("FILE.py:FUNCTION, or in Python a function")
    return os.path.expanduser(str(value))


MAP = Kind("FILE.py:FUNCTION", _map, is_path=True)


@frozen(kw_only=True)
class EncodeOptions(TokenizerOptions):
    shape: str | None = option(choice(*_SHAPES), "What the records are, when their keys fit more than one shape.")
    text_column: str | None = option(text("COLUMN"), "The column that holds plain text.")
    prompt_column: str | None = option(text("COLUMN"), "The column that holds the prompt, which is not trained.")
    completion_column: str | None = option(text("COLUMN"), "The column that holds the answer.")
    messages_column: str | None = option(text("COLUMN"), "The column that holds a chat.")
    keep: Sequence[str] = option(several(text("COLUMN")), "Keep a column, to sort or filter by. May be repeated.", ())
    source_column: str | None = option(
        text("COLUMN"), "Each value of this column is a source, with its own weight, validation set and loss."
    )
    ignore: Sequence[str] = option(
        several(text("NAME")),
        "Leave out this column, message key or kind of part, such as tools or reasoning. May be repeated.",
        (),
    )
    map: str | Callable[[Any], Any] | None = option(
        MAP, "Reshape each record first. The function returns a record, a list of them, or None to leave it out."
    )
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
    train_on: str | None = option(
        choice("each", "last", "assistant", "all"),
        "What a chat trains: each answer, or the last, after its prompt at inference; or the chat as written, "
        "with its answers or all its tokens. Default: each.",
    )
    image_root: PathLike | None = option(
        path("DIR"), "Where relative paths of images start. Default: beside the records' file."
    )
    processor_arg: Mapping[str, Any] | Sequence[str] = option(
        ASSIGNMENTS, "A setting of the model's image processor; the value is JSON or text. May be repeated.", ()
    )
    with_images: bool = option(
        SWITCH, "Write every chat as the model's processor does. Default: if the first records have images.", False
    )
    chosen_column: str | None = option(text("COLUMN"), "The column that holds the better answer of a pair.")
    rejected_column: str | None = option(text("COLUMN"), "The column that holds the worse answer of a pair.")
