"""What a column's name and values suggest that it holds."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from varprep.encode.records.dialects import OTHER_TEXT
from varprep.encode.records.fields import Record, fold, keys_in, listed
from varprep.encode.records.messages import is_chat
from varprep.errors import UsageError

_ID = re.compile(r".*\b(u?u?id|guid|ids|idx|index|key|hash|sha\d*|url|uri|path|filename|version)")
_ANSWER = re.compile(r"\b((answer|completion|response|output|solution|target)s?|reply|replies|chosen|rejected)\b")
_METADATA = re.compile(r"\b(meta|metadata|info|attributes|stats|tags|keywords|categories|licen[cs]es?|authors?)\b")
_CONTEXT = re.compile(
    r"\b((context|input|instruction|prompt|question|passage|paragraph|document|article|choice|option|tool|function)s?"
    r"|system|query|history|schema|evidence|reasoning|rationale|thinking|thoughts?|cot)\b"
)
_TRAINING = re.compile(
    r".*\b(weights?|loss|masks?|masked|margin)\b.*"
    r"|.*\b(rejected|dispreferred|(non|not) preferred|negative (response|messages))\b.*"
    r"|(is |do |should )?(train|trained|training|trainable|learn)( on .*)?"
)


@functools.lru_cache(maxsize=1024)
def suggests_training(name: str) -> bool:
    """Whether a column or a key is named like a weight, a mask or a rejected side."""
    return bool(_TRAINING.fullmatch(_words(name))) and not _ID.fullmatch(_words(name))


def suggests_context(name: str) -> bool:
    """Whether an answer is likely to depend on a column of this name."""
    return bool(_CONTEXT.search(_words(name))) and not _ID.fullmatch(_words(name))


def texts_in(value: Any) -> Iterator[str]:
    """The strings of a value that are not blank, at any depth."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str) and (text := value.strip()):
            yield text
        elif isinstance(value, list | dict):
            waiting.extend(value.values() if isinstance(value, dict) else value)


def only_text_column(sample: Sequence[Record], telling: frozenset[str], keep: Sequence[str]) -> str:
    """The one column of strings, unless something suggests that it is an id or only a part of the example."""
    keys = keys_in(sample)
    texts = {fold(key): key for record in sample for key, value in record.items() if isinstance(value, str)}
    kept = set(map(fold, keep))
    candidates = [key for name, key in texts.items() if len(texts) == 1 or name not in kept]
    doubt = ""
    # Beside `content`, other text is taken for metadata, such as a file's path, unless its name says otherwise.
    if OTHER_TEXT in texts.keys() - kept and len(candidates) > 1:
        others = [key for key in keys if fold(key) not in (OTHER_TEXT, *kept)]
        parts = {*telling, "role", "from", "summary", "translation"}
        if not any(fold(key) in parts or suggests_context(key) or _ANSWER.search(_words(key)) for key in others):
            chats = [key for key in others if any(is_chat(record.get(key)) for record in sample)]
            if not _doubt(texts[OTHER_TEXT], chats, sample, telling):
                return texts[OTHER_TEXT]
    if len(candidates) == 1:
        siblings = [key for key in keys if fold(key) not in texts and fold(key) not in kept]
        doubt = _doubt(candidates[0], siblings, sample, telling)
        if not doubt:
            return candidates[0]
    raise UsageError(
        f"can't tell what to tokenize among {listed(keys)}{doubt and ': '}{doubt}. Pass --text-column, "
        "--messages-column, --prompt-column with --completion-column, or --prompt-format with --completion-format."
    )


def _doubt(column: str, siblings: Sequence[str], sample: Sequence[Record], telling: frozenset[str]) -> str:
    if _ID.fullmatch(_words(column)):
        return f"the only text, {column!r}, is named like an id"
    if _ANSWER.search(_words(column)):
        return f"the only text, {column!r}, is named like an answer"
    if any(is_chat(record.get(column)) for record in sample):
        return f"{column!r} holds messages"
    for key in siblings:
        values = [record.get(key) for record in sample]
        if fold(key) in telling or _ANSWER.search(_words(key)):
            return f"{key!r} looks like a part of the example"
        if any(map(is_chat, values)) or (not _METADATA.search(_words(key)) and any(texts_in(values))):
            return f"{key!r} holds text too"
    return ""


def _words(name: str) -> str:
    """`answerKey` and `answer_key` as `answer key`."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))).lower()
