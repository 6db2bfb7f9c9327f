"""A draft is a record as the text to tokenize, with the places of its answers and its other parts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.encode.chat import Template
from varprep.encode.chat.each import Example, kinds_of, render_each, thinking_variables
from varprep.encode.chat.fitting import Marks, check_roles, check_variables, fit_to_template, has_reasoning
from varprep.encode.chat.losses import CONTENT, REASONING, refusal
from varprep.encode.chat.roles import find_roles
from varprep.encode.chat.shield import Shield
from varprep.encode.encoded import Tally, too_deep
from varprep.encode.images.chat_images import ChatImage, ChatImages
from varprep.encode.records import counted_warnings
from varprep.encode.records.chats import IMAGES, UNKNOWN, Chat, Message
from varprep.encode.records.field_values import Record, check_unicode
from varprep.encode.records.format_strings import FormatString
from varprep.encode.records.prompts_and_answers import ChatReader, read_plain
from varprep.encode.records.refusals import Refusal, Remedy, cut_off
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.records.unused_keys import Ignored, ignored_names
from varprep.errors import RecordError
from varprep.model.segments import Role
from varprep.options.encoding import EncodeOptions

_PLAIN_ROLES = bytes([Role.USER, Role.ANSWER])


class Draft(NamedTuple):
    text: str
    cuts: list[int]
    """The start and the end of each message, header and answer, in characters."""
    roles: bytes | bytearray
    """The `Role` of each of those. At least one is an answer."""
    trained: list[bool]
    """For each answer."""
    is_shielded: bool = False
    weights: Sequence[float] = ()
    """The loss weight of each entry of `trained`. If it is empty, all are 1."""
    images: Sequence[ChatImage] = ()


@frozen
class Drafts:
    """A block's drafts: one for each record, two for a pair, and any number with `--train-on each`."""

    sides: list[Draft]
    owners: list[int]


def draft_records(
    records: Sequence[Record],
    labels: Ints | None,
    rule: ColumnRule,
    options: EncodeOptions,
    template: Template | None,
    shield: Shield | None,
    tally: Tally,
    images: ChatImages | None = None,
) -> Drafts:
    drafts, schema, ignored = Drafts([], []), rule.schema, ignored_names(options.ignore)
    reader = ChatReader(rule, options.as_chat, options.system, ignored, images is not None)
    train_on = (options.train_on or "each") if schema.kind == "supervised" else None
    drafter = template and _ChatDrafter(template, shield, train_on, ignored, images)
    literals = schema.first.literals if isinstance(schema.first, FormatString) else []
    with_images = images.read_block(records, reader, tally) if drafter and images else {}
    for index, record in enumerate(records):
        if index in tally.bad:
            continue
        noticed: set[str] = set()
        try:
            schema.check(record)
            is_good = labels is None or bool(labels[index])
            if drafter and images:
                sides = drafter.draft(with_images[index], is_good, noticed)
            elif drafter:
                sides = drafter.draft(reader.read(record), is_good, noticed)
            else:
                plain = read_plain(record, rule)
                sides = [_join(*side, is_good and not place, noticed) for place, side in enumerate(plain)]
            for side in sides:
                if not side.text.isascii():
                    check_unicode(side.text)
        except RecordError as error:
            tally.bad[index] = error
            continue
        except RecursionError:
            tally.bad[index] = too_deep()
            continue
        if not sides:
            tally.empty.append(index)
        if noticed:
            tally.counts.update(noticed)
        drafts.sides.extend([_with_fixed_text(side, literals) for side in sides] if literals else sides)
        drafts.owners.extend([index] * len(sides))
    return drafts


def _join(prompt: str, answer: str, is_good: bool, noticed: set[str]) -> Draft:
    if not prompt.strip():
        raise _blank_prompt("the prompt")
    if is_good and not answer.strip():
        raise _blank_preferred()
    if answer and not prompt[-1].isspace() and not answer[0].isspace():
        noticed.add(counted_warnings.NO_SPACE)
    return Draft(prompt + answer, [0, len(prompt), len(prompt), len(prompt) + len(answer)], _PLAIN_ROLES, [True])


def _with_fixed_text(draft: Draft, literals: list[str]) -> Draft:
    """With the fixed text of `--prompt-format` marked as a standing instruction."""
    cuts, roles = list[int](), bytearray()
    for low, high, role in zip(draft.cuts[0::2], draft.cuts[1::2], draft.roles, strict=True):
        for literal in literals if role == Role.USER else ():
            if (at := draft.text.find(literal, low, high)) >= 0:
                cuts += (low, at, at, low := at + len(literal))
                roles += bytes([Role.USER, Role.SYSTEM])
        cuts += (low, high)
        roles.append(role)
    return draft._replace(cuts=cuts, roles=roles)


def _blank_prompt(what: str) -> RecordError:
    return RecordError(
        "blank prompt", f"{what} is blank, so the answer would be trained as a reply to nothing. Fill it in."
    )


def _blank_preferred() -> RecordError:
    return RecordError(
        "blank answer", "the preferred answer is blank, which would teach the model to say nothing. Fill it in."
    )


class _Prepared(NamedTuple):
    """A chat as the template is to see it."""

    chat: Chat
    kinds: tuple[str, ...]
    turns: tuple[int, ...]
    """The answers to train."""
    weights: dict[int, float]


@frozen
class _ChatDrafter:
    template: Template
    shield: Shield | None
    train_on: str | None
    """None for a judged answer."""
    ignored: Ignored
    images: ChatImages | None

    def draft(self, chats: list[Chat], is_good: bool, noticed: set[str]) -> list[Draft]:
        """The drafts of a record's chats: none if its only answers are blank. The second of a pair is not good."""
        if self.train_on:
            return self._render(self._prepare(chats[0], True, noticed), noticed) if chats else []
        sides = [self._prepare(chat, is_good and not place, noticed) for place, chat in enumerate(chats)]
        # Both sides of a pair have one prompt, so thinking is on if either has reasoning.
        thinks = any(has_reasoning(side.chat.messages[turn]) for side in sides for turn in side.turns)
        drafts = []
        for side in sides:
            chat = side.chat._replace(variables=thinking_variables(self.template, side.chat.variables, thinks))
            drafts += self._render(side._replace(chat=chat), noticed)
        return drafts

    def _prepare(self, chat: Chat, is_good: bool, noticed: set[str]) -> _Prepared:
        if chat.variables:
            check_variables(chat.variables, self.template.habits)
        # Most chats are only roles and text, and need nothing more than this look.
        kinds = tuple(
            [
                one["role"]
                if len(one) == 2 and (text := one["content"]) and not text.isspace() and "think>" not in text
                else ""
                for one in chat.messages
            ]
        )
        weights: dict[int, float] = {}
        if not (turns := _plain_answers(kinds)):
            chat, marks = fit_to_template(chat, self.template.habits, self.ignored)
            if self.train_on != "all":
                check_roles(chat.messages, self.template.habits)
            kinds, turns = kinds_of(chat.messages), self._answers(chat.messages, marks, is_good, noticed)
            weights = {turn: weight for turn in turns if turn in marks and (weight := marks[turn].weight)}
        return _Prepared(chat, kinds, turns[-1:] if self.train_on == "last" else turns, weights)

    def _answers(
        self, messages: list[Message], marks: dict[int, Marks], is_good: bool, noticed: set[str]
    ) -> tuple[int, ...]:
        """The answers to train. Raises RecordError for one that would teach something that the record doesn't mean."""
        turns, has_blank = [], False
        for turn, message in enumerate(messages):
            weight, is_in_prompt, unfinished = marks.get(turn, _UNMARKED)
            if message["role"] != "assistant":
                if weight and (weight != 1 or self.train_on != "all"):
                    raise _weighted_prompt(turn, weight)
                continue
            if weight == 0 or (is_in_prompt and self.train_on != "all"):
                continue
            if self.train_on is None and weight not in (None, 1):
                raise RecordError(
                    "wrong weight", f"a judged answer has the weight {weight:g}. Remove it, or use 0 or 1."
                )
            if is_good:  # a bad answer may be bad in any way
                if unfinished:
                    raise cut_off(*unfinished)
                if not _says_something(message, turn):
                    if self.train_on is None:
                        raise _blank_preferred()
                    has_blank = True
                    continue
            self._check_prompt(messages, turn)
            turns.append(turn)
        if has_blank:
            noticed.add(counted_warnings.BLANK_ANSWER)
        elif not turns and (self.train_on != "all" or any(one["role"] == "assistant" for one in messages)):
            is_weighted = any(one.weight == 0 and messages[turn]["role"] == "assistant" for turn, one in marks.items())
            raise _no_answer(
                "Its answers all have the weight 0" if is_weighted else "It has no answer by the assistant"
            )
        return tuple(turns)

    def _check_prompt(self, messages: list[Message], turn: int) -> None:
        before = messages[turn - 1] if turn else {"role": ""}
        if before["role"] == "assistant" and self.train_on not in ("assistant", "all"):
            raise Refusal(
                "two answers in a row",
                f"message {turn + 1} is an answer right after another, where no model is asked for one",
                "join the two with --map",
                Remedy({"train_on": "assistant"}, "to train them as two turns"),
            )
        # The task may stand in the system prompt, with a blank message only because templates want one.
        is_asked = turn == 2 and messages[0]["role"] in ("system", "developer") and messages[0]["content"].strip()
        has_more = UNKNOWN in before or IMAGES in before
        if before["role"] == "user" and not before["content"].strip() and not has_more and not is_asked:
            raise _blank_prompt(f"message {turn}, the user's,")

    def _render(self, prepared: _Prepared, noticed: set[str]) -> list[Draft]:
        chat, kinds, turns, weights = prepared
        if not turns and (self.train_on != "all" or counted_warnings.BLANK_ANSWER in noticed):
            return []
        hidden = self.shield.hide(chat) if self.shield else None
        if self.train_on in ("each", "last") or (self.train_on is None and len(turns) == 1):
            examples = render_each(self.template, hidden or chat, kinds, turns)
        else:
            examples = [self._as_written(hidden or chat, turns)]
        if examples[-1].end < len(chat.messages):
            noticed.add(counted_warnings.AFTER_LAST_ANSWER)
        drafts = []
        for text, spans, own, end in examples:
            cuts, roles = find_roles(text, spans, hidden or chat, end, self.template.header(chat.tools))
            chosen = own if len(own) < 16 else set(own)
            trained = [turn in chosen for turn, _, _ in spans]
            if self.train_on == "all" and not spans:
                cuts, roles, trained = [0, len(text)], bytearray([Role.ANSWER]), [True]
            if not any(trained):
                continue
            shown = self.images.of_messages(chat.messages[:end]) if self.images else ()
            if self.images and shown:
                text, cuts, roles = self.images.write_out(text, cuts, roles, shown)
            if self.shield and hidden:
                noticed.add(counted_warnings.SHIELDED)
                text, cuts = self.shield.reveal(text, cuts)
            turn_weights = [weights.get(turn, 1) for turn, _, _ in spans] if weights else ()
            drafts.append(Draft(text, cuts, roles, trained, hidden is not None, turn_weights, shown))
        if not drafts:
            raise _no_answer("The chat template marks none of its answers as generated")
        return drafts

    def _as_written(self, chat: Chat, turns: tuple[int, ...]) -> Example:
        text, spans, lost = self.template.render(*chat)
        for loss in sorted(lost, key=lambda loss: loss.message < 0):
            is_thought = loss.kind == REASONING or (
                loss.kind == CONTENT and "tool_calls" in chat.messages[loss.message]
            )
            if not is_thought or loss.message in turns:
                is_earlier = is_thought and loss.message < turns[-1] and self.template.habits.writes_reasoning
                raise refusal(loss, chat.messages, could_train_each=bool(self.train_on) and is_earlier)
        return Example(text, spans, turns, len(chat.messages))


_UNMARKED = Marks()


@functools.lru_cache(maxsize=1024)
def _plain_answers(roles: tuple[str, ...]) -> tuple[int, ...]:
    """The answers of a chat that has only the three usual roles and no two answers in a row. Otherwise none."""
    turns = tuple(turn for turn, role in enumerate(roles) if role == "assistant")
    is_plain = {*roles} <= {"system", "user", "assistant"} and all(
        not at or roles[at - 1] != "assistant" for at in turns
    )
    return turns if is_plain else ()


def _says_something(answer: Message, turn: int) -> bool:
    """False for a blank answer. Raises RecordError for one that stops in its reasoning, or right after it."""
    if "tool_calls" in answer or UNKNOWN in answer:
        return True
    content = answer["content"].strip()
    is_open = content.startswith("<think>") and "</think>" not in content
    if is_open or (not content and "reasoning_content" in answer):
        raise RecordError(
            "cut-off answer",
            f"message {turn + 1} has reasoning and no answer after it, and would teach the model to stop there. "
            "Finish it, or give it the weight 0.",
        )
    return bool(content)


def _no_answer(cause: str) -> RecordError:
    return RecordError("no answer", f"this chat has nothing to train. {cause}: fix or remove the record.")


def _weighted_prompt(turn: int, weight: float) -> RecordError:
    cause = f"message {turn + 1} has the weight {weight:g}, but only answers are trained"
    return Refusal("wrong weight", cause, Remedy({"train_on": "all"}), "remove its mark with --map")
