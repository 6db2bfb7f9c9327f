"""The rule inside a chat: a key that nothing has read is bookkeeping, is named by `--ignore`, or makes a bad record."""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import Any

from varprep.encode.records.keys import Fields, is_blank, snake_case, texts_in, written
from varprep.errors import RecordError

Ignored = frozenset[str]
"""The names that `--ignore` gave, in snake_case."""

_LABEL = re.compile(
    r"""(.*_)?(
        u?u?ids?|guid|identifier|idx|index|hash|fingerprint|version|ip                          # which one it is
        |time|timestamp|date|datetime|at|ts|created|updated|ms|seconds|duration|latency         # when
        |tokens|count|length|cost|finish_reason|stop_reason|stop_sequence|status                # usage and outcome
        |model|model_name|provider|author|lang|language|country|tier                            # who wrote it
        |score|rating|rank|meta|metadata
    )|name|source|object|format|turn|step|state|tags|toxic|redacted|is_error|caller""",
    re.VERBOSE,
)
_OPAQUE = re.compile(
    r"(.*_)?(usage|usage_metadata|metrics|signature|logprobs|logprobs_result|encrypted_content|safety_ratings"
    r"|moderation|filter_results|cache_control|cache_breakpoint|annotations|citations|citation_metadata)|headers?"
)
_SETTING = re.compile(
    r"temperature|top_[pk]|n|seed|stop(_sequences)?|stream(_options)?|store|user|verbosity|truncation|background"
    r"|.*_penalty|logit_bias|tool_choice|parallel_tool_calls|max_tool_calls|prompt_cache_.*|method|url|status_code"
    r"|(generation|inference|performance|guardrail)_config|safety_settings"
)
_NEVER_METADATA = re.compile(r"reasoning(_content)?|thinking|tool_calls|function_call|refusal")
_MEDIA = re.compile(
    r"(.*_)?(image|img|picture|photo|screenshot|audio|video)s?(_(path|url|uri|file|data|bytes|b64|base64|name|\d+)s?)*\d*"
)
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]+[,.;:!?]?(?!\S)")
_CJK = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")


def ignored_names(names: Iterable[str]) -> Ignored:
    return frozenset(str(snake_case(name)) for name in names)


def is_ignored(key: str, ignored: Ignored) -> bool:
    return bool(ignored) and (key in ignored or snake_case(written(key)) in ignored)


def count_words(text: str) -> int:
    """About how many words of running text it has. Ids, dates, paths and numbers have next to none."""
    start = text[:2000]
    return len(_PLAIN_WORD.findall(start)) + (0 if start.isascii() else len(_CJK.findall(start)) // 2)


@functools.lru_cache(maxsize=4096)
def names_bookkeeping(key: str) -> bool:
    return bool(_LABEL.fullmatch(key) or _OPAQUE.fullmatch(key))


@functools.lru_cache(maxsize=4096)
def names_setting(key: str) -> bool:
    """Whether a key of a request says how the answer was sampled, which is no part of the chat."""
    return bool(_SETTING.fullmatch(key))


@functools.lru_cache(maxsize=4096)
def names_media(key: str) -> bool:
    return bool(_MEDIA.fullmatch(key))


def is_bookkeeping(key: str, value: Any) -> bool:
    """Ids, times, usage, signatures and their like. A name alone isn't enough: a sentence is no id."""
    if not names_bookkeeping(key):
        return False
    if isinstance(value, int | float) or (isinstance(value, str) and value.isascii() and " " not in value):
        return True
    if _OPAQUE.fullmatch(key):
        return True
    if isinstance(value, dict) and any(
        _NEVER_METADATA.fullmatch(snake_case(k)) and any(texts_in(v)) for k, v in value.items()
    ):
        return False
    return all(count_words(text) < 5 for text in texts_in(value))


def unread(fields: Fields, ignored: Ignored) -> Fields:
    """Those of the remaining keys that hold something which would be lost."""
    return {
        key: value
        for key, value in fields.items()
        if not (is_bookkeeping(key, value) or is_blank(value) or is_ignored(key, ignored))
    }


def refuse_unread(fields: Fields, ignored: Ignored, owner: str) -> None:
    if fields and (names := list(map(written, unread(fields, ignored)))):
        raise unused_keys(owner, names)


def unused_keys(owner: str, names: list[str]) -> RecordError:
    if media := [name for name in names if names_media(snake_case(name))]:
        return not_text(f"{quoted(media)} in {owner}", media)
    return RecordError(
        "unused field",
        f"{quoted(names)} in {owner} would not reach the example. "
        f"Reshape it with --map, or pass {ignore_flags(names)}.",
    )


def not_text(what: str, names: list[str]) -> RecordError:
    return RecordError(
        "not text",
        f"this record has {what}, and varprep prepares only text. "
        f"If the text stands alone, pass {ignore_flags(names)}.",
    )


def quoted(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:80]) for name in list(names)[:12])


def ignore_flags(names: Iterable[str]) -> str:
    # The snake_case of a name matches it too, and is safe in a terminal.
    shown = (name if name.isprintable() and name[:1] != "-" else snake_case(name) for name in list(names)[:12])
    return " ".join(f"--ignore {shlex.quote(name[:200])}" for name in dict.fromkeys(shown))
