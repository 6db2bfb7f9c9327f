"""The rule for columns: one that is not read, and that the example seems to need, makes a bad record.

Any other column is metadata. So is one that only repeats what the example says, or that `--keep` names.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from varprep.encode.dialects.trainers import ROLES as ROLE_NAMES
from varprep.encode.records.chats import ROLES, Message
from varprep.encode.records.column_names import LOSS_MASKS, SIDES, Holds, suggested_by
from varprep.encode.records.column_remedies import refusal
from varprep.encode.records.field_values import Record, decoded, fold, keys_in, truth_of, value_of
from varprep.encode.records.keys import is_blank, leaves, snake_case, texts_in
from varprep.encode.records.messages import MessageReader, holds_messages, is_unfinished
from varprep.encode.records.shapes import RecordSchema
from varprep.encode.records.tools import holds_tools
from varprep.encode.records.unpaired_labels import LABELS, are_classes, verdict_of
from varprep.encode.records.unused_keys import count_words
from varprep.errors import RecordError
from varprep.options.encoding import EncodeOptions

_PASSAGE = 15  # words. Beside a question and its answer, a longer text under any name may be what they are about.
_MARKS = (Holds.WEIGHT, Holds.MASK, Holds.TRAIN, Holds.EXCLUDE)
_BESIDE_TEXT = (*_MARKS, Holds.ANSWER, Holds.REJECTED, Holds.ROLE, Holds.PROMPT_LENGTH, Holds.MEDIA, Holds.MESSAGES)
_SWITCH_VALUES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high", "think", "no_think")
_PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)")
_MEDIA_FILE = re.compile(r"(?i)\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|mp4|webm)\Z")
_CLOSING_MARKUP = re.compile(r"(\s|<[^<>]*>|[.!])*\Z")


@dataclass(frozen=True)
class ColumnRule:
    schema: RecordSchema
    accounted: frozenset[str]
    """The columns, folded, that a flag names or that the first records show to be metadata."""
    chat_columns: frozenset[str]
    """Beside plain text, those that hold messages in the first records."""
    is_answer_named: bool
    """Whether flags chose what to train. The user then knows of the answers that were not chosen."""

    @classmethod
    def of(cls, schema: RecordSchema, sample: Sequence[Record], options: EncodeOptions) -> "ColumnRule":
        accounted = {*map(fold, [*options.keep, *options.token_column, *filter(None, [options.weight_column])])}
        for name in LABELS:
            if are_classes([value for record in sample if (value := value_of(record, name)) is not None]):
                accounted.add(name)
        for better, worse in SIDES:  # whoever names one side of a pair to train on knows of the other
            if better in schema.columns and better.startswith(("chosen", "preferred")):
                accounted.add(worse)
        beside_text = keys_in(sample) if schema.kind == "text" else []
        chats = [key for key in beside_text if any(holds_messages(record.get(key)) for record in sample)]
        flags = ("text_column", "messages_column", "completion_column", "completion_format", "chosen_column")
        is_named = options.shape == "text" or any(getattr(options, flag) for flag in flags)
        return cls(schema, frozenset(accounted), frozenset(chats), is_named)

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
        if fold(key) in (self.schema.rivals or ()) and fold(key) not in self.schema.columns:
            return True
        is_free = fold(key) not in self.accounted and fold(key) not in self.schema.columns
        return is_free and not self.is_answer_named and (key in self.chat_columns or suggested_by(key) in _BESIDE_TEXT)

    def is_harmless(self, key: str, sample: Sequence[Record]) -> bool:
        """Whether a table's column can go undecoded: by its name and its type, no value of it could matter."""
        if self.schema.looks_at(key) or suggested_by(key) not in (Holds.METADATA, Holds.UNKNOWN):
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
        judge = _Judge(self, record, example, all(side and side[-1]["role"] == "assistant" for side in sides))
        needed = {}
        for key, value in columns.items():
            if (holds := judge.needed_as(key, value)) and fold(key) not in self.accounted:
                needed[key] = holds
        if needed:
            raise refusal(needed, record, self.schema)


class _Judge:
    """Says, for one record, what its example needs an unused column as."""

    def __init__(self, rule: ColumnRule, record: Record, example: Any, is_answered: bool) -> None:
        self._rule, self._schema, self._record = rule, rule.schema, record
        self._example, self._is_answered = example, is_answered

    @functools.cached_property
    def _said(self) -> str:
        return " ".join(" ".join(texts_in(self._example)).split())

    def _repeats(self, value: Any) -> bool:
        if holds_messages(value):
            with contextlib.suppress(RecordError):
                messages = MessageReader(frozenset()).read(value, "")
                value = [[one["content"], one.get("reasoning_content"), one.get("tool_calls")] for one in messages]
        return all(" ".join(str(leaf).split()) in self._said for leaf in leaves(value))

    def needed_as(self, key: str, value: Any) -> Holds | None:
        kind, holds = self._schema.kind, suggested_by(key)
        if kind == "tokenized":
            return self._beside_ids(key, value, holds)
        if kind == "text":
            return self._beside_text(key, value, holds) if self._rule.could_refuse(key) else None
        if holds is Holds.METADATA and not isinstance(value, list):
            return Holds.MEDIA if isinstance(value, str) and self._is_missing_image(value) else None
        if is_blank(value):
            return None
        if holds in _MARKS:
            return holds if _changes_training(holds, value) else None
        if holds is Holds.MEDIA or (isinstance(value, str) and self._is_missing_image(value)):
            return None if isinstance(value, int | float) else Holds.MEDIA
        if holds is Holds.FINISH:
            return holds if is_unfinished(value) else None
        if holds is Holds.VERDICT:
            return holds if kind == "supervised" and verdict_of(value) is False else None
        if holds is Holds.PREFERENCE:
            sides = tuple(map(fold, self._schema.answers))
            return holds if kind == "pairs" and sides not in SIDES else None
        found = self._as_part(key, value, holds)
        return found if found and not self._repeats(value) else None

    def _is_missing_image(self, value: str) -> bool:
        return bool(_MEDIA_FILE.search(value[-6:]) and _PLACEHOLDER.search(self._said))

    def _as_part(self, key: str, value: Any, holds: Holds) -> Holds | None:
        is_passed_over = self._rule.is_answer_named and self._is_answered
        if holds is Holds.ANSWER:
            # Beside a worked answer, a number or a few words are its result, kept for grading.
            is_result = self._is_answered and sum(map(len, map(str.split, texts_in(value)))) <= 3
            is_reply = re.search("response|completion|reply|output", snake_case(key)) and any(texts_in(value))
            return None if is_passed_over or (is_result and not is_reply) else holds
        if holds is Holds.OPTIONS:
            is_letter = len(snake_case(key)) == 1
            return holds if not is_letter or {"a", "b"} <= {*map(snake_case, self._record)} else None
        if holds is Holds.REJECTED:
            return holds if value is True or any(texts_in(value)) else None
        if isinstance(value, int | float):
            return None
        if holds is Holds.REASONING:
            return holds if any(fold(text) not in _SWITCH_VALUES for text in texts_in(value)) else None
        if holds in (Holds.CONTEXT, Holds.SYSTEM, Holds.TOOLS):
            return holds if any(texts_in(value)) else None
        if holds_messages(value):
            return None if is_passed_over or holds is Holds.METADATA else Holds.MESSAGES
        if _spells_tools(value):
            return Holds.TOOLS
        if holds is Holds.METADATA:
            return None
        if isinstance(value, dict):
            return next(filter(None, (self.needed_as(str(name), one) for name, one in value.items())), None)
        is_question = self._schema.form in ("alpaca", "prompt-completion") and not self._schema.message_columns
        if is_question and not is_passed_over and sum(map(count_words, texts_in(value))) >= _PASSAGE:
            return Holds.UNKNOWN
        return None

    def _beside_text(self, key: str, value: Any, holds: Holds) -> Holds | None:
        """A document is whole by itself, unless it is a question, a message or a prompt with its answer."""
        if is_blank(value):
            return None
        if holds in _MARKS:
            return holds if _changes_training(holds, value) else None
        if holds_messages(value):
            return None if self._repeats(value) else Holds.MESSAGES
        if holds is Holds.ROLE:
            return holds if ROLE_NAMES.get(fold(value), fold(value)) in ROLES else None
        if holds is Holds.PROMPT_LENGTH:
            return holds if value not in (0, "0") and re.search("prompt_(?!tokens)|start", snake_case(key)) else None
        if holds is Holds.MEDIA:
            return holds if _PLACEHOLDER.search(self._said) else None
        if holds not in (Holds.ANSWER, Holds.REJECTED) or (fold(key) == "target" and count_words(str(value)) < 2):
            return None
        if "_" in snake_case(key) and not any(texts_in(value)):  # a count or a score, such as `num_answers`
            return None
        answers = [_without_closing(" ".join(str(leaf).split())) for leaf in leaves(value)]
        return None if _without_closing(self._said).endswith(tuple(answers)) else holds

    def _beside_ids(self, key: str, value: Any, holds: Holds) -> Holds | None:
        """Unless the record has labels or a mask, all its ids are trained, which nothing else may contradict."""
        if holds in _MARKS and holds is not Holds.MASK:
            return holds if _changes_training(holds, value) else None
        if holds is Holds.MEDIA or snake_case(key) == "pixel_values":
            return None if is_blank(value) else Holds.MEDIA
        if re.fullmatch(
            r"(.*_)?(output|target|response|answer|completion|decoder_input|chosen|rejected)(_input)?_ids",
            snake_case(key),
        ):
            return Holds.ANSWER
        if any(value_of(self._record, name) is not None for name in ("labels", *LOSS_MASKS)):
            return None
        length = len(decoded(value_of(self._record, "input_ids"), "'input_ids'"))
        if holds is Holds.PROMPT_LENGTH:
            return holds if str(value) not in ("0", str(length), "") else None
        with contextlib.suppress(RecordError):
            values = decoded(value, "") if isinstance(value, str) and value.startswith("[") else value
            if isinstance(values, list | np.ndarray) and len(values) == length and fold(key) != "special_tokens_mask":
                is_binary = all(isinstance(one, int | float | np.number) and one in (0, 1) for one in values)
                return Holds.MASK if (is_binary and len(set(values)) == 2) or -100 in list(values) else None
        return None


def _without_closing(text: str) -> str:
    tail = text[-200:]
    return text[: len(text) - len(tail)] + _CLOSING_MARKUP.sub("", tail, count=1)


def _spells_tools(value: Any) -> bool:
    if isinstance(value, str):
        if not value.startswith("[") or "name" not in value:
            return False
        with contextlib.suppress(RecordError):
            value = decoded(value, "")
    return holds_tools(value)


def _changes_training(holds: Holds, value: Any) -> bool:
    if holds is Holds.EXCLUDE:
        return truth_of(value) is True
    if holds is Holds.TRAIN:
        return truth_of(value) is False
    if isinstance(value, str) and truth_of(value) is None and not re.match(r"\s*[-\[\d.]", value):
        return False  # a word, such as a font's weight
    return any(truth_of(leaf) is not True for leaf in leaves(value))
