"""A draft is a record as the text to tokenize, with the places of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from varprep.encode.chat import Template
from varprep.encode.chat.each import OWN_PROMPT, render_each
from varprep.encode.chat.shield import Shield
from varprep.encode.encoded import Tally
from varprep.encode.records import cautions
from varprep.encode.records.columns import suggests_training, texts_in
from varprep.encode.records.dialogues import Chat, ChatReader, read_plain
from varprep.encode.records.fields import Record, check_unicode
from varprep.encode.records.messages import ROLES, Message
from varprep.encode.records.shapes import RecordSchema
from varprep.encode.records.verdicts import read_label
from varprep.errors import RecordError
from varprep.options.encoding import EncodeOptions


class Draft(NamedTuple):
    text: str
    cuts: list[int]
    """The start and the end of each turn that could be trained, in characters. There is at least one."""
    trained: list[bool]
    is_shielded: bool = False
    weights: Sequence[float] = ()
    """The loss weight of each entry of `trained`. If it is empty, all are 1."""


@dataclass(frozen=True)
class Drafts:
    """A block's drafts: one for each record, two for a pair, and any number with `--train-on each`."""

    sides: list[Draft]
    owners: list[int]
    labels: dict[int, bool]


def draft_records(
    records: Sequence[Record],
    schema: RecordSchema,
    options: EncodeOptions,
    template: Template | None,
    shield: Shield | None,
    tally: Tally,
) -> Drafts:
    drafts = Drafts([], [], {})
    reader = ChatReader(schema, options.as_chat, options.system)
    train_on = options.train_on if schema.kind == "supervised" else None
    for index, record in enumerate(records):
        if index in tally.bad:
            continue
        noticed: set[str] = set()
        try:
            schema.check(record)
            if schema.label:
                drafts.labels[index] = read_label(record, schema.label, schema.neutral)
            if template:
                sides = [
                    side for chat in reader.read(record) for side in _render(chat, template, shield, train_on, noticed)
                ]
            else:
                sides = [_join(*side, noticed) for side in read_plain(record, schema)]
            for side in sides:
                if not side.text.isascii():
                    check_unicode(side.text)
        except RecordError as error:
            tally.bad[index] = error
            continue
        except RecursionError:
            tally.bad[index] = RecordError("nested too deeply", "JSON in one of its texts is too deep. Flatten it.")
            continue
        if not sides:
            tally.empty.append(index)
        if noticed:
            tally.counts.update(noticed)
        drafts.sides.extend(sides)
        drafts.owners.extend([index] * len(sides))
    return drafts


def _join(prompt: str, answer: str, noticed: set[str]) -> Draft:
    if not prompt.strip():
        noticed.add(cautions.BLANK_PROMPT)
    if not answer.strip():
        noticed.add(cautions.BLANK_JUDGED)
    if prompt and answer and not prompt[-1].isspace() and not answer[0].isspace():
        noticed.add(cautions.NO_SPACE)
    return Draft(prompt + answer, [len(prompt), len(prompt) + len(answer)], [True])


def _is_emptied(message: Message, written: str) -> bool:
    """Whether a message is nothing but tool calls, and the template wrote none of them."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return bool(names) and not message["content"].strip() and not any(name in written for name in names)


def _is_blank(message: Message) -> bool:
    return not any(texts_in([value for key, value in message.items() if key not in ("role", "name", "id")]))


def _look_over(chat: Chat, train_on: str | None, noticed: set[str]) -> set[int]:
    """Notes what is odd about a chat's messages, and gives the places of its blank answers."""
    blank, before = set(), None
    for turn, message in enumerate(chat.messages):
        role = message["role"]
        if role == "assistant":
            if before == role:
                noticed.add(cautions.TWO_ANSWERS)
            if len(message) > 2:
                for key, value in message.items():
                    if isinstance(value, int | float) or suggests_training(key):
                        noticed.add(cautions.UNUSED_KEY + str(key))
            if not message["content"].strip() and turn >= chat.first_answer and _is_blank(message):
                blank.add(turn)
        elif role == "user":
            if not message["content"].strip():
                noticed.add(cautions.BLANK_PROMPT)
        elif role not in ROLES and train_on != "all":
            noticed.add(cautions.ODD_ROLE)
        before = role
    for turn, weight in chat.weights.items():
        if chat.messages[turn]["role"] != "assistant":
            if weight not in (0, 1):
                noticed.add(cautions.UNUSED_SCALE)
            elif weight and train_on != "all":
                noticed.add(cautions.UNUSED_WEIGHT)
        elif weight not in (0, 1) and train_on is None and turn >= chat.first_answer:
            raise RecordError("wrong weight", f"a judged answer has the weight {weight:g}. Remove it, or use 0 or 1.")
    if blank:
        noticed.add(cautions.BLANK_ANSWER if train_on else cautions.BLANK_JUDGED)
    return blank if train_on else set()


def _render(
    chat: Chat, template: Template, shield: Shield | None, train_on: str | None, noticed: set[str]
) -> list[Draft]:
    """The chat's drafts: none if its only answers are blank. `train_on` is None for a judged answer."""
    blank = _look_over(chat, train_on, noticed)
    hidden = shield.hide(chat) if shield else None
    messages, first_answer, weights, tools, arguments = hidden or chat
    first = 0 if train_on == "all" else first_answer
    left_out = {*range(first), *blank, *(turn for turn, weight in weights.items() if not weight)}
    if train_on == "each" and (
        turns := [turn for turn, one in enumerate(messages) if one["role"] == "assistant" and turn not in left_out]
    ):
        renders = render_each(template, messages, turns, tools, arguments)
    else:
        renders = [template.render(messages, tools, arguments)]
    drafts = []
    for text, spans, lost in renders:
        cuts = [cut for _, start, end in spans for cut in (start, end)]
        trained = [turn not in left_out for turn, _, _ in spans]
        if train_on == "all" and not spans:
            cuts, trained = [0, len(text)], [True]
        if not any(trained):
            if blank:
                continue
            remedy = "Its answers all have the weight 0" if spans and weights else "It has no answer by the assistant"
            raise RecordError("no answer", f"this chat has nothing to train. {remedy}: fix or remove the record.")
        if train_on == "last":
            last = max(turn for (turn, _, _), is_trained in zip(spans, trained, strict=True) if is_trained)
            trained = [turn == last for turn, _, _ in spans]
        if lost:
            noticed.update(_loss_caution(content, train_on) for content in lost)
        if "tool calls" in lost and any(
            is_trained and _is_emptied(messages[turn], text[start:end])
            for (turn, start, end), is_trained in zip(spans, trained, strict=True)
        ):
            noticed.add(cautions.BARE_STOP)
        if shield and hidden:
            noticed.add(cautions.SHIELDED)
            text, cuts = shield.reveal(text, cuts)
        turn_weights = [weights.get(turn, 1) for turn, _, _ in spans] if weights else ()
        drafts.append(Draft(text, cuts, trained, hidden is not None, turn_weights))
    return drafts


def _loss_caution(content: str, train_on: str | None) -> str:
    if content == OWN_PROMPT:
        return cautions.OTHER_PROMPT
    could_be_kept = content == "reasoning" and train_on in ("assistant", "all")
    return cautions.EARLIER_REASONING if could_be_kept else cautions.LOST + content
