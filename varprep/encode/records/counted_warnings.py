"""The warnings that are counted record by record. None is about lost text: that makes a bad record."""

from collections.abc import Mapping

from varprep.base.words import counted, percent

PARSED = "special tokens parsed"
UNAVOIDABLE = "special tokens found by the model"
SHIELDED = "special tokens kept as text"
NO_SPACE = "no whitespace at the join"
BLANK_ANSWER = "blank answer"
PADDING = "padding removed"
NO_EOS = "no EOS at the end"
REPEATED = "repeated tokens"
"""No warning, and a count of tokens: those that a chat's examples repeat from each other."""
AFTER_LAST_ANSWER = "messages after the last answer"

_LINES = {
    PARSED: "special tokens typed in {} became those tokens. Pass --special-tokens text to keep them as text.",
    UNAVOIDABLE: "special tokens typed in {} became those tokens, since this tokenizer has them among its words.",
    SHIELDED: "special tokens typed in the messages of {} stayed text. Pass --special-tokens parse to parse them.",
    NO_SPACE: "prompt and answer meet with no whitespace in {}. "
    "If that is not meant, add some with --prompt-format or --completion-format, or pass --as-chat.",
    BLANK_ANSWER: "blank answers in {} are not trained. A chat with no other answer is dropped as empty.",
    PADDING: "padding, such as tokens with an attention_mask of 0, was removed from {}.",
    NO_EOS: "no EOS ends {} of token ids, and none was added. Unless they were cut short, check --tokenizer.",
}


def notes(counts: Mapping[str, int], tokens: int) -> list[str]:
    lines = []
    if repeated := counts.get(REPEATED):
        lines.append(
            f"repeated prompts take {counted(repeated, 'token')} ({percent(repeated, tokens)}): the chat template "
            "rewrites earlier turns, so each answer is trained after its own prompt. "
            "`pack --share-prefixes` holds them once, and --train-on last repeats none."
        )
    if shortened := counts.get(AFTER_LAST_ANSWER):
        lines.append(f"left out what follows the last trained answer in {counted(shortened, 'chat')}")
    return lines


def describe(counts: Mapping[str, int]) -> list[str]:
    return [line.format(counted(counts[name], "record")) for name, line in _LINES.items() if counts.get(name)]
