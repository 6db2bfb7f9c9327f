"""The rule for columns: one that is not read, and that the example seems to need, makes a bad record.

Any other column is metadata. So is one that only repeats what the example says, or that `--keep` names.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from varprep.base.frozen import frozen
from varprep.encode.dialects.trainers import ROLES as ROLE_NAMES
from varprep.encode.records.chats import ROLES, Message
from varprep.encode.records.column_names import (
    LOSS_MASKS,
    SIDES,
    ColumnKind,
    are_sampling_options,
    names_passage,
    suggested_by,
)
from varprep.encode.records.column_remedies import column_refusal
from varprep.encode.records.field_values import Record, decode_json_string, fold, keys_in, truth_of, value_of
from varprep.encode.records.image_fields import image_column, names_file, names_images
from varprep.encode.records.keys import is_blank, leaves, snake_case, texts_in
from varprep.encode.records.messages import MessageReader, holds_messages
from varprep.encode.records.shapes import RecordSchema
from varprep.encode.records.tools import holds_tools
from varprep.encode.records.unpaired_labels import LABELS, are_classes, verdict_of
from varprep.encode.records.unused_keys import count_words, is_unfinished
from varprep.errors import RecordError
from varprep.options.encoding import EncodeOptions

_PASSAGE = 15  # words. Beside a question and its answer, a longer text under any name may be what they are about.
_TEMPLATE_WORDS = 50  # the most that a rendering of the example adds to it
_TRAINING_MARKS = (ColumnKind.WEIGHT, ColumnKind.MASK, ColumnKind.TRAIN, ColumnKind.EXCLUDE)
_BESIDE_TEXT = (
    *_TRAINING_MARKS,
    ColumnKind.ANSWER,
    ColumnKind.REJECTED,
    ColumnKind.ROLE,
    ColumnKind.PROMPT_LENGTH,
    ColumnKind.MEDIA,
    ColumnKind.MESSAGES,
)
_DOUBTFUL_METADATA = re.compile(r"status|source|(.*_)?(meta|metadata|info|attributes)")
_SWITCH_VALUES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high", "think", "no_think")
_PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)")
_MEDIA_FILE = re.compile(r"(?i)\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|mp4|webm)\Z")
_CLOSING_MARKUP = re.compile(r"(\s|<[^<>]*>|[.!])*\Z")


@frozen
class ColumnRule:
    schema: RecordSchema
    accounted: frozenset[str]
    """The columns, folded, that a flag names or that the first records show to be metadata."""
    chat_columns: frozenset[str]
    """Beside plain text, those that hold messages in the first records."""
    is_answer_named: bool
    """Whether flags chose what to train. The user then knows of the answers that were not chosen."""
    has_template: bool
    takes_images: bool = False
    """Whether the model has a processor."""

    @classmethod
    def of(
        cls,
        schema: RecordSchema,
        sample: Sequence[Record],
        options: EncodeOptions,
        has_template: bool,
        takes_images: bool = False,
    ) -> "ColumnRule":
        accounted = {*map(fold, [*options.keep, *options.token_column, *filter(None, [options.weight_column])])}
        for name in LABELS:
            if are_classes([value for record in sample if (value := value_of(record, name)) is not None]):
                accounted.add(name)
        for better, worse in SIDES:  # whoever names one side of a pair to train on knows of the other
            if better in schema.columns and better.startswith(("chosen", "preferred")):
                accounted.add(worse)
        beside_text = keys_in(sample) if schema.form == "text" else []
        chats = [key for key in beside_text if any(holds_messages(record.get(key)) for record in sample)]
        flags = ("text_column", "messages_column", "completion_column", "completion_format", "chosen_column")
        is_named = options.shape == "text" or any(getattr(options, flag) for flag in flags)
        return cls(schema, frozenset(accounted), frozenset(chats), is_named, has_template, takes_images)

    @functools.cached_property
    def _is_unread(self) -> dict[str, bool]:
        return {}

    def unread(self, record: Record) -> dict[str, Any]:
        """The columns that don't hold the example itself."""
        known, columns = self._is_unread, self.schema.columns
        if len(known) > 4096:
            known.clear()
        return {
            key: value
            for key, value in record.items()
            if value is not None and (known[key] if key in known else known.setdefault(key, fold(key) not in columns))
        }

    def could_refuse(self, key: str) -> bool:
        """Whether some value of this column, beside plain text, would make a bad record."""
        if fold(key) in (self.schema.other_shapes_columns or ()) and fold(key) not in self.schema.columns:
            return True
        is_unused = fold(key) not in self.accounted and fold(key) not in self.schema.columns
        if is_unused and self.takes_images and (names_images(key) or names_file(key)):
            return True
        return (
            is_unused and not self.is_answer_named and (key in self.chat_columns or suggested_by(key) in _BESIDE_TEXT)
        )

    def is_harmless(self, key: str, sample: Sequence[Record]) -> bool:
        """Whether a table's column can go undecoded: by its name and its type, no value of it could matter."""
        if self.takes_images and names_file(key):
            return False
        if self.schema.looks_at(key) or suggested_by(key) not in (ColumnKind.METADATA, ColumnKind.UNKNOWN):
            return False
        values = [value for record in sample if (value := record.get(key)) is not None][:20]
        # Beside ids, a list of numbers may be a mask.
        items = values if self.schema.kind == "tokenized" else list(leaves(values))
        return bool(items) and all(isinstance(item, int | float | bytes) for item in items)

    def check(
        self, record: Record, columns: Record | None = None, example: Any = None, sides: Sequence[list[Message]] = ()
    ) -> None:
        """`columns` are those that went unread, `example` has all the text that was read, and `sides` end each chat."""
        if columns is None:
            if len(record) == 1:
                return
            columns = self.unread(record)
            example = [value for key, value in record.items() if key not in columns]
        check = _RecordCheck(self, record, example, all(side and side[-1]["role"] == "assistant" for side in sides))
        needed = {}
        for key, value in columns.items():
            if (holds := check.needed_as(key, value)) and fold(key) not in self.accounted:
                needed[key] = holds
        if needed:
            raise column_refusal(needed, record, self.schema, self.has_template, self.takes_images)


class _RecordCheck:
    """Says, for one record, what its example needs an unused column as."""

    def __init__(self, rule: ColumnRule, record: Record, example: Any, is_answered: bool) -> None:
        self._rule, self._schema, self._record = rule, rule.schema, record
        self._example, self._is_answered = example, is_answered

    @functools.cached_property
    def _example_text(self) -> str:
        return " ".join(" ".join(texts_in(self._example)).split())

    def _repeats(self, value: Any) -> bool:
        if holds_messages(value):
            with contextlib.suppress(RecordError):
                messages = MessageReader(frozenset()).read(value, "")
                value = [[one["content"], one.get("reasoning_content"), one.get("tool_calls")] for one in messages]
        return all(" ".join(str(leaf).split()) in self._example_text for leaf in leaves(value))

    def needed_as(self, key: str, value: Any) -> ColumnKind | None:
        kind, holds = self._schema.kind, suggested_by(key)
        if kind == "tokenized":
            return self._beside_ids(key, value, holds)
        if self._schema.form == "text":
            return self._beside_text(key, value, holds) if self._rule.could_refuse(key) else None
        if holds is ColumnKind.METADATA and not isinstance(value, list):
            if isinstance(value, str) and self._is_missing_image(value):
                return ColumnKind.MEDIA
            return self._as_metadata(fold(key), value) if _may_not_be_metadata(key) else None
        if is_blank(value):
            return None
        if holds in _TRAINING_MARKS:
            return holds if _changes_training(holds, value) else None
        if holds is ColumnKind.MEDIA or (isinstance(value, str) and self._is_missing_image(value)):
            return None if isinstance(value, int | float) else ColumnKind.MEDIA
        if holds is ColumnKind.FINISH:
            return holds if is_unfinished(value) else None
        if holds is ColumnKind.VERDICT:
            return holds if kind == "supervised" and verdict_of(value) is False else None
        if holds is ColumnKind.PREFERENCE:
            sides = tuple(map(fold, self._schema.answers))
            return holds if kind == "pairs" and sides not in SIDES else None
        found = self._as_part(key, value, holds)
        return found if found and not self._repeats(value) and not self._is_rendering(key, value) else None

    def _as_metadata(self, name: str, value: Any) -> ColumnKind | None:
        """What a column holds though its name is that of metadata."""
        if name == "status":
            return ColumnKind.FINISH if self._is_response() and is_unfinished(value) else None
        if name == "source":
            is_long = isinstance(value, str) and len(value) >= 2 * _PASSAGE
            return ColumnKind.UNKNOWN if is_long and self._is_new_passage(value) else None
        with contextlib.suppress(RecordError):
            inner = decode_json_string(value, "") if isinstance(value, str) and value.startswith("{") else value
            if isinstance(inner, dict) and any(names_passage(k) and self._is_new_passage(v) for k, v in inner.items()):
                return ColumnKind.CONTEXT
        return None

    def _is_response(self) -> bool:
        """Whether the record has an API's response. Any other record's status is that of a task or a review."""
        return self._schema.is_log or "incomplete_details" in self._record

    def _is_new_passage(self, value: Any) -> bool:
        return sum(map(count_words, texts_in(value))) >= _PASSAGE and not self._repeats(value)

    def _is_rendering(self, key: str, value: Any) -> bool:
        """Whether a column is the whole example in some template, as the `text` of Alpaca's own data is."""
        if not isinstance(value, str) or names_passage(key):
            return False
        turns = [" ".join(text.split()) for text in _turn_texts(self._example) if text.strip()]
        rest = " ".join(value.split())
        if not _without_end_markup(rest).endswith(tuple(map(_without_end_markup, turns))):
            return False
        for turn in sorted(turns, key=len, reverse=True):
            if turn not in rest:
                return False
            rest = rest.replace(turn, " ", 1)
        return count_words(rest) <= _TEMPLATE_WORDS

    def _is_missing_image(self, value: str) -> bool:
        return bool(_MEDIA_FILE.search(value[-6:]) and _PLACEHOLDER.search(self._example_text))

    def _as_part(self, key: str, value: Any, holds: ColumnKind) -> ColumnKind | None:
        is_other_answer_chosen = self._rule.is_answer_named and self._is_answered
        if holds is ColumnKind.ANSWER:
            # Beside a worked answer, a number or a few words are its result, kept for grading.
            is_result = self._is_answered and sum(map(len, map(str.split, texts_in(value)))) <= 3
            is_reply = re.search("response|completion|reply|output", snake_case(key)) and any(texts_in(value))
            return None if is_other_answer_chosen or (is_result and not is_reply) else holds
        if holds is ColumnKind.OPTIONS:
            if are_sampling_options(value):
                return None
            is_letter = len(snake_case(key)) == 1
            return holds if not is_letter or {"a", "b"} <= {*map(snake_case, self._record)} else None
        if holds is ColumnKind.REJECTED:
            return holds if value is True or any(texts_in(value)) else None
        if isinstance(value, int | float):
            return None
        if holds is ColumnKind.REASONING:
            return holds if any(fold(text) not in _SWITCH_VALUES for text in texts_in(value)) else None
        if fold(key) == "code" and isinstance(value, str) and not any(map(str.isspace, value.strip())):
            return None  # an identifier, not a program
        if holds in (ColumnKind.CONTEXT, ColumnKind.SYSTEM, ColumnKind.TOOLS):
            return holds if any(texts_in(value)) else None
        if holds_messages(value):
            return None if is_other_answer_chosen or holds is ColumnKind.METADATA else ColumnKind.MESSAGES
        if _spells_tools(value):
            return ColumnKind.TOOLS
        if holds is ColumnKind.METADATA:
            return None
        if isinstance(value, dict):
            return next(filter(None, (self.needed_as(str(name), one) for name, one in value.items())), None)
        is_question = self._schema.form in ("alpaca", "prompt-completion") and not self._schema.message_columns
        if is_question and not is_other_answer_chosen and sum(map(count_words, texts_in(value))) >= _PASSAGE:
            return ColumnKind.UNKNOWN
        return None

    def _beside_text(self, key: str, value: Any, holds: ColumnKind) -> ColumnKind | None:
        """A document is whole by itself, unless it is a question, a message or a prompt with its answer."""
        if is_blank(value):
            return None
        if self._rule.takes_images and image_column({key: value}):  # the text is its caption
            return ColumnKind.MEDIA
        if holds in _TRAINING_MARKS:
            return holds if _changes_training(holds, value) else None
        if holds_messages(value):
            return None if self._repeats(value) else ColumnKind.MESSAGES
        if holds is ColumnKind.ROLE:
            return holds if ROLE_NAMES.get(fold(value), fold(value)) in ROLES else None
        if holds is ColumnKind.PROMPT_LENGTH:
            return holds if value not in (0, "0") and re.search("prompt_(?!tokens)|start", snake_case(key)) else None
        if holds is ColumnKind.MEDIA:
            return holds if _PLACEHOLDER.search(self._example_text) else None
        if holds not in (ColumnKind.ANSWER, ColumnKind.REJECTED) or (
            fold(key) == "target" and count_words(str(value)) < 2
        ):
            return None
        if "_" in snake_case(key) and not any(texts_in(value)):  # a count or a score, such as `num_answers`
            return None
        answers = [_without_end_markup(" ".join(str(leaf).split())) for leaf in leaves(value)]
        return None if _without_end_markup(self._example_text).endswith(tuple(answers)) else holds

    def _beside_ids(self, key: str, value: Any, holds: ColumnKind) -> ColumnKind | None:
        """Unless the record has labels or a mask, all its ids are trained, which nothing else may contradict."""
        if holds in _TRAINING_MARKS and holds is not ColumnKind.MASK:
            return holds if _changes_training(holds, value) else None
        if holds is ColumnKind.MEDIA or snake_case(key) == "pixel_values":
            return None if is_blank(value) else ColumnKind.MEDIA
        if re.fullmatch(
            r"(.*_)?(output|target|response|answer|completion|decoder_input|chosen|rejected)(_input)?_ids",
            snake_case(key),
        ):
            return ColumnKind.ANSWER
        if any(value_of(self._record, name) is not None for name in ("labels", *LOSS_MASKS)):
            return None
        length = len(decode_json_string(value_of(self._record, "input_ids"), "'input_ids'"))
        if holds is ColumnKind.PROMPT_LENGTH:
            return holds if str(value) not in ("0", str(length), "") else None
        with contextlib.suppress(RecordError):
            values = decode_json_string(value, "") if isinstance(value, str) and value.startswith("[") else value
            if isinstance(values, list | np.ndarray) and len(values) == length and fold(key) != "special_tokens_mask":
                is_binary = all(isinstance(one, int | float | np.number) and one in (0, 1) for one in values)
                return ColumnKind.MASK if (is_binary and len(set(values)) == 2) or -100 in list(values) else None
        return None


@functools.lru_cache(maxsize=4096)
def _may_not_be_metadata(column: str) -> bool:
    return bool(_DOUBTFUL_METADATA.fullmatch(snake_case(column)))


def _turn_texts(example: Any) -> Iterator[str]:
    """The texts in nested lists of texts and messages."""
    if isinstance(example, list):
        for item in example:
            yield from _turn_texts(item)
    elif isinstance(text := example.get("content") if isinstance(example, dict) else example, str):
        yield text


def _without_end_markup(text: str) -> str:
    tail = text[-200:]
    return text[: len(text) - len(tail)] + _CLOSING_MARKUP.sub("", tail, count=1)


def _spells_tools(value: Any) -> bool:
    if isinstance(value, str):
        if not value.startswith("[") or "name" not in value:
            return False
        with contextlib.suppress(RecordError):
            value = decode_json_string(value, "")
    return holds_tools(value)


def _changes_training(holds: ColumnKind, value: Any) -> bool:
    if holds is ColumnKind.EXCLUDE:
        return truth_of(value) is True
    if holds is ColumnKind.TRAIN:
        return truth_of(value) is False
    if isinstance(value, str) and truth_of(value) is None and not re.match(r"\s*[-\[\d.]", value):
        return False  # a word, such as a font's weight
    return any(truth_of(leaf) is not True for leaf in leaves(value))
