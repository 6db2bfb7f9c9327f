"""The names of the columns that are read, and what any other name suggests that its column holds."""

import enum
import functools
import re

from varprep.encode.records.keys import snake_case
from varprep.encode.records.unpaired_labels import LABELS
from varprep.encode.records.unused_keys import names_bookkeeping, names_media, names_setting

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


class Holds(enum.Enum):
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
_ABOUT_THE_RECORD = re.compile(
    r"(original|orig|seed|reference|ref|gold|expected|ground|judge|grader|critic|annotator|reviewer|generation)_.*"
    r"|(.*_)?(info|attributes|stats|tags?|keywords?|categor(y|ies)|licen[cs]es?|authors?|titles?|notes?|comments?"
    r"|description|feedback|critique|review|remarks?|source|topics?|domain|subject|url|uri|citation|copyright|type)"
)
_NAMES = {
    Holds.FINISH: r"finish_reason|stop_reason|done_reason",
    Holds.PROMPT_LENGTH: r"(.*_)?(prompt|answer|response|completion|input|output|context|prefix|source|src"
    r"|target|label|loss|question|instruction|assistant)s?(_tokens?|_ids)?"
    r"_(len|lens|length|start|begin|end|offset|idx|index|size|pos|position|boundary|span)s?(_.*)?"
    r"|(n|num)_(prompt|prefix|context|input)_tokens|(prompt|prefix)_tokens|(len|length)_(of_)?(prompt|prefix)",
    Holds.WEIGHT: r"((sample|sampling|example|record|instance|loss|train|training|importance|token|turn)_)*weights?"
    r"|loss_scale",
    Holds.MASK: r"(.*_)?masks?",
    Holds.TRAIN: r"(is_|do_|should_)?(train|trainable|learn)(_on_.*)?",
    Holds.EXCLUDE: r"(is_)?(deleted|removed|masked|excluded?|skip)",
    Holds.PREFERENCE: r"(.*_)?(preference|preferred|winner|better)(_.*)?",
    Holds.ROLE: r"role|from|speaker",
}
_PARTS = {
    Holds.REJECTED: r"(rejected|dispreferred|(non|not)_preferred|negative|bad|worse)"
    r"_(answer|response|completion|output|message)s?|rejected",
    Holds.TOOLS: r"tools|functions|apis|toolset|(tool|function)(?=_)|(tool|function)_calls?",
    Holds.SYSTEM: r"system|sys_prompt|system_(prompt|instruction)s?|developer_prompt",
    Holds.REASONING: r"reasoning|rationale|thinking|think|thoughts?|cot|scratchpad|^explanation|^analysis",
    Holds.OPTIONS: r"(options?|choices?|distractors?|endings?|alternatives|candidates)|^op[a-e]|^[a-j]",
    Holds.ANSWER: r"(answer|response|completion|output|solution)s?|reply|replies|chosen|^target|^assistant",
    Holds.CONTEXT: r"(context|input|instruction|prompt|question|passage|paragraph|document|hint|fact|premise|snippet)s?"
    r"|article|query|problem|history|schema|evidence|story|background|table|docs|ctxs?",
}
_PATTERNS = [
    *((holds, re.compile(pattern)) for holds, pattern in _NAMES.items()),
    *((holds, re.compile(rf"(.*_)?({pattern}){_FORM}{_NUMBER}")) for holds, pattern in _PARTS.items()),
]


@functools.lru_cache(maxsize=4096)
def suggested_by(column: str) -> Holds:
    name = snake_case(column)
    if names_media(name):
        return Holds.MEDIA
    if name in LABELS:
        return Holds.VERDICT
    if names_setting(name) or _ABOUT_THE_RECORD.fullmatch(name):
        return Holds.METADATA
    found = next((holds for holds, pattern in _PATTERNS if pattern.fullmatch(name)), None)
    return found or (Holds.METADATA if names_bookkeeping(name) else Holds.UNKNOWN)
