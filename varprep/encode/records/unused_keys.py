"""The rule inside a chat: a key that nothing has read is bookkeeping, is named by `--ignore`, or makes a bad record."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from varprep.encode.records.keys import Fields, as_written, fields_of, is_blank, snake_case, texts_in
from varprep.encode.records.refusals import RESHAPE, Refusal, ignore_remedy, not_text, quote_names

Ignored = frozenset[str]
"""The names that `--ignore` gave, in snake_case."""

_LABEL = re.compile(
    r"""(.*_)?(
        u?u?ids?|guid|identifier|idx|index|hash|fingerprint|version|ip                          # which one it is
        |time|timestamp|date|datetime|at|ts|created|updated|ms|seconds|duration|latency         # when
        |tokens|count|length|cost|finish_reason|stop_reason|stop_sequence|status                # usage and outcome
        |model|model_name|provider|author|lang|language|country|tier                            # who wrote it
        |score|rating|rank|meta|metadata
    )|name|source|object|format|turn|step|state|tags|toxic|redacted|is_error|is_chunk|caller""",
    re.VERBOSE,
)
_OPAQUE = re.compile(
    r"(.*_)?(usage|usage_metadata|metrics|signatures?|logprobs|logprobs_result|encrypted_content|safety_ratings"
    r"|moderation|filter_results|cache_control|cache_breakpoint|annotations|citations|citation_metadata)|headers?"
)
_SETTING = re.compile(
    r"temperature|top_[pk]|n|seed|stop(_sequences)?|stream(_options)?|store|user|verbosity|truncation|background"
    r"|.*_penalty|logit_bias|tool_choice|parallel_tool_calls|max_tool_calls|prompt_cache_.*|method|url|status_code"
    r"|(generation|inference|performance|guardrail)_config|safety_settings"
)
_EXTENSION = re.compile(r"extras?(_.*)?|(provider|vendor|additional)_.*")
"""Where a provider or a library puts keys of its own, such as `provider_specific_fields`."""
_VOTE = re.compile(r"(.*_)?(feedback|vote|thumbs|reaction)")
_APPROVALS = frozenset(["up", "thumbs_up", "upvote", "like", "liked", "good", "positive", "helpful", "true", "1"])
_UNFINISHED = re.compile(
    r"length|incomplete|max_(output_|new_)?tokens|.*context.*|content_filter(ed)?|safety|recitation|blocklist"
    r"|prohibited_content|spii|malformed_.*|guardrail_intervened|error|abort(ed)?|cancelled|timeout"
    r"|failed|in_progress|queued"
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
    return bool(ignored) and (key in ignored or snake_case(as_written(key)) in ignored)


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


def is_unfinished(finish_reason: Any) -> bool:
    return isinstance(finish_reason, str) and bool(_UNFINISHED.fullmatch(snake_case(finish_reason)))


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


def unread(fields: Fields, ignored: Ignored, is_repeat: Callable[[Any], bool] | None = None) -> Fields:
    """Those of the remaining keys that hold something which would be lost.

    `is_repeat` says whether a value only repeats what has been read.
    """
    return {key: value for key, value in fields.items() if not _may_be_left_out(key, value, ignored, is_repeat)}


def _may_be_left_out(
    key: str, value: Any, ignored: Ignored, is_repeat: Callable[[Any], bool] | None, in_extension: bool = False
) -> bool:
    if in_extension and key.endswith("finish_reason") and is_unfinished(value):
        return is_ignored(key, ignored)
    if is_bookkeeping(key, value) or is_blank(value) or is_ignored(key, ignored) or (is_repeat and is_repeat(value)):
        return True
    if not isinstance(value, dict):
        return bool(_VOTE.fullmatch(key)) and str(value).lower() in _APPROVALS
    # Elsewhere, an object that has only an id or a name stands for something missing, such as a file.
    return (in_extension or bool(_EXTENSION.fullmatch(key))) and all(
        _may_be_left_out(name, inner, ignored, is_repeat, True) for name, inner in fields_of(value).items()
    )


def refuse_unread(fields: Fields, ignored: Ignored, owner: str, is_repeat: Callable[[Any], bool] | None = None) -> None:
    if fields and (names := list(map(as_written, unread(fields, ignored, is_repeat)))):
        raise unused_keys_error(owner, names)


def unused_keys_error(owner: str, names: list[str]) -> Refusal:
    if media := [name for name in names if names_media(snake_case(name))]:
        return not_text(f"{quote_names(media)} in {owner}", media)
    return Refusal(
        "unused field", f"{quote_names(names)} in {owner} would not reach the example", RESHAPE, ignore_remedy(names)
    )
