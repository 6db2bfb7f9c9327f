"""Which column is the text, when none has that name."""

import re
from collections.abc import Sequence

from varprep.encode.records.column_names import ANSWERS, OTHER_TEXT, QUESTIONS, ColumnKind, suggested_by
from varprep.encode.records.field_values import Record, fold, keys_in, list_names
from varprep.encode.records.keys import snake_case, texts_in
from varprep.encode.records.messages import holds_messages
from varprep.errors import UsageError

_ID = re.compile(r"(.*_)?(u?u?id|guid|ids|idx|index|key|hash|sha\d*|url|uri|path|filename|version)")
_ANSWERS = (ColumnKind.ANSWER, ColumnKind.REJECTED)
_PARTS = (
    *_ANSWERS,
    ColumnKind.CONTEXT,
    ColumnKind.OPTIONS,
    ColumnKind.SYSTEM,
    ColumnKind.REASONING,
    ColumnKind.TOOLS,
    ColumnKind.ROLE,
)


def only_text_column(sample: Sequence[Record], shape_columns: frozenset[str], keep: Sequence[str]) -> str:
    """The one column of strings, unless something suggests that it is an id or only a part of the example."""
    keys = keys_in(sample)
    texts = {fold(key): key for record in sample for key, value in record.items() if isinstance(value, str)}
    texts = {name: key for name, key in texts.items() if not _describes_the_file(key, sample)} or texts
    kept = set(map(fold, keep))
    candidates = [key for name, key in texts.items() if len(texts) == 1 or name not in kept]
    doubt = ""
    # Beside `content`, other text is taken for metadata, such as a file's path, unless its name says otherwise.
    if OTHER_TEXT in texts.keys() - kept and len(candidates) > 1:
        others = [key for key in keys if fold(key) not in (OTHER_TEXT, *kept)]
        parts = {*shape_columns, "summary", "translation"}
        if not any(fold(key) in parts or suggested_by(key) in _PARTS for key in others):
            chats = [key for key in others if any(holds_messages(record.get(key)) for record in sample)]
            if not _reason_for_doubt(texts[OTHER_TEXT], chats, sample, shape_columns):
                return texts[OTHER_TEXT]
    if len(candidates) == 1:
        siblings = [key for key in keys if fold(key) not in texts and fold(key) not in kept]
        doubt = _reason_for_doubt(candidates[0], siblings, sample, shape_columns)
        if not doubt:
            return candidates[0]
    if answers := [key for key in keys if fold(key) in ANSWERS and type(sample[0].get(key)) is int]:
        raise UsageError(_about_numbers(keys, answers[0]))
    lists = [value for value in sample[0].values() if isinstance(value, list) and value]
    is_wrapper = len(sample) == 1 and any(isinstance(value[0], dict) for value in lists)
    raise UsageError(
        f"can't tell what to tokenize among {list_names(keys)}{doubt and ': '}{doubt}. Pass --text-column, "
        "--messages-column, --prompt-column with --completion-column, "
        "or --prompt-format with --completion-format; or reshape the records with --map."
        + (" If one key holds the records, name it with --field." if is_wrapper else "")
    )


def _describes_the_file(column: str, sample: Sequence[Record]) -> bool:
    """Whether it is metadata that every record has alike, as the other keys of a JSON wrapper are."""
    first = sample[0].get(column)
    is_named_so = suggested_by(column) is ColumnKind.METADATA
    return is_named_so and len(sample) > 1 and all(record.get(column) == first for record in sample)


def _about_numbers(keys: Sequence[str], answer: str) -> str:
    question = next((key for key in keys if fold(key) in QUESTIONS), "QUESTION")
    cause = f"can't tell what to tokenize among {list_names(keys)}: {answer!r} holds numbers"
    if options := [key for key in keys if suggested_by(key) is ColumnKind.OPTIONS]:
        return (
            f"{cause}, which seem to count the options in {list_names(options)}. "
            "Number those alike in --prompt-format, "
            f"as in {{{options[0]}:0}} or {{{options[0]}:1}}, and pass --completion-column {answer}; "
            "or reshape the records with --map."
        )
    return (
        f"{cause}, which may stand for classes. If they are the answers, pass --prompt-column {question} "
        f"--completion-column {answer}; to train one column as plain text, pass --text-column."
    )


def _reason_for_doubt(
    column: str, siblings: Sequence[str], sample: Sequence[Record], shape_columns: frozenset[str]
) -> str:
    if _ID.fullmatch(snake_case(column)):
        return f"the only text, {column!r}, is named like an id"
    if suggested_by(column) in _ANSWERS:
        return f"the only text, {column!r}, is named like an answer"
    if any(holds_messages(record.get(column)) for record in sample):
        return f"{column!r} holds messages"
    for key in siblings:
        values = [record.get(key) for record in sample]
        if fold(key) in shape_columns or suggested_by(key) in _ANSWERS:
            return f"{key!r} looks like a part of the example"
        if any(map(holds_messages, values)) or (suggested_by(key) != ColumnKind.METADATA and any(texts_in(values))):
            return f"{key!r} holds text too"
    return ""
