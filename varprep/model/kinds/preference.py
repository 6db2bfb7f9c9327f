"""Preference data: a prompt, and answers that are judged whole."""

import dataclasses

import numpy as np

from varprep.base.arrays import Bools, Ints, common_prefix_lengths, round_up, run_sums
from varprep.model.kinds.example_kind import Cut, ExampleKind, gather_batches
from varprep.model.kinds.supervised import trim_prompt_first
from varprep.model.kinds.windows import is_chat, shorter_prompts, with_shorter_messages
from varprep.model.ledger import NO_TRAINED_TOKEN
from varprep.model.pieces import Pieces
from varprep.model.row_schema import PROMPT, Column, ColumnRole, TokenView, answer_columns, with_prefix
from varprep.model.tokens import TokenArrays, Tokens

_SHORTEST_ANSWER = 32  # tokens that a cut must leave of it
_PROMPT_IDS = Column("prompt_ids", ColumnRole.IDS, PROMPT)
_VERDICT = Column("label", ColumnRole.EXAMPLE_LABEL, dtype="bool")
# Not positive and negative: those usually label a text's sentiment.
_GOOD = ("true", "1", "1.0", "+1", "yes", "good", "desirable", "chosen", "accepted", "thumbs_up")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected", "thumbs_down")


class Preference(ExampleKind):
    overflow_rules = ("window", "truncate-prompt", "truncate", "truncate-left", "drop", "error")
    has_mask = is_preference = True

    def shorten(self, pieces: Pieces, cut: Cut) -> Pieces:
        if cut.rule != "window":
            side = self.max_side_length(pieces, cut)
            return self.recount(trim_prompt_first(pieces, cut, side), cut.tokens)
        # A plain prompt has no turns, so it loses its start.
        chats, by_start = is_chat(pieces), dataclasses.replace(cut, rule="truncate-prompt")
        if len(plain := np.flatnonzero(~chats)):
            pieces = pieces.patch(plain, self.shorten(pieces.take(plain), by_start))
        if len(chosen := np.flatnonzero(chats)):
            pieces = pieces.patch(chosen, self._shorten_chats(pieces.take(chosen), cut))
        return pieces

    def _shorten_chats(self, pieces: Pieces, cut: Cut) -> Pieces:
        """The prompt loses whole turns, then the middles of long messages, and last the answers lose their ends."""
        pieces = self._without_turns(pieces, cut)
        sides = self.max_side_length(pieces, dataclasses.replace(cut, rule="truncate-prompt"))
        fits = pieces.longest_sequence <= self.max_side_length(pieces, cut)
        pieces = with_shorter_messages(pieces, np.where(fits, pieces.longest_sequence, sides))
        shorter = self.shorten(pieces, dataclasses.replace(cut, rule="truncate"))
        # The verdict was on whole answers, and says nothing of their first few words.
        is_stub = shorter.longest_sequence - shorter.prompt < min(_SHORTEST_ANSWER, cut.width // 8 + 1)
        is_lost = is_stub & (shorter.length < pieces.length)
        return shorter.keep((0, np.where(is_lost, 0, shorter.length))) if is_lost.any() else shorter

    def _without_turns(self, pieces: Pieces, cut: Cut) -> Pieces:
        """Each with the longest prompt that leaves room for its whole answers, or else with its shortest."""
        owners, spans = shorter_prompts(pieces, cut.tokens)
        if not len(owners):
            return pieces
        tried = pieces.only("prompt").without_roles().take(owners).without(*spans)
        fits = tried.longest_sequence <= self.max_side_length(tried, cut)
        usable = np.flatnonzero(fits | (np.diff(owners, append=-1) != 0))
        best = usable[np.diff(owners[usable], prepend=-1) != 0]
        shorter = pieces.take(owners[best]).without(*((start[best], stop[best]) for start, stop in spans))
        return pieces.patch(owners[best], shorter)

    def default_overflow(self, *, has_images: bool) -> str:
        """The usual rule shortens the prompt, and would cut an image away first."""
        return "truncate" if has_images else "window"

    def describe_default_overflow(self, *, has_images: bool) -> str:
        if self.default_overflow(has_images=has_images) == "truncate":
            return "A prompt stays whole, and an answer loses its end."
        return "A prompt loses turns before an answer is cut."

    def max_side_length(self, pieces: Pieces, cut: Cut) -> Ints | int:
        """The most tokens that a sequence of each piece may keep."""
        return cut.width

    def loss_mask(self, pieces: Pieces, mask: Bools | None) -> Bools:
        """Those after the prompt that the mask marks. Formats 1 and 2 stored no mask, so there all are marked."""
        lengths = np.stack([pieces.prompt, pieces.length - pieces.prompt], axis=1).ravel()
        trained: Bools = np.repeat(np.tile([False, True], len(pieces)), lengths)
        sequences = pieces.sequences
        trained[sequences.starts[(sequences.shared == 0) & (sequences.own > 0)]] = False
        return trained if mask is None else trained & mask

    def recount(self, pieces: Pieces, tokens: Tokens) -> Pieces:
        """An example that has lost all the trained tokens of one side has no loss at all."""
        trained = np.zeros(len(pieces), np.int32)
        for chosen, some, held in gather_batches(pieces, pieces.sequences.counts == len(self.sides), tokens):
            by_side = run_sums(self.trained_tokens(some, held.mask), some.sequences.own).reshape(len(some), -1)
            trained[chosen] = np.where(by_side.all(axis=1), by_side.sum(axis=1), 0)
        return pieces.replace(trained=trained)


class Unpaired(Preference):
    noun = "unpaired preferences"
    sides = ("completion",)
    labels = dict.fromkeys(_GOOD, 1) | dict.fromkeys(_BAD, 0)
    method = "KTO"
    why_not_packed = "their loss compares rows"
    compares_rows = True
    padded_columns = (*ExampleKind.padded_columns, _VERDICT)
    example_columns = (_PROMPT_IDS, *answer_columns("completion", TokenView(side=0, has_prompt=False)), _VERDICT)

    def describe_default_overflow(self, *, has_images: bool) -> str:
        return f"{super().describe_default_overflow(has_images=has_images)} Unpaired preferences can't be packed."


class Pairs(Preference):
    noun = "preference pairs"
    sides = ("chosen", "rejected")
    method = "DPO"
    padded_columns = (
        *with_prefix("chosen", TokenView(side=0), *ExampleKind.padded_columns),
        *with_prefix("rejected", TokenView(side=1), *ExampleKind.padded_columns),
    )
    example_columns = (
        _PROMPT_IDS,
        *answer_columns("chosen", TokenView(side=0, has_prompt=False)),
        *answer_columns("rejected", TokenView(side=1, has_prompt=False)),
    )

    def describe_default_overflow(self, *, has_images: bool) -> str:
        rule = super().describe_default_overflow(has_images=has_images)
        return f"A pair is as long as its longer side. {rule} `pack` fits both sides, and may cut more."

    def max_side_length(self, pieces: Pieces, cut: Cut) -> Ints | int:
        """In a packed row a side gets half of the width, and whatever the other side leaves of its half."""
        width, pair_align = cut.width, cut.pair_align
        if pair_align is None:
            return width
        if cut.shares_prompt:
            return _max_side_length_in_tree(pieces, cut)
        sequences = pieces.sequences
        shorter = round_up(sequences.by_example(sequences.lengths, np.minimum), pair_align)
        return np.asarray(np.maximum(width - shorter, width // (2 * pair_align) * pair_align))

    def unusable(self, pieces: Pieces, tokens: Tokens) -> dict[str, Bools]:
        shorter, longer = _answer_lengths(pieces)
        # Without a prompt, an answer's first token is not trained.
        untrained = (pieces.trained <= 0) | (shorter <= (pieces.prompt == 0))
        equal = np.zeros(len(pieces), bool)
        for chosen, some, held in gather_batches(pieces, ~untrained & (shorter == longer), tokens):
            equal[chosen] = _common_answer_lengths(some, held) == longer[chosen]
        return {NO_TRAINED_TOKEN: untrained, "equal sides": equal}


def _max_side_length_in_tree(pairs: Pieces, cut: Cut) -> Ints:
    """The row holds the prompt once, and its last token twice. The answers divide the rest."""
    room = cut.width - (pairs.prompt > 0)
    # The least that the rule leaves of a long prompt. `truncate-prompt` leaves half of a side.
    by_rule: dict[str, Ints | int] = {"truncate-prompt": room // 3, "truncate-left": 1}
    least = by_rule.get(cut.rule, pairs.prompt)
    return np.asarray(np.maximum(room - _answer_lengths(pairs)[0], (room + np.minimum(pairs.prompt, least)) // 2))


def _answer_lengths(pieces: Pieces) -> tuple[Ints, Ints]:
    """The tokens of each piece's shortest and longest answer."""
    sequences = pieces.sequences
    shortest, longest = (sequences.by_example(sequences.lengths, pick) for pick in (np.minimum, np.maximum))
    return shortest - pieces.prompt, longest - pieces.prompt


def _common_answer_lengths(pairs: Pieces, tokens: TokenArrays) -> Ints:
    """The length of the common prefix of the chosen and the rejected answer, neither of which is empty."""
    lengths, starts = _answer_lengths(pairs)[0], pairs.sequences.starts
    return common_prefix_lengths(tokens.ids, starts[0::2] + pairs.prompt, starts[1::2], lengths)
