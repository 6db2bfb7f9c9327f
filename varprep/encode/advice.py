"""What the summary says about the shape that was found, the engine, and flags that don't suit the records."""

from collections.abc import Sequence

from varprep.encode.chat import has_template
from varprep.encode.records import cautions, dialects
from varprep.encode.records.columns import suggests_context, suggests_training, texts_in
from varprep.encode.records.fields import Record, fold, keys_in, listed, value_of
from varprep.encode.records.shapes import RecordSchema, names_in
from varprep.encode.records.verdicts import LABELS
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
    usual = {name for names in dialects.SHAPES.values() for name in names}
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


def without_template(sample: Sequence[Record], schema: RecordSchema, tokenizer: Tokenizer) -> list[str]:
    """Warnings about records that are tokenized as plain text."""
    warnings = []
    wants_bos = tokenizer.setting("add_bos_token")
    if wants_bos and not tokenizer.opening and schema.kind != "tokenized":
        warnings.append(
            f"{SETTINGS} sets add_bos_token, but the post-processor of {TOKENIZER} adds no BOS, so examples have none. "
            "If the model needs one, add it to the post-processor, or type it at the start of each text."
        )
    if not schema.answers:
        return warnings
    if has_template(tokenizer.files):
        warnings.append("the chat template goes unused: prompt and answer are joined as plain text. Pass --as-chat.")
    for name in ("system", "tools"):
        if name not in map(fold, schema.needed) and any(value_of(record, name) for record in sample):
            warnings.append(f"the column {name!r} goes unused. Pass --as-chat, or put {{{name}}} in --prompt-format.")
    return warnings


def unused_columns(sample: Sequence[Record], schema: RecordSchema, used: Sequence[str]) -> tuple[list[str], list[str]]:
    """Notes and warnings about the columns of records with answers that are neither read nor kept."""
    if schema.kind in ("text", "tokenized"):
        is_guess = schema.rivals is not None and fold(schema.first) == dialects.OTHER_TEXT
        others = (
            [key for key in keys_in(sample) if key not in used and any(texts_in([one.get(key) for one in sample]))]
            if is_guess
            else []
        )
        return [f"left out the text in {listed(others)}"] * bool(others), []
    # `without_template` speaks of system and tools.
    known = {*map(fold, used), "system", "tools"}
    harmless, warnings = [], []
    for key in keys_in(sample):
        if fold(key) in known or suggests_training(key):
            continue
        if fold(key) in LABELS and schema.kind == "supervised":
            if any(record.get(key) not in (None, "") for record in sample):
                warnings.append(
                    f"the column {key!r} goes unused, so every answer is trained. "
                    "If it marks bad answers, write it as true or false and pass --shape unpaired."
                )
        elif filled := [record for record in sample if any(texts_in(record.get(key)))]:
            if suggests_context(key) and not all(_is_repeated(record, key, used) for record in filled):
                warnings.append(f"the column {key!r} goes unused. If the answers depend on it, {_way_in(key, schema)}.")
            else:
                harmless.append(key)
    return [f"left out the text in {listed(harmless)}"] * bool(harmless), warnings


def count_ignored(records: Sequence[Record], schema: RecordSchema, used: Sequence[str]) -> dict[str, int]:
    """For each unread column that is named like a weight, a mask or a rejected side, the records that fill it."""
    read = {*map(fold, [*schema.needed, *used])}
    # Whoever names one side of a pair to train on knows of the other.
    read |= {
        rejected for chosen, rejected in dialects.SIDES if chosen in read and chosen.startswith(("chosen", "preferred"))
    }
    keys = [
        key
        for key in set().union(*records)
        if suggests_training(key) and not schema.reads(key) and fold(key) not in read
    ]
    return {
        cautions.UNUSED_COLUMN + str(key): sum(record.get(key) not in (None, "") for record in records) for key in keys
    }


def _is_repeated(record: Record, key: str, used: Sequence[str]) -> bool:
    said = "\n".join(texts_in([value_of(record, name) for name in used]))
    return all(text in said for text in texts_in(record[key]))


def _way_in(key: str, schema: RecordSchema) -> str:
    if "system" in fold(key):
        return "rename it to 'system'"
    if schema.is_chat and fold(key).endswith(("effort", "budget", "documents")):
        return "move it into the column 'chat_template_kwargs', an object of variables for the chat template"
    if schema.form == "alpaca" and schema.kind != "pairs":
        return f"put {{{key}}} in --prompt-format, with --completion-column {schema.answers[0]} --as-chat"
    if schema.form in ("alpaca", "prompt-completion"):
        return f"put {{{key}}} in --prompt-format"
    return "move its text into the prompt or the messages"


def unused_flags(schema: RecordSchema, options: EncodeOptions) -> list[str]:
    unused, is_chat = [], schema.is_chat
    if not is_chat:
        unused += [name for name in ("as_chat", "system", "template_arg") if getattr(options, name)]
    if options.chat_template and not is_chat and not schema.answers:
        unused.append("chat_template")
    if schema.kind != "supervised" and options.train_on != "assistant":
        unused.append("train_on")
    return [f"{flag_name(name)} has no effect on {_NAMES[schema.shape]}." for name in unused]
