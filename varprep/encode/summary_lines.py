"""What the summary says about the shape that was found, the engine, and flags that don't suit the records."""

from collections.abc import Sequence

from varprep.encode import dialects
from varprep.encode.chat import Template, has_template
from varprep.encode.records.column_names import OTHER_TEXT, SHAPES
from varprep.encode.records.field_values import Record, fold, keys_in, list_names
from varprep.encode.records.format_strings import names_in
from varprep.encode.records.keys import as_written, snake_case, texts_in
from varprep.encode.records.messages import SETTING_COLUMNS
from varprep.encode.records.shapes import RecordSchema
from varprep.encode.records.unused_keys import is_bookkeeping, names_setting
from varprep.encode.tokenizer.accelerator import Accelerator
from varprep.encode.tokenizer.engine import IS_FAST, VERSION
from varprep.encode.tokenizer.finding import SETTINGS, TOKENIZER
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.model.kinds import kind_named
from varprep.options.declare import flag_name
from varprep.options.encoding import EncodeOptions

_NAMES = {
    "text": "plain text",
    "tokenized": "already tokenized examples",
    "prompt-completion": "prompts and completions",
    "alpaca": "Alpaca instructions",
    "messages": "OpenAI-style messages",
    "sharegpt": "ShareGPT conversations",
}


def _name_of(schema: RecordSchema) -> str:
    return _NAMES.get(schema.shape) or kind_named(schema.kind).noun


def found(schema: RecordSchema, columns: Sequence[str]) -> str:
    """How the records are read. Columns with other names than the usual ones are explained."""
    usual = {name for names in SHAPES.values() for name in names}
    line = f"found {'requests and responses' if schema.is_log else _name_of(schema)} in {list_names(columns)}"
    read = [name for source in (schema.first, *schema.answers) if source for name in names_in(source)]
    if schema.answers and not schema.is_log and not usual.issuperset(map(fold, read)):
        parts = zip(
            ("prompt", "chosen", "rejected") if schema.kind == "pairs" else ("prompt", "answer"),
            (schema.first, *schema.answers),
            strict=True,
        )
        line = line.replace(_NAMES["alpaca"], "questions and answers", 1)
        line += f" ({', '.join(f'{part}: {list_names(names_in(source))}' for part, source in parts if source)})"
    if schema.is_chat:
        return line + ", rendered with the chat template"
    return line + ", joined as plain text" if schema.answers else line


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
    """A note on the columns of text that the first records have as metadata. Ids, times and the like are not named."""
    is_guess = schema.other_shapes_columns is not None and fold(schema.first) == OTHER_TEXT
    if schema.form in ("text", "tokenized") and not is_guess:
        return []
    known = {*map(fold, used)}
    unread = [{key: value for key, value in record.items() if fold(key) not in known} for record in sample]
    if schema.is_chat and not dialects.SIGNS_OF_A_REQUEST.isdisjoint(map(snake_case, keys_in(unread))):
        unread = [
            {as_written(key): value for key, value in dialects.request(columns).items() if _is_unused(key)}
            for columns in unread
        ]
    others = [key for key in keys_in(unread) if not names_setting(snake_case(key)) and _holds_text(key, unread)]
    return [f"left out the text in {list_names(others)}"] if others else []


def _is_unused(key: str) -> bool:
    """Whether a key of a request, as the dialects name it, is neither read nor a setting."""
    return key not in SETTING_COLUMNS and not names_setting(key)


def _holds_text(column: str, sample: Sequence[Record]) -> bool:
    values = (record.get(column) for record in sample)
    return any(any(texts_in(value)) and not is_bookkeeping(snake_case(column), value) for value in values)


def unused_flags(schema: RecordSchema, options: EncodeOptions) -> list[str]:
    unused, is_chat = [], schema.is_chat
    if not is_chat:
        unused += [name for name in ("as_chat", "system", "template_arg") if getattr(options, name)]
    if options.chat_template and not is_chat and not schema.answers:
        unused.append("chat_template")
    if schema.kind != "supervised" and options.train_on:
        unused.append("train_on")
    return [f"{flag_name(name)} has no effect on {_name_of(schema)}." for name in unused]
