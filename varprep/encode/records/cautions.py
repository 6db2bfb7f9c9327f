"""The warnings that are counted record by record."""

import re
from collections.abc import Mapping

from varprep.base.words import counted
from varprep.encode.records.fields import listed

PARSED = "special tokens parsed"
UNAVOIDABLE = "special tokens found by the model"
SHIELDED = "special tokens kept as text"
NO_SPACE = "no whitespace at the join"
ODD_ROLE = "unknown role"
UNUSED_WEIGHT = "weight outside assistant turns"
UNUSED_SCALE = "weight other than 0 and 1 outside assistant turns"
BARE_STOP = "tool call trained as an empty answer"
BLANK_ANSWER = "blank answer"
BLANK_JUDGED = "blank judged answer"
BLANK_PROMPT = "blank prompt"
TWO_ANSWERS = "two answers in a row"
EARLIER_REASONING = "reasoning left out"
OTHER_PROMPT = "answer after another prompt"
PADDING = "padding removed"
ACCELERATOR = "accelerator differed"
LOST, UNUSED_KEY, UNUSED_COLUMN = "lost ", "unused key ", "unused column "
"""These three are followed by a name: of what the template left out, of a key of an answer, or of a column."""

_LINES = {
    PARSED: "special tokens typed in {} became those tokens. Pass --special-tokens text to keep them as text.",
    UNAVOIDABLE: "special tokens typed in {} became those tokens, since this tokenizer has them among its words.",
    SHIELDED: "special tokens typed in the messages of {} stayed text. Pass --special-tokens parse to parse them.",
    NO_SPACE: "prompt and answer meet with no whitespace in {}. "
    "Add some with --prompt-format or --completion-format, or pass --as-chat.",
    ODD_ROLE: "messages in {} have a role other than system, user, assistant and tool. They are not trained; "
    "rename the role if they are answers.",
    UNUSED_WEIGHT: "a weight of 1 outside assistant turns was ignored in {}. Pass --train-on all to train every turn.",
    UNUSED_SCALE: "a weight outside assistant turns was ignored in {}. Only an answer can have a weight of its own.",
    BARE_STOP: "where the template left out a tool call, an answer is trained as a bare stop token in {}. "
    "That teaches the model to say nothing: pass a --chat-template that writes tool calls.",
    BLANK_ANSWER: "blank answers in {} are not trained, since they would teach the model to say nothing. "
    "A chat with no other answer is dropped as empty.",
    BLANK_JUDGED: "a judged answer is blank in {}, so only its stop token is compared. Check the answers' columns.",
    BLANK_PROMPT: "the prompt or a user's message is blank in {}. Check that the right column holds it.",
    TWO_ANSWERS: "two answers follow each other in {}, and are trained as two turns. If they are one, join them.",
    EARLIER_REASONING: "the chat template left out reasoning in {}. If it removes only that of earlier turns, "
    "--train-on each trains every answer with its own. Otherwise pass another --chat-template.",
    OTHER_PROMPT: "an answer in {} can't follow the generation prompt, since only one of the two has reasoning. It is "
    "trained as the template writes it. Set the mode with a --template-arg such as enable_thinking, or write the "
    "thought into the content between <think> and </think>.",
    PADDING: "tokens with an attention_mask of 0 were removed from {} as padding.",
    ACCELERATOR: "fastokens disagreed with tokenizers, which then encoded {} itself. "
    "Others were checked by sample only: run again with --accelerator off.",
}


def describe(counts: Mapping[str, int]) -> list[str]:
    def named(prefix: str) -> dict[str, int]:
        return {name.removeprefix(prefix): n for name, n in sorted(counts.items()) if n and name.startswith(prefix)}

    lines = [_LINES[name].format(counted(n, "record")) for name, n in named("").items() if name in _LINES]
    for content, count in named(LOST).items():
        lines.append(
            f"the chat template left out {content} in {counted(count, 'record')}. "
            "Pass a --chat-template that keeps such parts."
        )
    if keys := named(UNUSED_KEY):
        lines.append(
            f"ignored {listed(keys)} on the answers of {'at least ' * (len(keys) > 1)}"
            f"{counted(max(keys.values()), 'record')}. If that says what to train, write it as a 'weight'."
        )
    for name, count in list(named(UNUSED_COLUMN).items())[:12]:
        remedy = "If it says what to train, remove the records that it rules out, or mark their answers with 'weight'."
        if re.search("(?i)weight", name):
            remedy = "If it holds each example's weight in the loss, name it with --weight-column."
        if re.search("(?i)reject|prefer|negative", name):
            remedy = "If the records are pairs, name their sides with --chosen-column and --rejected-column."
        lines.append(f"ignored the column {listed([name])} in {counted(count, 'record')}. {remedy}")
    return lines
