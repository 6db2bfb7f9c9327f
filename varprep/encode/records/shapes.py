"""Which shape the records have, and which of their columns hold what."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from varprep.encode.records.columns import only_text_column, texts_in
from varprep.encode.records.fields import FormatString, Record, fold, key_for, keys_in, listed, value_of
from varprep.encode.records.messages import is_chat, read_messages
from varprep.encode.records.verdicts import LABELS, are_verdicts, neutral_spellings, verdict_of
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.options.encoding import EncodeOptions

Field = str | FormatString
"""A column's name, or text built from columns."""

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
POSITIONS = ("position_ids", "input_pos")
BOUNDARIES = ("seq_lengths", "seq_lens", "cu_seqlens")
_QUESTIONS = ("question", "query", "problem", "input")
_NEEDS = {
    "text": ("text",),
    "tokenized": ("input_ids",),
    "prompt-completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "pairs": ("chosen", "rejected"),
}
_CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs")
_EXTRAS = {
    "text": (),
    "tokenized": ("labels", "attention_mask", *LOSS_MASKS, *POSITIONS, *BOUNDARIES),
    "alpaca": ("input", "history", *_CHAT_EXTRAS),
}
_TELLING = frozenset(name for names in _NEEDS.values() for name in names)
_ANSWERED = ("prompt-completion", "alpaca", "messages", "sharegpt")


@dataclass(frozen=True)
class RecordSchema:
    shape: str
    form: str
    """The shape in which the text is written: for preference data, that of its prompt ("pairs" if it is implicit)."""
    first: Field | None
    """The text, the ids, the chat or the prompt."""
    answers: tuple[Field, ...] = ()
    label: str | None = None
    rivals: frozenset[str] | None = None
    """Columns that would make a record another shape's. None when flags chose the columns."""
    neutral: tuple[str, ...] = ()
    """Labels that are no verdict among these records, though they are among others."""

    @property
    def kind(self) -> str:
        return "supervised" if self.shape in _ANSWERED else self.shape

    @property
    def needed(self) -> list[str]:
        sources = [source for source in (self.first, *self.answers, self.label) if source is not None]
        return [name for source in sources for name in ([source] if isinstance(source, str) else source.names)]

    @property
    def optional(self) -> tuple[str, ...]:
        return _EXTRAS.get(self.form, _CHAT_EXTRAS)

    def may_read(self, key: str) -> bool:
        return fold(key) in {*map(fold, self.needed), *self.optional, *_TELLING, *LABELS, *MEDIA}

    def check(self, record: Record) -> None:
        """Refuse a record that another shape fits, since reading it as this one could lose its meaning."""
        if self.rivals is None or self.rivals.isdisjoint(_folded(tuple(record))):
            return
        others = [shape for shape in _fitting(record) if shape not in (self.shape, self.form)]
        if self.shape == "pairs":
            others = [shape for shape in others if shape not in _ANSWERED]
        labels = (value_of(record, name) for name in LABELS if name in self.rivals)
        if self.kind == "supervised" and any(verdict_of(label) is not None for label in labels):
            others.append("unpaired")
        if self.shape == "pairs" and self.first is None and _prompt_form(_present([record])) != "pairs":
            raise RecordError("another shape", "this pair has a prompt, but the first ones have none. Split the file.")
        if others:
            raise RecordError(
                "another shape",
                f"this record fits the shape {others[0]}, but the first ones are {self.shape}. "
                "Tokenize each shape by itself and join them with `varprep mix`, or pass --shape.",
            )


def find_schema(sample: Sequence[Record], options: EncodeOptions) -> RecordSchema:
    """The schema that the flags ask for, or else the one that most of the sample has."""
    records = list({_signature(record): record for record in reversed(sample)}.values())[::-1]
    keys = keys_in(records)
    prompt = _source(options.prompt_column, options.prompt_format, "prompt")
    answer = _source(options.completion_column, options.completion_format, "completion")
    form = _asked_form(options, prompt, answer, sample)
    is_free = form is None and options.shape is None
    form = form or _found_form(sample, options)
    if form is None:
        schema = RecordSchema("text", "text", _text_column(sample, keys, options), rivals=_TELLING)
    else:
        schema = _lay_out(form, prompt, answer, sample, options, is_free)
    for name in schema.needed:
        if any(key_for(name, record) for record in records):
            continue
        fault = f"no column {name!r}: the records have {listed(keys)}."
        if (name, None) in (("prompt", prompt), ("completion", answer)) and (prompt or answer):
            whole = " To train on all of one column, pass --text-column instead." * (name == "completion")
            raise UsageError(f"{fault} Say what the {name} is with --{name}-format or --{name}-column.{whole}")
        raise VarprepError(f"{fault} Name the right one with {_flags_for(schema)}.")
    return schema


def _source(column: str | None, written: str | None, part: str) -> Field | None:
    if column is not None and written is not None:
        raise UsageError(f"--{part}-column and --{part}-format don't go together. Use {{{column}}} in the format.")
    return column if written is None else FormatString.parse(written, f"--{part}-format")


def _asked_form(
    options: EncodeOptions, prompt: Field | None, answer: Field | None, sample: Sequence[Record]
) -> str | None:
    has_pairs = {"chosen", "rejected"} <= _present(sample)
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
    if len(asked) > 1:
        raise UsageError("Choose one of --text-column, --messages-column, and the prompt and completion flags.")
    if options.shape in (None, "unpaired"):
        if options.shape and asked == [("text",)]:
            raise UsageError("--shape unpaired doesn't go with --text-column. Leave one out.")
        return next((form for forms in asked for form in forms if not options.shape or form != "pairs"), None)
    if asked and options.shape not in asked[0]:
        raise UsageError(f"--shape {options.shape} doesn't go with these column and format flags. Leave one out.")
    return options.shape


def _ends_in_answer(sample: Sequence[Record], column: str) -> bool:
    chats = (read_messages(value, column) for record in sample if is_chat(value := value_of(record, column)))
    try:
        return bool(next(chats)[-1]["role"] == "assistant")
    except (StopIteration, RecordError):
        return False


def _found_form(sample: Sequence[Record], options: EncodeOptions) -> str | None:
    votes: Counter[str] = Counter()
    examples = {_signature(record): record for record in sample}
    for signature, count in Counter(map(_signature, sample)).items():
        shapes = [shape for shape in _fitting(examples[signature]) if not options.shape or shape in _ANSWERED]
        votes[" and ".join(shapes)] += count if shapes else 0
    if not +votes:
        return "prompt-completion" if options.shape else None
    shapes = votes.most_common(1)[0][0].split(" and ")
    if len(shapes) > 1:
        flags = {"text": "--text-column text", "messages": "--messages-column messages"}
        choices = " or ".join(flags.get(shape, f"--shape {shape}") for shape in shapes)
        raise UsageError(f"the records fit more than one shape: {', '.join(shapes)}. Choose with {choices}.")
    return shapes[0]


def _lay_out(
    form: str,
    prompt: Field | None,
    answer: Field | None,
    sample: Sequence[Record],
    options: EncodeOptions,
    is_free: bool,
) -> RecordSchema:
    shape = form
    named = options.text_column or options.messages_column or prompt
    answers: tuple[Field, ...] = (answer,) if answer else _NEEDS[form][1:]
    if form == "pairs":
        answers = _NEEDS["pairs"]
        form = "messages" if options.messages_column else "prompt-completion" if prompt else ""
        form = form or _prompt_form(_present(sample))
    if form == "pairs" and (named := _question_column(sample)):
        form = "prompt-completion"
    first = named or (None if form == "pairs" else _NEEDS[form][0])
    schema = RecordSchema(shape, form, first, answers)
    if shape in _ANSWERED and (label := _label_column(sample, schema, options)):
        neutral = neutral_spellings(_values(sample, label))
        schema = dataclasses.replace(schema, shape="unpaired", label=label, neutral=neutral)
    # A label that the sample has is either read or warned of. One that comes only later would pass unseen.
    unseen = {*LABELS} - _present(sample) if shape in _ANSWERED else set()
    rivals = (_TELLING | unseen) - {*map(fold, schema.needed)}
    return dataclasses.replace(schema, rivals=rivals) if is_free else schema


def _question_column(sample: Sequence[Record]) -> str | None:
    """The column that holds the prompt of pairs under another name, unless their sides hold it themselves."""
    name = next(filter(_present(sample).__contains__, _QUESTIONS), None)
    if name is None or any(isinstance(side, list) and len(side) > 1 for side in _values(sample, "chosen")):
        return None
    lacking = sum(
        isinstance(asked := value_of(record, name), str)
        and not all(any(asked.strip() in text for text in texts_in(value_of(record, side))) for side in _NEEDS["pairs"])
        for record in sample
    )
    return name if 2 * lacking > len(sample) else None


def _prompt_form(present: set[str]) -> str:
    forms = ("sharegpt", "prompt-completion", "messages", "alpaca")
    return next((form for form in forms if _NEEDS[form][0] in present), "pairs")


def _label_column(sample: Sequence[Record], schema: RecordSchema, options: EncodeOptions) -> str | None:
    if options.shape not in (None, "unpaired"):
        return None
    free = _present(sample) - {*map(fold, schema.needed)}
    names = [name for name in LABELS if name in free]
    found = next((name for name in names if are_verdicts(_values(sample, name))), None)
    return found or (next(iter(names), "label") if options.shape else None)


def _values(sample: Sequence[Record], name: str) -> list[object]:
    return [value for record in sample if (value := value_of(record, name)) is not None]


def _text_column(sample: Sequence[Record], keys: Sequence[str], options: EncodeOptions) -> str:
    for name in ("text", "input_ids", "messages", "conversations"):
        if name in map(fold, keys) and name not in _present(sample):
            raise VarprepError(f"the column {name!r} is null in the first records. Fill it in, or name another.")
    return only_text_column(sample, _TELLING, options.keep)


def _flags_for(schema: RecordSchema) -> str:
    if schema.form in ("messages", "sharegpt"):
        return "--messages-column"
    return "--text-column" if schema.form == "text" else "the column and format flags, or another --shape"


@functools.lru_cache(maxsize=256)
def _folded(keys: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(fold, keys))


def _signature(record: Record) -> tuple[object, ...]:
    return (*record, *map(type, record.values()))


def _present(records: Sequence[Record]) -> set[str]:
    return set(map(fold, {key for record in records for key, value in record.items() if value is not None}))


def _fitting(record: Record) -> list[str]:
    present = _present([record])
    shapes = [shape for shape, names in _NEEDS.items() if present.issuperset(names)]
    # A pair's prompt may be written in any of the shapes that have an answer.
    return [shape for shape in shapes if "pairs" not in shapes or shape not in _ANSWERED]
