"""Drafts as ids, with their turns marked in tokens. Each text is tokenized whole, as the model will see it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from varprep.base.arrays import Bools, Ints, run_sums, span_indexes, starts_of, take_spans
from varprep.base.frozen import frozen
from varprep.encode.chat.shield import Shield
from varprep.encode.drafts import Draft, Drafts
from varprep.encode.encoded import Tally
from varprep.encode.plain_text import Encode, bodies, encode_or_refuse, with_specials, wrap
from varprep.encode.records import counted_warnings
from varprep.encode.tokenizer.engine import FlatIds
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.encode.tokenizer.offsets import Ruler, ruler_for
from varprep.errors import RecordError
from varprep.model.segments import Role


class Parts(NamedTuple):
    """The messages, headers and answers of some texts, in order."""

    counts: Ints
    spans: Ints
    """A row for each part: where it starts and ends among the tokens of its text."""
    roles: Ints

    @property
    def is_answer(self) -> Bools:
        return np.asarray(self.roles == int(Role.ANSWER))


@frozen
class Marked:
    ids: Ints
    lengths: Ints
    owners: Ints
    """For each text, the index of the record that it came from."""
    parts: Parts
    trained: Bools
    """Like `weights`, `starts` and `ends`, it has an entry for each turn: each part that is an answer."""
    weights: Ints
    images: Ints | None = None
    """The id of each part that is an image. `take` and `followed_by` come before it is known."""

    @functools.cached_property
    def turn_counts(self) -> Ints:
        return run_sums(self.parts.is_answer, self.parts.counts)

    @functools.cached_property
    def starts(self) -> Ints:
        return np.asarray(self.parts.spans[:, 0][self.parts.is_answer])

    @functools.cached_property
    def ends(self) -> Ints:
        return np.asarray(self.parts.spans[:, 1][self.parts.is_answer])

    def with_answers(self, starts: Ints, ends: Ints) -> "Marked":
        spans = self.parts.spans.copy()
        spans[self.parts.is_answer] = np.stack([starts, ends], axis=1)
        return dataclasses.replace(self, parts=self.parts._replace(spans=spans))

    @property
    def tokens(self) -> FlatIds:
        return FlatIds(self.ids, self.lengths)

    def trained_turns(self) -> tuple[Ints, Ints]:
        """The first and the last trained turn of each text."""
        trained, firsts = np.flatnonzero(self.trained), starts_of(self.turn_counts)
        return trained[np.searchsorted(trained, firsts)], trained[
            np.searchsorted(trained, firsts + self.turn_counts) - 1
        ]

    def take(self, texts: Ints) -> "Marked":
        turns, parts = (span_indexes(starts_of(n)[texts], n[texts]) for n in (self.turn_counts, self.parts.counts))
        return Marked(
            take_spans(self.ids, starts_of(self.lengths)[texts], self.lengths[texts]),
            self.lengths[texts],
            self.owners[texts],
            Parts(self.parts.counts[texts], self.parts.spans[parts], self.parts.roles[parts]),
            self.trained[turns],
            self.weights[turns],
        )

    def followed_by(self, other: "Marked") -> "Marked":
        def both(name: str) -> Ints:
            return np.concatenate([getattr(self, name), getattr(other, name)])

        parts = Parts(*map(np.concatenate, zip(self.parts, other.parts, strict=True)))
        return Marked(both("ids"), both("lengths"), both("owners"), parts, both("trained"), both("weights"))


def mark_plain(drafts: Drafts, tokenizer: Tokenizer, encode: Encode, literal: bool, tally: Tally) -> Marked:
    """Prompts and answers between the tokenizer's BOS and EOS."""
    bare = _mark(drafts.sides, drafts.owners, ruler_for(tokenizer.engine, literal), encode, tally)
    bare = _without_bad(bare, tally)
    tally.counts[counted_warnings.PARSED] += len(set(bare.owners[with_specials(bare.tokens, tokenizer)].tolist()))
    starts, lengths = bodies(bare.tokens, tokenizer)
    ids, whole = wrap(bare.ids, starts, lengths, tokenizer)
    skipped, limits = (
        np.repeat(each, bare.parts.counts)[:, None] for each in (starts - starts_of(bare.lengths), lengths)
    )
    spans = np.clip(bare.parts.spans - skipped, 0, limits) + len(tokenizer.opening)
    marked = dataclasses.replace(bare, ids=ids, lengths=whole, parts=bare.parts._replace(spans=spans))
    return marked.with_answers(marked.starts, whole)


def mark_chats(drafts: Drafts, tokenizer: Tokenizer, encode: Encode, shield: Shield | None, tally: Tally) -> Marked:
    """Chats as their template wrote them. It writes the special tokens, so the post-processor adds none."""
    ruler = ruler_for(tokenizer.engine, False)
    is_shielded = [side.is_shielded for side in drafts.sides]
    if not (shield and any(is_shielded)):
        return _without_bad(_mark(drafts.sides, drafts.owners, ruler, encode, tally), tally)
    order, split = np.argsort(is_shielded, kind="stable").tolist(), is_shielded.count(False)
    sides, owners = [drafts.sides[place] for place in order], [drafts.owners[place] for place in order]
    marked = _mark(sides[:split], owners[:split], ruler, encode, tally)
    shielded = _mark_shielded(sides[split:], owners[split:], tokenizer, shield, tally)
    return _without_bad(marked.followed_by(shielded).take(np.argsort(order)), tally)


def _mark(sides: Sequence[Draft], owners: Sequence[int], ruler: Ruler, encode: Encode, tally: Tally) -> Marked:
    texts = [side.text for side in sides]
    tokens = encode_or_refuse(texts, owners, encode, tally)
    cuts = [side.cuts for side in sides]
    for place in np.flatnonzero(tokens.lengths == 0).tolist():
        texts[place], cuts[place] = "", [0] * len(cuts[place])
    places = ruler.locate(texts, cuts, tokens, encode)
    roles = [side.roles for side in sides]
    counts = np.fromiter(map(len, roles), np.int64, len(roles))
    parts = Parts(counts, places.reshape(-1, 2), np.frombuffer(b"".join(roles), np.int8))
    trained = np.fromiter(itertools.chain.from_iterable(side.trained for side in sides), bool)
    weights = np.ones(len(trained), np.float32)
    if any(side.weights for side in sides):
        weights[:] = [weight for side in sides for weight in side.weights or [1] * len(side.trained)]
    return Marked(*tokens, np.array(owners, np.int64), parts, trained, weights)


def _mark_shielded(
    sides: Sequence[Draft], owners: Sequence[int], tokenizer: Tokenizer, shield: Shield, tally: Tally
) -> Marked:
    encode = functools.partial(shield.engine.encode, literal=True)
    marked = _mark(sides, owners, ruler_for(shield.engine, True), encode, tally)
    # Some models have the special tokens among their ordinary ones, and find them in any text.
    for owner in marked.owners[with_specials(marked.tokens, tokenizer)].tolist():
        message = "a message holds a special token that this tokenizer can't keep as text. Remove it from the message."
        tally.bad[owner] = RecordError("special token", message)
    return dataclasses.replace(marked, ids=shield.restore(marked.ids))


def _without_bad(marked: Marked, tally: Tally) -> Marked:
    is_bad = [owner in tally.bad for owner in marked.owners.tolist()] if tally.bad else []
    return marked.take(np.flatnonzero(np.logical_not(is_bad))) if any(is_bad) else marked
