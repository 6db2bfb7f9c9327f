"""What the summary says about the shape that was found, the engine, and flags that don't suit the records."""

from collections.abc import Sequence

from varprep.encode.chat import Template, has_template
from varprep.encode.records.column_names import OTHER_TEXT, SHAPES
from varprep.encode.records.field_values import Record, fold, keys_in, listed
from varprep.encode.records.keys import texts_in
from varprep.encode.records.shapes import RecordSchema, names_in
from varprep.encode.tokenizer.accelerator import Accelerator
from varprep.encode.tokenizer.engine import IS_FAST, VERSION
from varprep.encode.tokenizer.finding import SETTINGS, TOKENIZER
from varprep.encode.tokenizer.loading import Tokenizer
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


def found(schema: RecordSchema, columns: Sequence[str]) -> str:
    """How the records are read. Columns with other names than the usual ones are explained."""
    usual = {name for names in SHAPES.values() for name in names}
    line = f"found {_NAMES[schema.shape]} in {listed(columns)}"
    if schema.answers and not usual.issuperset(map(fold, schema.needed[: len(schema.answers) + bool(schema.first)])):
        parts = zip(
            ("prompt", "chosen", "rejected") if schema.kind == "pairs" else ("prompt", "answer"),
            (schema.first, *schema.answers),
            strict=True,
        )
        line = line.replace(_NAMES["alpaca"], "questions and answers", 1)
        line += f" ({', '.join(f'{part}: {listed(names_in(source))}' for part, source in parts if source)})"
    return line + (
        ", rendered with the chat template" if schema.is_chat else ", joined as plain text" * bool(schema.answers)
    )


def engine_notes(schema: RecordSchema, accelerator: Accelerator | None) -> list[str]:
    if IS_FAST or schema.kind == "tokenized":
        return []
    if accelerator:
        return [f"tokenized with {accelerator.name}, checked against tokenizers {VERSION} on a sample of every block"]
    return [
        f"tokenizers {VERSION} is a slow version. For 1.x, install varprep by itself with `uv tool` or pipx; "
        "beside transformers, its [fast] extra speeds up most BPE tokenizers."
    ]


def with_template(template: Template, options: EncodeOptions) -> list[str]:
    unread = [name for name in options.template_arg if name not in template.habits.variables]
    return [
        *(
            f"the chat template never reads {name}, so its --template-arg has no effect. Check the spelling."
            for name in unread
        ),
        *template.warnings,
    ]


def without_template(schema: RecordSchema, tokenizer: Tokenizer) -> list[str]:
    """Warnings about records that are tokenized as plain text."""
    warnings = []
    wants_bos = tokenizer.setting("add_bos_token")
    if wants_bos and not tokenizer.opening and schema.kind != "tokenized":
        warnings.append(
            f"{SETTINGS} sets add_bos_token, but the post-processor of {TOKENIZER} adds no BOS, so examples have none. "
            "If the model needs one, add it to the post-processor, or type it at the start of each text."
        )
    if schema.answers and schema.first is not None and has_template(tokenizer.files):
        warnings.append("the chat template goes unused: prompt and answer are joined as plain text. Pass --as-chat.")
    return warnings


def left_out(sample: Sequence[Record], schema: RecordSchema, used: Sequence[str]) -> list[str]:
    """A note on the columns of text that the first records have as metadata."""
    is_guess = schema.rivals is not None and fold(schema.first) == OTHER_TEXT
    if schema.kind in ("text", "tokenized") and not is_guess:
        return []
    known = {*map(fold, used)}
    others = [key for key in keys_in(sample) if fold(key) not in known and any(texts_in([r.get(key) for r in sample]))]
    return [f"left out the text in {listed(others)}"] if others else []


def unused_flags(schema: RecordSchema, options: EncodeOptions) -> list[str]:
    unused, is_chat = [], schema.is_chat
    if not is_chat:
        unused += [name for name in ("as_chat", "system", "template_arg") if getattr(options, name)]
    if options.chat_template and not is_chat and not schema.answers:
        unused.append("chat_template")
    if schema.kind != "supervised" and options.train_on:
        unused.append("train_on")
    return [f"{flag_name(name)} has no effect on {_NAMES[schema.shape]}." for name in unused]
