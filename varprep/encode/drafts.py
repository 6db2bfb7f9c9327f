"""A record as the text to tokenize, with the places of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from varprep.encode.chat import Template
from varprep.encode.chat.shield import Shield
from varprep.encode.encoded import Tally
from varprep.encode.records import cautions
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


@dataclass(frozen=True)
class Drafts:
    """A block's drafts: one for each record, or two for a pair."""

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
    train_on = options.train_on if schema.kind == "supervised" else "assistant"
    for index, record in enumerate(records):
        if index in tally.bad:
            continue
        noticed: set[str] = set()
        try:
            schema.check(record)
            if schema.label:
                drafts.labels[index] = read_label(record, schema.label, schema.neutral)
            if template:
                sides = [_render(chat, template, shield, train_on, noticed) for chat in reader.read(record)]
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
    if prompt and answer and not prompt[-1].isspace() and not answer[0].isspace():
        noticed.add(cautions.NO_SPACE)
    return Draft(prompt + answer, [len(prompt), len(prompt) + len(answer)], [True])


def _is_emptied(message: Message, written: str) -> bool:
    """Whether a message is nothing but tool calls, and the template wrote none of them."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return bool(names) and not message["content"].strip() and not any(name in written for name in names)


def _render(chat: Chat, template: Template, shield: Shield | None, train_on: str, noticed: set[str]) -> Draft:
    hidden = shield.hide(chat) if shield else None
    messages, first_answer, weights, tools, arguments = hidden or chat
    text, spans, lost = template.render(messages, tools, arguments)
    if lost:
        noticed.update(map(cautions.lost, lost))
    if not ROLES.issuperset([message["role"] for message in messages]):
        noticed.add(cautions.ODD_ROLE)
    if train_on != "all" and any(weight and messages[turn]["role"] != "assistant" for turn, weight in weights.items()):
        noticed.add(cautions.UNUSED_WEIGHT)
    cuts = [cut for _, start, end in spans for cut in (start, end)]
    first_trained = 0 if train_on == "all" else first_answer
    trained = [turn >= first_trained and weights.get(turn, True) for turn, _, _ in spans]
    if train_on == "all" and not spans:
        cuts, trained = [0, len(text)], [True]
    if not any(trained):
        remedy = "Its answers all have the weight 0" if spans and weights else "It has no answer by the assistant"
        raise RecordError("no answer", f"this chat has nothing to train. {remedy}: mend or remove the record.")
    if train_on == "last":
        last = max(turn for (turn, _, _), is_trained in zip(spans, trained, strict=True) if is_trained)
        trained = [turn == last for turn, _, _ in spans]
    if "tool calls" in lost and any(
        is_trained and _is_emptied(messages[turn], text[start:end])
        for (turn, start, end), is_trained in zip(spans, trained, strict=True)
    ):
        noticed.add(cautions.BARE_STOP)
    if shield and hidden:
        noticed.add(cautions.SHIELDED)
        text, cuts = shield.reveal(text, cuts)
    return Draft(text, cuts, trained, hidden is not None)
