"""The names of the columns that are read, and what any other name suggests that its column holds."""

import enum
import functools
import re
from typing import Any

from varprep.encode.records.keys import snake_case, texts_in
from varprep.encode.records.unpaired_labels import LABELS
from varprep.encode.records.unused_keys import count_words, names_bookkeeping, names_media, names_setting

SHAPES = {
    "text": ("text",),
    "tokenized": ("input_ids",),
    "prompt-completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "pairs": ("chosen", "rejected"),
}
"""The usual columns of each shape."""

SIDES = (
    SHAPES["pairs"],
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("chosen_response", "rejected_response"),  # Axolotl
    *((chosen, "rejected_response") for chosen in ("response", "output", "messages", "conversations")),  # ms-swift
    ("messages", "rejected_messages"),  # ms-swift
)
"""The chosen and the rejected column of a pair. The first that a record has are read."""

# These are tried only if the records have none of the above.
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "request", "input")
ANSWERS = ("response", "answer", "output", "completion", "solution")
OTHER_TEXT = "content"  # The Stack

LOGGED_ANSWERS = (*ANSWERS, "choices", "candidates")
"""Where an API's log has the answer to a chat that ends with the question."""
ALPACA_COLUMNS = ("input", "history")
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
POSITIONS = ("position_ids", "input_pos")
BOUNDARIES = ("seq_lengths", "seq_lens", "cu_seqlens")
EXAMPLE_STARTS = "seq_start_id"


class ColumnKind(enum.Enum):
    """What a column holds. The values are for messages."""

    METADATA = "metadata"
    UNKNOWN = "a part of the example"
    ANSWER = "an answer"
    REJECTED = "a rejected answer"
    CONTEXT = "a part of the prompt"
    OPTIONS = "options to choose from"
    SYSTEM = "a system prompt"
    REASONING = "reasoning"
    TOOLS = "tools"
    MESSAGES = "messages"
    MEDIA = "an image, a sound or a video"
    ROLE = "the role of one message of a chat"
    WEIGHT = "a weight"
    MASK = "a loss mask"
    TRAIN = "whether to train the record"
    EXCLUDE = "whether to leave the record out"
    VERDICT = "whether the answer is good"
    PREFERENCE = "which answer is the better one"
    FINISH = "why the answer ended"
    PROMPT_LENGTH = "where the prompt ends"


# The last word says what a column is: `question_type` is a type. These words only say how something is written.
_FORM = (
    r"(_(texts?|content|body|str|string|json|list|raw|trace|steps|process|trajectory"
    r"|defs?|definitions?|specs?|schemas?|message|key))*"
)
_NUMBER = r"(_?\d+|_[a-j])?"
_SAMPLING = re.compile(r"temperature|seed|(top|min)_[pk]|num_.*|.*_penalty")
_ABOUT_THE_RECORD = (
    r"(original|orig|seed|reference|ref|gold|expected|ground|judge|grader|critic|annotator|reviewer|generation)_.*"
    r"|(.*_)?(info|attributes|stats|tags?|keywords?|categor(y|ies)|licen[cs]es?|authors?|titles?|notes?|comments?"
    r"|description|feedback|critique|review|remarks?|source|topics?|domain|subject|url|uri|citation|copyright|type)"
)
_PASSAGES = (
    r"(context|passage|paragraph|document|transcript|excerpt|fact|premise|snippet)s?|article|evidence|story|ctxs?"
)
"""Text that a question is about, and that may well hold its answer."""
_NAMES = {
    ColumnKind.FINISH: r"finish_reason|stop_reason|done_reason",
    ColumnKind.PROMPT_LENGTH: r"(.*_)?(prompt|answer|response|completion|input|output|context|prefix|source|src"
    r"|target|label|loss|question|instruction|assistant)s?(_tokens?|_ids)?"
    r"_(len|lens|length|start|begin|end|offset|idx|index|size|pos|position|boundary|span)s?(_.*)?"
    r"|(n|num)_(prompt|prefix|context|input)_tokens|(prompt|prefix)_tokens|(len|length)_(of_)?(prompt|prefix)",
    ColumnKind.WEIGHT: r"((sample|sampling|example|record|instance|loss|train|training|importance|token|turn)_)*"
    r"weights?|loss_scale",
    ColumnKind.MASK: r"(.*_)?masks?",
    ColumnKind.TRAIN: r"(is_|do_|should_)?(train|trainable|learn)(_on_.*)?",
    ColumnKind.EXCLUDE: r"(is_)?(deleted|removed|masked|excluded?|skip)",
    ColumnKind.PREFERENCE: r"(.*_)?(preference|preferred|winner|better)(_.*)?",
    ColumnKind.ROLE: r"role|from|speaker",
}
_PARTS = {
    ColumnKind.REJECTED: r"(rejected|dispreferred|(non|not)_preferred|negative|bad|worse)"
    r"_(answer|response|completion|output|message)s?|rejected",
    ColumnKind.TOOLS: r"tools|functions|apis|toolset|(tool|function)(?=_)|(tool|function)_calls?",
    ColumnKind.SYSTEM: r"system|sys_prompt|system_(prompt|instruction)s?|developer_prompt",
    ColumnKind.REASONING: r"reasoning|rationale|thinking|think|thoughts?|cot|scratchpad|^explanation|^analysis",
    ColumnKind.OPTIONS: r"(options?|choices?|distractors?|endings?|alternatives|candidates)|^op[a-e]|^[a-j]",
    ColumnKind.ANSWER: r"(answer|response|completion|output|solution)s?|reply|replies|chosen|^target|^assistant",
    ColumnKind.CONTEXT: _PASSAGES + r"|(input|instruction|prompt|question|hint|attachment)s?"
    r"|query|problem|history|schema|background|table|docs|^code|(source|starter|buggy)_code|(task|prompt)_prefix",
}
# `re` compiles these when a column first needs them. At import, that would take 15 ms of every start.
_PATTERNS = _NAMES | {holds: rf"(.*_)?({pattern}){_FORM}{_NUMBER}" for holds, pattern in _PARTS.items()}
_PASSAGE_NAME = rf"(.*_)?({_PASSAGES}){_FORM}{_NUMBER}"


@functools.lru_cache(maxsize=4096)
def names_passage(column: str) -> bool:
    return bool(re.fullmatch(_PASSAGE_NAME, snake_case(column))) and suggested_by(column) is ColumnKind.CONTEXT


def is_setting(key: str, value: Any) -> bool:
    """Whether a key of a request says how to answer, and is no part of the chat.

    APIs keep adding such keys, so one that holds no running text counts, unless its name suggests a part.
    """
    if names_setting(key) or are_sampling_options(value):
        return True
    texts = list(texts_in(value))
    if suggested_by(key) is ColumnKind.REASONING:
        return not texts
    is_free_name = suggested_by(key) in (ColumnKind.METADATA, ColumnKind.UNKNOWN)
    return is_free_name and all(text.isascii() and " " not in text for text in texts)


def are_sampling_options(value: Any) -> bool:
    """Whether it is an object such as Ollama's `options`, which has a temperature or the like."""
    if not isinstance(value, dict) or any(count_words(text) > 2 for text in texts_in(value)):
        return False
    return any(_SAMPLING.fullmatch(snake_case(key)) for key in value)


@functools.lru_cache(maxsize=4096)
def suggested_by(column: str) -> ColumnKind:
    name = snake_case(column)
    if names_media(name):
        return ColumnKind.MEDIA
    if name in LABELS:
        return ColumnKind.VERDICT
    if names_setting(name) or re.fullmatch(_ABOUT_THE_RECORD, name):
        return ColumnKind.METADATA
    found = next((holds for holds, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), None)
    return found or (ColumnKind.METADATA if names_bookkeeping(name) else ColumnKind.UNKNOWN)
