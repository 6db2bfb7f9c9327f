"""The text of stored examples, without the parts that have certain roles, such as the template's markup."""

import os
import re
from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Bools, Ints, ends_of, run_sums, span_indexes, starts_of
from varprep.base.frozen import frozen
from varprep.curate.hashed_words import HashedWords
from varprep.curate.scan import ScannedTokens
from varprep.curate.token_bytes import TokenBytes, stored_tokenizer
from varprep.encode.chat import has_template
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.encode.tokenizer.offsets import any_of
from varprep.errors import RecordError, VarprepError
from varprep.model.contents import Contents
from varprep.model.pieces import Pieces
from varprep.model.segments import Role, Trait, has_trait

_LONG_TOKENS, _OVERLAP = 2**17, 2**12
"""A longer example is read in parts, since its words take about 150 bytes a token."""


@frozen
class TextReader:
    token_bytes: TokenBytes
    user_opening: tuple[int, ...] = ()
    """The ids with which the template opens a user's turn, if some examples were stored without roles."""
    answer_opening: tuple[int, ...] = ()
    """Likewise, those with which it closes that turn and opens the answer."""

    @classmethod
    def of(cls, contents: Contents) -> "TextReader":
        tokenizer = stored_tokenizer(contents.attachments)
        lacks_roles = any(_lacks_roles(split.pieces) for split in contents.splits.values())
        return cls(TokenBytes.of(contents.attachments, markup=False), *(_openings(tokenizer) if lacks_roles else ()))

    def roles(self, batch: ScannedTokens) -> Ints:
        """Each token's role. Where none was stored, the mask shows the answers, the template's markup shows the
        turns, and the first user's turn ends the system prompt and the tools."""
        roles, mask, firsts = batch.roles.copy(), batch.tokens.mask, starts_of(batch.lengths)
        if mask is not None and (is_unknown := roles == Role.TEXT).any():
            is_trained = mask.copy()
            is_trained[firsts] = mask.take(firsts + 1, mode="clip")  # a first token is never trained
            is_supervised = np.repeat(run_sums(is_trained, batch.lengths) < batch.lengths, batch.lengths)
            np.copyto(roles, np.where(is_trained, Role.ANSWER, Role.PROMPT), "unsafe", is_unknown & is_supervised)
        if self.user_opening:
            self._mark_turns(batch, roles)
        if (is_system := roles == Role.SYSTEM).any():
            # Where the user says nothing, the task is in the system prompt.
            is_unasked = run_sums(has_trait(roles, Trait.REQUEST | Trait.UNKNOWN), batch.lengths) == 0
            roles[is_system & np.repeat(is_unasked, batch.lengths)] = Role.USER
        return roles

    def _mark_turns(self, batch: ScannedTokens, roles: Ints) -> None:
        """Gives roles to the system prompt, to the markup around the user's turns, and to the untrained answers."""

        def mark(starts: Ints, stops: Ints, role: Role, among: Trait | None = None) -> None:
            """Only over tokens that have such a role, or by default the role PROMPT."""
            tokens = span_indexes(starts, np.minimum(stops, ends[np.searchsorted(ends, starts, side="right")]) - starts)
            roles[tokens[has_trait(roles[tokens], among) if among else roles[tokens] == Role.PROMPT]] = role

        ids, ends, size = batch.tokens.ids, ends_of(batch.lengths), len(self.user_opening)
        users = _places_of(self.user_opening, ids)
        owners, firsts = np.unique(np.searchsorted(ends, users, side="right"), return_index=True)
        mark(users, users + size, Role.TEMPLATE)
        mark(ends[owners] - batch.lengths[owners], users[firsts] + size, Role.SYSTEM, Trait.REQUEST | Trait.UNKNOWN)
        if self.answer_opening:
            opened = _places_of(self.answer_opening, ids)
            mark(opened, opened + len(self.answer_opening), Role.HEADER)
            # What follows is more of the header if a trained answer ends it, and otherwise an untrained answer.
            edges = np.unique(np.concatenate([runs_of(has_trait(roles, Trait.OUTPUT), batch.lengths)[0], users, ends]))
            stops = edges[np.searchsorted(edges, opened, side="right")]
            is_trained = has_trait(roles.take(stops, mode="clip"), Trait.OUTPUT)
            mark(opened[is_trained], stops[is_trained], Role.HEADER)
            mark(opened[~is_trained], stops[~is_trained], Role.ANSWER)

    def words(self, batch: ScannedTokens, is_out: Bools) -> Iterator[tuple[HashedWords, int]]:
        """The words of some examples at a time, and the place of the first of those. A long one comes several times.

        The tokens that `is_out` marks are left out.
        """
        ids, lengths = batch.tokens.ids, batch.lengths
        if is_out.any():
            # A line break stands for each stretch that is left out, so that the sentences on its two sides stay apart.
            is_kept = ~is_out | ~np.roll(is_out, 1)
            is_kept[starts_of(lengths)] = True
            ids = np.where(is_out[is_kept], self.token_bytes.line_break, ids[is_kept].astype(np.int32))
            lengths = run_sums(is_kept, lengths)
        edges, first = np.append(0, ends_of(lengths)), 0
        for long in [*np.flatnonzero(lengths > _LONG_TOKENS).tolist(), len(lengths)]:
            if first < long:
                yield self.words_of(ids[edges[first] : edges[long]], lengths[first:long]), first
            own = ids[edges[long] : edges[min(first := long + 1, len(lengths))]]
            for start in range(0, len(own) - _OVERLAP, _LONG_TOKENS - _OVERLAP):
                part = own[start : start + _LONG_TOKENS]
                yield self.words_of(part, np.array([len(part)])), long

    def words_of(self, ids: Ints, lengths: Ints) -> HashedWords:
        return HashedWords.of(self.token_bytes.spell(ids, lengths)[0].decode(errors="replace"))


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


def _places_of(wanted: tuple[int, ...], ids: Ints) -> Ints:
    found = np.flatnonzero(ids[: max(len(ids) - len(wanted), 0)] == wanted[0])
    for distance, token in enumerate(wanted):
        found = found[ids[found + distance] == token]
    return found


def _openings(tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """What the template writes before every user's message and after it, each from its first added token on."""
    if not has_template(tokenizer.files):
        return ()
    added = [token.content for token in tokenizer.engine.added.values()]
    messages = [{"role": role, "content": f"Qz{role}"} for role in ("user", "assistant") * 2]
    try:
        parts = tokenizer.template({}, "").render(messages).text.split("Qzuser")
    except (VarprepError, RecordError):
        return ()

    def as_ids(markup: str) -> tuple[int, ...]:
        marker = re.search(any_of(added), markup)
        return tuple(tokenizer.engine.encode_one(markup[marker.start() :].rstrip())) if marker else ()

    before = os.path.commonprefix([part[::-1] for part in parts[:-1]])[::-1]  # noqa: RUF071
    after = os.path.commonprefix([part.partition("Qzassistant")[0] for part in parts[1:]])  # noqa: RUF071
    return as_ids(before), as_ids(after)
