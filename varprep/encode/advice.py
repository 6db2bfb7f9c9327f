"""What the summary says about the shape that was found, the engine, and flags that don't suit the records."""

from collections.abc import Sequence

from varprep.encode.accelerator import Accelerator
from varprep.encode.engine import IS_FAST, VERSION
from varprep.encode.fields import Record, fold, listed, value_of
from varprep.encode.shapes import Layout
from varprep.encode.template import has_template
from varprep.encode.tokenizer import Tokenizer
from varprep.options.declare import flag_name
from varprep.options.encoding import EncodeOptions

_NAMES = {
    "text": "plain text",
    "tokenized": "already tokenized examples",
    "prompt-completion": "prompts and completions",
    "alpaca": "Alpaca instructions",
    "messages": "OpenAI-style messages",
    "sharegpt": "ShareGPT conversations",
    "pairs": "preference pairs",
    "unpaired": "unpaired preferences",
}


def found(layout: Layout, columns: Sequence[str], *, is_chat: bool) -> str:
    return f"found {_NAMES[layout.shape]} in {listed(columns)}" + (", rendered with the chat template" * is_chat)


def engine_notes(layout: Layout, accelerator: Accelerator | None) -> list[str]:
    if IS_FAST or layout.kind == "tokenized":
        return []
    if accelerator:
        return [f"tokenized with {accelerator.name}, checked against tokenizers {VERSION} on a sample of every block"]
    return [
        f"tokenizers {VERSION} is the slow line. For 1.x, install varprep by itself with `uv tool` or pipx; "
        "beside transformers, its [fast] extra speeds up most BPE tokenizers."
    ]


def without_template(sample: Sequence[Record], layout: Layout, tokenizer: Tokenizer) -> list[str]:
    """Warnings about prompts and answers that are joined as plain text."""
    if not layout.answers:
        return []
    warnings = []
    if has_template(tokenizer.files):
        warnings.append("the chat template goes unused: prompt and answer are joined as plain text. Pass --as-chat.")
    for name in ("system", "tools"):
        if name not in map(fold, layout.needed) and any(value_of(record, name) for record in sample[:100]):
            warnings.append(f"the column {name!r} goes unused. Pass --as-chat, or put {{{name}}} in --prompt-format.")
    return warnings


def unused_flags(layout: Layout, options: EncodeOptions, *, is_chat: bool) -> list[str]:
    unused = []
    if not is_chat:
        unused += [name for name in ("as_chat", "system", "template_arg") if getattr(options, name)]
    if options.chat_template and not is_chat and not layout.answers:
        unused.append("chat_template")
    if layout.kind != "supervised" and options.train_on != "assistant":
        unused.append("train_on")
    return [f"{flag_name(name)} has no effect on {_NAMES[layout.shape]}." for name in unused]
