"""The text of stored examples, without the parts that have certain roles, such as the template's markup."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Bools, Ints, ends_of, run_sums, span_indexes, starts_of
from varprep.curate.scan import ScannedTokens
from varprep.curate.spelling import Spelling, stored_tokenizer
from varprep.curate.words import Words
from varprep.encode.chat import has_template, load_template
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.encode.tokenizer.offsets import any_of
from varprep.errors import RecordError, VarprepError
from varprep.model.contents import Contents
from varprep.model.pieces import Pieces
from varprep.model.segments import Role

MARKUP = (Role.TEMPLATE, Role.HEADER)
SHARED = (*MARKUP, Role.SYSTEM)
"""What unlike examples may well have in common."""
ASKING = (Role.PROMPT, Role.USER)

_LONG_TOKENS, _OVERLAP = 2**17, 2**12
"""A longer example is read in parts, since its words take about 150 bytes a token."""


@dataclass(frozen=True)
class TextReader:
    spelling: Spelling
    user_opening: tuple[int, ...] = ()
    """The ids with which the template opens a user's turn, if some examples were stored without roles."""

    @classmethod
    def of(cls, contents: Contents) -> "TextReader":
        tokenizer = stored_tokenizer(contents.attachments)
        lacks_roles = any(_lacks_roles(split.pieces) for split in contents.splits.values())
        return cls(Spelling.of(contents.attachments, markup=False), _user_opening(tokenizer) if lacks_roles else ())

    def roles(self, batch: ScannedTokens) -> Ints:
        """Each token's role. Where none was stored, the mask shows the answers, and the first user's turn ends the
        system prompt and the tools."""
        roles, mask, firsts = batch.roles.copy(), batch.tokens.mask, starts_of(batch.lengths)
        if mask is not None and (is_unknown := roles == Role.TEXT).any():
            is_trained = mask.copy()
            is_trained[firsts] = mask.take(firsts + 1, mode="clip")  # a first token is never trained
            is_supervised = np.repeat(run_sums(is_trained, batch.lengths) < batch.lengths, batch.lengths)
            np.copyto(roles, np.where(is_trained, Role.ANSWER, Role.PROMPT), "unsafe", is_unknown & is_supervised)
        if self.user_opening:
            before = span_indexes(*self._before_first_user(batch))
            roles[before[has_role(roles[before], (Role.TEXT, *ASKING))]] = Role.SYSTEM
        if (is_system := roles == Role.SYSTEM).any():
            # Where the user says nothing, the task is in the system prompt.
            is_unasked = run_sums(has_role(roles, (Role.TEXT, *ASKING)), batch.lengths) == 0
            roles[is_system & np.repeat(is_unasked, batch.lengths)] = Role.USER
        return roles

    def _before_first_user(self, batch: ScannedTokens) -> tuple[Ints, Ints]:
        """Spans from the start of each example that has a user's turn to the end of that turn's opening."""
        ids, size = batch.tokens.ids, len(self.user_opening)
        found = np.flatnonzero(ids[: max(len(ids) - size, 0)] == self.user_opening[0])
        for distance, wanted in enumerate(self.user_opening):
            found = found[ids[found + distance] == wanted]
        ends = ends_of(batch.lengths)
        owners, firsts = np.unique(np.searchsorted(ends, found, side="right"), return_index=True)
        starts = ends[owners] - batch.lengths[owners]
        return starts, np.minimum(found[firsts] + size, ends[owners]) - starts

    def words(self, batch: ScannedTokens, without: Collection[Role]) -> Iterator[tuple[Words, int]]:
        """The words of some examples at a time, and the place of the first of those. A long one comes several times."""
        ids, lengths = batch.tokens.ids, batch.lengths
        if (is_out := has_role(self.roles(batch), without)).any():
            # A space stands for each stretch that is left out, so that the words on its two sides stay apart.
            is_kept = ~is_out | ~np.roll(is_out, 1)
            is_kept[starts_of(lengths)] = True
            ids = np.where(is_out[is_kept], self.spelling.space, ids[is_kept].astype(np.int32))
            lengths = run_sums(is_kept, lengths)
        edges, first = np.append(0, ends_of(lengths)), 0
        for long in [*np.flatnonzero(lengths > _LONG_TOKENS).tolist(), len(lengths)]:
            if first < long:
                yield self.words_of(ids[edges[first] : edges[long]], lengths[first:long]), first
            own = ids[edges[long] : edges[min(first := long + 1, len(lengths))]]
            for start in range(0, len(own) - _OVERLAP, _LONG_TOKENS - _OVERLAP):
                part = own[start : start + _LONG_TOKENS]
                yield self.words_of(part, np.array([len(part)])), long

    def words_of(self, ids: Ints, lengths: Ints) -> Words:
        return Words.of(self.spelling.spell(ids, lengths)[0].decode(errors="replace"))


def has_role(roles: Ints, among: Collection[Role]) -> Bools:
    found = np.zeros(len(roles), bool)
    for role in among:
        found |= roles == int(role)
    return found


def runs_of(marks: Bools, lengths: Ints) -> tuple[Ints, Ints, Ints]:
    """The start, the length and the example of each run of marked tokens."""
    opens, closes, ends = marks & ~np.roll(marks, 1), marks & ~np.roll(marks, -1), ends_of(lengths)
    opens[ends - lengths], closes[ends - 1] = marks[ends - lengths], marks[ends - 1]
    starts = np.flatnonzero(opens)
    return starts, np.flatnonzero(closes) + 1 - starts, np.searchsorted(ends, starts, side="right")


def _lacks_roles(pieces: Pieces) -> bool:
    """Whether any piece was not rendered here as a chat. It may be one all the same, as text or as ids."""
    segments = (pieces.only()[chunk].segments for chunk in pieces.chunks())
    return not all(run_sums(some.role == Role.HEADER, some.counts).all() for some in segments)


def _user_opening(tokenizer: Tokenizer) -> tuple[int, ...]:
    """What the template writes before every user's message, from its first added token on."""
    if not has_template(tokenizer.files):
        return ()
    added = [token.content for token in tokenizer.engine.added.values()]
    messages = [{"role": role, "content": f"Qz{role}"} for role in ("user", "assistant") * 2]
    try:
        template = load_template(tokenizer.files, tokens=tokenizer.roles, added_tokens=added, arguments={}, name="")
        *leads, _ = template.render(messages).text.split("Qzuser")
    except (VarprepError, RecordError):
        return ()
    shared = os.path.commonprefix([lead[::-1] for lead in leads])[::-1].rstrip()  # noqa: RUF071
    marker = re.search(any_of(added), shared)
    return tuple(tokenizer.engine.encode_one(shared[marker.start() :])) if marker else ()
