"""Which shape the records have, and which of their columns hold what."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from varprep.base.frozen import frozen
from varprep.encode.records import column_names
from varprep.encode.records.column_names import SHAPES, ColumnKind, suggested_by
from varprep.encode.records.field_values import Record, fold, key_for, keys_in, list_names, value_of
from varprep.encode.records.format_strings import ColumnOrFormat, FormatString, names_in
from varprep.encode.records.keys import is_blank, snake_case, texts_in
from varprep.encode.records.messages import SETTING_COLUMNS, holds_messages, roles_in
from varprep.encode.records.text_column import only_text_column
from varprep.encode.records.unpaired_labels import LABELS, are_verdicts, neutral_spellings, verdict_of
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.model.kinds import kind_named
from varprep.options.encoding import KINDS, SUPERVISED_SHAPES, EncodeOptions

_BESIDE_IDS = (
    "labels",
    "attention_mask",
    *column_names.LOSS_MASKS,
    *column_names.POSITIONS,
    *column_names.BOUNDARIES,
    column_names.EXAMPLE_STARTS,
)
_SHAPE_COLUMNS = frozenset(
    [*(name for names in SHAPES.values() for name in names), *(side for _, side in column_names.SIDES)]
)
"""The columns by which each shape is recognised."""


@frozen
class RecordSchema:
    shape: str
    form: str
    """The shape in which the text is written: for preference data, that of its prompt ("pairs" if it is implicit)."""
    first: ColumnOrFormat | None
    """The main column: the text, the ids, the chat or the prompt."""
    answers: tuple[ColumnOrFormat, ...] = ()
    label: str | None = None
    other_shapes_columns: frozenset[str] | None = None
    """Columns that would make a record another shape's. None when flags chose the columns."""
    neutral: tuple[str, ...] = ()
    """Labels that are no verdict among these records, though they are among others."""
    is_chat: bool = False
    """Whether the chat template renders the records."""
    message_columns: tuple[str, ...] = ()
    """The prompt's and the answers' columns that hold messages in most of the first records."""

    @functools.cached_property
    def kind(self) -> str:
        return "supervised" if self.shape in SUPERVISED_SHAPES else self.shape

    @functools.cached_property
    def is_only_a_chat(self) -> bool:
        """Whether one column holds the whole chat, with its answers, and nothing judges them."""
        return self.kind == "supervised" and not self.answers

    @property
    def is_log(self) -> bool:
        """Whether the records are requests with their responses. The two are one chat, whatever their columns."""
        return self.shape in ("messages", "sharegpt") and bool(self.answers)

    @property
    def needed(self) -> list[str]:
        sources = [source for source in (self.first, *self.answers, self.label) if source is not None]
        return [name for source in sources for name in names_in(source)]

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        """The columns that hold the example itself, folded. Some are read only if they are there."""
        optional: Sequence[str] = _BESIDE_IDS if self.form == "tokenized" else ()
        if self.form == "alpaca":
            optional = column_names.ALPACA_COLUMNS
        return frozenset([*map(fold, self.needed), *optional])

    def reads(self, key: str) -> bool:
        return fold(key) in self.columns or (self.is_chat and snake_case(key) in SETTING_COLUMNS)

    def looks_at(self, key: str) -> bool:
        """Whether a column is read, or could show that a record has another shape."""
        return self.reads(key) or fold(key) in _SHAPE_COLUMNS or fold(key) in LABELS

    def has_messages(self, record: Record, source: ColumnOrFormat | None) -> bool:
        """Whether a prompt or an answer is written as messages. Text that spells some is text, unless most of its
        column does, as in a CSV file."""
        if not isinstance(source, str):
            return False
        value = value_of(record, source)
        return isinstance(value, list | dict) or (source in self.message_columns and holds_messages(value))

    def is_written_as_chat(self, record: Record) -> bool:
        if self.form in ("alpaca", "messages", "sharegpt"):
            return True
        return any(self.has_messages(record, source) for source in (self.first, *self.answers))

    def check(self, record: Record) -> None:
        """Refuse a record that another shape fits, since reading it as this one could lose its meaning."""
        if self.other_shapes_columns is None or self.other_shapes_columns.isdisjoint(_fold_keys(tuple(record))):
            return
        others = [shape for shape in _shapes_that_fit(record) if shape not in (self.shape, self.form)]
        if self.shape == "pairs":
            others = [shape for shape in others if shape not in SUPERVISED_SHAPES]
        labels = (value_of(record, name) for name in LABELS if name in self.other_shapes_columns)
        if self.kind == "supervised" and any(verdict_of(label) is not None for label in labels):
            others.append("unpaired")
        if self.shape == "pairs" and self.first is None and _prompt_form([record], self.answers) != "pairs":
            raise RecordError("another shape", "this pair has a prompt, but the first ones have none. Split the file.")
        if others:
            raise RecordError(
                "another shape",
                f"this record fits the shape {others[0]}, but the first ones are {self.shape}. "
                "Tokenize each shape by itself and join them with `varprep mix`, or reshape them with --map.",
            )


def find_schema(sample: Sequence[Record], options: EncodeOptions, *, has_template: bool) -> RecordSchema:
    """The schema that the flags ask for, or else the one that most of the sample has."""
    if options.shape in KINDS and (kind := kind_named(options.shape)).labels and not kind.has_mask:
        text = find_schema(sample, dataclasses.replace(options, shape="text"), has_template=has_template)
        if "label" not in _filled_columns(sample):
            raise VarprepError(
                f"no column 'label': the records have {list_names(keys_in(sample))}. Rename the right one."
            )
        return dataclasses.replace(text, shape=options.shape, label="label")
    records = list({keys_and_types(record): record for record in reversed(sample)}.values())[::-1]
    keys = keys_in(records)
    prompt = _source(options.prompt_column, options.prompt_format, "prompt")
    answer = _source(options.completion_column, options.completion_format, "completion")
    form = _asked_form(options, prompt, answer, sample)
    is_detected = form is None and options.shape is None
    form = form or _found_form(sample, options)
    if form is not None:
        named = options.text_column or options.messages_column or prompt
        schema = _schema_for(form, named, answer, sample, options, is_detected)
    elif guessed := _chat_or_question(sample, options, has_template):
        schema = _schema_for(*guessed, sample, options, is_detected)
        if schema.shape == "prompt-completion" and isinstance(schema.first, str) and schema.first != "prompt":
            schema = dataclasses.replace(schema, shape="messages")
    elif options.shape:
        schema = _schema_for("prompt-completion", None, None, sample, options, is_detected)
    else:
        schema = RecordSchema("text", "text", _text_column(sample, keys, options), other_shapes_columns=_SHAPE_COLUMNS)
    optional = [name for one in (prompt, answer) if isinstance(one, FormatString) for name in one.optional]
    for name in schema.needed:
        if name in optional or any(key_for(name, record) for record in records):
            continue
        fault = f"no column {name!r}: the records have {list_names(keys)}."
        if (name, None) in (("prompt", prompt), ("completion", answer)) and (prompt or answer):
            whole = " To train on all of one column, pass --text-column instead." if name == "completion" else ""
            raise UsageError(f"{fault} Say what the {name} is with --{name}-format or --{name}-column.{whole}")
        raise VarprepError(f"{fault} Name the right one with {_flags_for(schema)}.")
    if schema.kind in ("text", "tokenized"):
        return schema
    schema = dataclasses.replace(schema, message_columns=_message_columns(schema, sample))
    if options.as_chat or 2 * sum(map(schema.is_written_as_chat, sample)) >= len(sample):
        return dataclasses.replace(schema, is_chat=True)
    if options.system is not None:
        raise UsageError("--system is for chats, and these prompts are plain text. Add --as-chat.")
    return schema


def _message_columns(schema: RecordSchema, sample: Sequence[Record]) -> tuple[str, ...]:
    if schema.form == "alpaca" and schema.kind != "pairs":
        return ()
    columns = [source for source in (schema.first, *schema.answers) if isinstance(source, str)]
    return tuple(name for name in columns if _mostly_messages(_values(sample, name)))


def _mostly_messages(values: Sequence[object]) -> bool:
    some = [value for value in values[:: len(values) // 100 + 1] if not is_blank(value)]
    return 2 * sum(map(holds_messages, some)) > len(some)


def _chat_or_question(
    sample: Sequence[Record], options: EncodeOptions, has_template: bool
) -> tuple[str, ColumnOrFormat, ColumnOrFormat | None] | None:
    """The form and the columns of records under names of no shape. A column that holds messages is a chat."""
    kept = {*map(fold, options.keep)}
    keys = {fold(key): key for key in reversed(keys_in(sample)) if fold(key) not in kept}
    chats = [
        key
        for key in keys.values()
        if snake_case(key) not in SETTING_COLUMNS and _mostly_messages(_values(sample, key))
    ]
    whole = [key for key in chats if {"user", "assistant"} <= {*_roles(sample, key)} and fold(key) != "history"]
    if len(whole) == 1 and _ends_in_answer(sample, whole[0]):
        return "messages", whole[0], None
    if found := _question_and_answer(sample, options, has_template):
        return found
    asking = [key for key in chats if "user" in _roles(sample, key)]
    return ("messages", asking[0], None) if len(asking) == 1 else None


def _question_and_answer(
    sample: Sequence[Record], options: EncodeOptions, has_template: bool
) -> tuple[str, ColumnOrFormat, ColumnOrFormat] | None:
    """The form and the columns of records that have one question and one answer, under names of no shape."""
    present = _filled_columns(sample) - {*map(fold, options.keep)}
    questions = [name for name in column_names.QUESTIONS if name in present]
    answers = [name for name in column_names.ANSWERS if name in present]
    # Beside a question, `input` is its second part, as in Alpaca.
    if len(answers) != 1 or not questions or questions[1:] not in ([], ["input"]):
        return None
    both = [_values(sample, name) for name in (questions[0], *answers)]
    if not all(any(isinstance(one, str) or holds_messages(one) for one in values) for values in both):
        return None
    if _mostly_messages(both[0]) or not any(isinstance(one, str) for one in both[1]):
        return "prompt-completion", questions[0], answers[0]
    others = [name for name in (*column_names.ALPACA_COLUMNS, "system", "tools") if name != questions[0]]
    if has_template or options.as_chat or any(any(_values(sample, name)) for name in others):
        return "alpaca", questions[0], answers[0]
    return "prompt-completion", FormatString(rf"{{{questions[0]}}}\n"), answers[0]


def _source(column: str | None, written: str | None, part: str) -> ColumnOrFormat | None:
    if column is not None and written is not None:
        raise UsageError(f"--{part}-column and --{part}-format don't go together. Use {{{column}}} in the format.")
    return column if written is None else FormatString.parse(written, f"--{part}-format")


def _asked_form(
    options: EncodeOptions, prompt: ColumnOrFormat | None, answer: ColumnOrFormat | None, sample: Sequence[Record]
) -> str | None:
    sides = _sides(_filled_columns(sample))
    has_pairs = sides is not None and fold(options.messages_column) not in sides
    asked: list[tuple[str, ...]] = []
    if options.text_column is not None:
        asked.append(("text",))
    if options.messages_column is not None:
        is_prompt = has_pairs and not _ends_in_answer(sample, options.messages_column)
        asked.append(("pairs", "messages", "sharegpt") if is_prompt else ("messages", "sharegpt", "pairs"))
    if answer is not None:
        asked.append(("prompt-completion",))
    elif prompt is not None:
        asked.append(("pairs", "prompt-completion") if has_pairs else ("prompt-completion", "pairs"))
    if options.chosen_column is not None or options.rejected_column is not None:
        if any("pairs" not in forms for forms in asked) or options.shape == "unpaired":
            raise UsageError(
                "--chosen-column and --rejected-column are for pairs, and the other flags for another shape."
            )
        asked = [("pairs",) for _ in asked] or [("pairs",)]
    if len(asked) > 1:
        raise UsageError("Choose one of --text-column, --messages-column, and the prompt and completion flags.")
    if options.shape in (None, "unpaired"):
        if options.shape and asked == [("text",)]:
            raise UsageError("--shape unpaired doesn't go with --text-column. Leave one out.")
        return next((form for forms in asked for form in forms if not options.shape or form != "pairs"), None)
    if asked and options.shape not in asked[0]:
        raise UsageError(f"--shape {options.shape} doesn't go with these column and format flags. Leave one out.")
    return options.shape


def _roles(sample: Sequence[Record], column: str) -> list[str]:
    """The roles of the first chat in a column."""
    return next(_chats_roles(sample, column), [])


def _chats_roles(sample: Sequence[Record], column: str) -> Iterator[list[str]]:
    for value in _values(sample[:50], column):
        if roles := roles_in(value):
            yield roles


def _ends_in_answer(sample: Sequence[Record], column: str) -> bool:
    last = [roles[-1] == "assistant" for roles in _chats_roles(sample, column)]
    return 2 * sum(last) > len(last)


def _found_form(sample: Sequence[Record], options: EncodeOptions) -> str | None:
    votes: Counter[str] = Counter()
    examples = {keys_and_types(record): record for record in sample}
    for signature, count in Counter(map(keys_and_types, sample)).items():
        shapes = [
            shape for shape in _shapes_that_fit(examples[signature]) if not options.shape or shape in SUPERVISED_SHAPES
        ]
        votes[" and ".join(shapes)] += count if shapes else 0
    if not +votes:
        return None
    shapes = votes.most_common(1)[0][0].split(" and ")
    if len(shapes) > 1:
        flags = {"text": "--text-column text", "messages": "--messages-column messages"}
        choices = " or ".join(flags.get(shape, f"--shape {shape}") for shape in shapes)
        raise UsageError(f"the records fit more than one shape: {', '.join(shapes)}. Choose with {choices}.")
    return shapes[0]


def _schema_for(
    form: str,
    named: ColumnOrFormat | None,
    answer: ColumnOrFormat | None,
    sample: Sequence[Record],
    options: EncodeOptions,
    is_detected: bool,
) -> RecordSchema:
    shape = form
    answers: tuple[ColumnOrFormat, ...] = (answer,) if answer else SHAPES[form][1:]
    if form == "pairs":
        chosen, rejected = _sides(_filled_columns(sample)) or SHAPES["pairs"]
        answers = sides = options.chosen_column or chosen, options.rejected_column or rejected
        if fold(sides[0]) == fold(sides[1]):
            raise UsageError(f"both sides of a pair would be the column {sides[0]!r}. Name two columns.")
        form = "messages" if options.messages_column else "prompt-completion" if named else _prompt_form(sample, sides)
        if form == "pairs" and (named := _question_column(sample, sides)):
            # ms-swift's query may come with a history, like Alpaca's instruction.
            form = "alpaca" if "history" in _filled_columns(sample) or sides[0] == "response" else "prompt-completion"
    first = named or (None if form == "pairs" else SHAPES[form][0])
    if shape in ("messages", "sharegpt") and not _ends_in_answer(sample, str(first)):
        answers = _logged_answer(sample, str(first), options)
    schema = RecordSchema(shape, form, first, answers)
    if shape in SUPERVISED_SHAPES and (label := _label_column(sample, schema, options)):
        neutral = neutral_spellings(_values(sample, label))
        schema = dataclasses.replace(schema, shape="unpaired", label=label, neutral=neutral)
    # A label that the sample has is either read or warned of. One that comes only later would pass unseen.
    unseen = {*LABELS} - _filled_columns(sample) if shape in SUPERVISED_SHAPES else set()
    other_shapes_columns = (_SHAPE_COLUMNS | unseen) - {*map(fold, schema.needed)}
    return dataclasses.replace(schema, other_shapes_columns=other_shapes_columns) if is_detected else schema


def _logged_answer(sample: Sequence[Record], chat: str, options: EncodeOptions) -> tuple[str, ...]:
    """The one column that answers chats which end with the question, if there is one."""
    free = _filled_columns(sample) - {*map(fold, (chat, *options.keep))}
    names = [name for name in column_names.LOGGED_ANSWERS if name in free]
    names = [
        name for name in names if suggested_by(name) == ColumnKind.ANSWER or _mostly_messages(_values(sample, name))
    ]
    if not names:  # a response under another name, such as Bedrock's `modelOutput`
        others = [key for key in keys_in(sample) if fold(key) in free and suggested_by(key) == ColumnKind.ANSWER]
        names = [key for key in others if _mostly_messages(_values(sample, key))]
    return tuple(names) if len(names) == 1 else ()


def _sides(present: set[str]) -> tuple[str, ...] | None:
    return next(filter(present.issuperset, column_names.SIDES), None)


def _question_column(sample: Sequence[Record], sides: Sequence[str]) -> str | None:
    """The column that holds the prompt of pairs under another name, unless their sides hold it themselves."""
    name = next(
        (name for name in column_names.QUESTIONS if name in _filled_columns(sample) and name not in map(fold, sides)),
        None,
    )
    if name is None or any(isinstance(side, list) and len(side) > 1 for side in _values(sample, sides[0])):
        return None
    lacking = sum(
        not all(any(asked.strip() in text for text in texts_in(value_of(record, side))) for side in sides)
        if isinstance(asked := value_of(record, name), str)
        else holds_messages(asked)
        for record in sample
    )
    return name if 2 * lacking > len(sample) else None


def _prompt_form(sample: Sequence[Record], sides: Sequence[ColumnOrFormat]) -> str:
    present = _filled_columns(sample) - {*map(fold, sides)}
    forms = ("sharegpt", "prompt-completion", "messages", "alpaca")
    return next((form for form in forms if SHAPES[form][0] in present), "pairs")


def _label_column(sample: Sequence[Record], schema: RecordSchema, options: EncodeOptions) -> str | None:
    if options.shape not in (None, "unpaired"):
        return None
    free = _filled_columns(sample) - {*map(fold, schema.needed)}
    names = [name for name in LABELS if name in free]
    found = next((name for name in names if are_verdicts(_values(sample, name))), None)
    return found or (next(iter(names), "label") if options.shape else None)


def _values(sample: Sequence[Record], name: str) -> list[object]:
    return [value for record in sample if (value := value_of(record, name)) is not None]


def _text_column(sample: Sequence[Record], keys: Sequence[str], options: EncodeOptions) -> str:
    for name in ("text", "input_ids", "messages", "conversations"):
        if name in map(fold, keys) and name not in _filled_columns(sample):
            raise VarprepError(f"the column {name!r} is null in the first records. Fill it in, or name another.")
    return only_text_column(sample, _SHAPE_COLUMNS, options.keep)


def _flags_for(schema: RecordSchema) -> str:
    if schema.form in ("messages", "sharegpt"):
        return "--messages-column"
    if schema.shape == "pairs":
        return "--chosen-column, --rejected-column or --prompt-column"
    return "--text-column" if schema.form == "text" else "the column and format flags, or another --shape"


@functools.lru_cache(maxsize=256)
def _fold_keys(keys: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(fold, keys))


def keys_and_types(record: Record) -> tuple[object, ...]:
    return (*record, *map(type, record.values()))


def _filled_columns(records: Sequence[Record]) -> set[str]:
    return set(map(fold, {key for record in records for key, value in record.items() if value is not None}))


def _shapes_that_fit(record: Record) -> list[str]:
    present = _filled_columns([record])
    if isinstance(value_of(record, "text"), dict):  # the format that a request to OpenAI's Responses asks for
        present.remove("text")
    shapes = [
        shape for shape, names in SHAPES.items() if (_sides(present) if shape == "pairs" else present >= {*names})
    ]
    # A pair's prompt may be written in any of the shapes that have an answer.
    return [shape for shape in shapes if "pairs" not in shapes or shape not in SUPERVISED_SHAPES]
