"""The warnings that are counted record by record."""

from collections.abc import Mapping

from varprep.base.words import counted

PARSED = "special tokens parsed"
UNAVOIDABLE = "special tokens found by the model"
SHIELDED = "special tokens kept as text"
NO_SPACE = "no whitespace at the join"
ODD_ROLE = "unknown role"
UNUSED_WEIGHT = "weight outside assistant turns"
BARE_STOP = "tool call trained as an empty answer"
PADDING = "padding removed"
ACCELERATOR = "accelerator differed"
_LOST = "lost "

_LINES = {
    PARSED: "special tokens typed in {} became those tokens. Pass --special-tokens text to keep them as text.",
    UNAVOIDABLE: "special tokens typed in {} became those tokens, since this tokenizer has them among its words.",
    SHIELDED: "special tokens typed in the messages of {} stayed text. Pass --special-tokens parse to parse them.",
    NO_SPACE: "prompt and answer meet with no whitespace in {}. "
    "Add some with --prompt-format or --completion-format, or pass --as-chat.",
    ODD_ROLE: "messages in {} have a role other than system, user, assistant and tool. They are not trained; "
    "rename the role if they are answers.",
    UNUSED_WEIGHT: "a weight of 1 outside assistant turns was ignored in {}. Pass --train-on all to train every turn.",
    BARE_STOP: "where the template left out a tool call, an answer is trained as a bare stop token in {}. "
    "That teaches the model to say nothing: pass a --chat-template that writes tool calls.",
    PADDING: "tokens with an attention_mask of 0 were removed from {} as padding.",
    ACCELERATOR: "fastokens disagreed with tokenizers, which then encoded {} itself. "
    "Others were checked by sample only: run again with --accelerator off.",
}


def lost(content: str) -> str:
    """The count for a kind of content that a chat template leaves out."""
    return _LOST + content


def describe(counts: Mapping[str, int]) -> list[str]:
    lines = []
    for name, count in sorted(counts.items()):
        records = counted(count, "record")
        if count and name.startswith(_LOST):
            content = name.removeprefix(_LOST)
            lines.append(
                f"the chat template left out {content} in {records}. To keep it, pass another --chat-template."
            )
        elif count and name in _LINES:
            lines.append(_LINES[name].format(records))
    return lines
