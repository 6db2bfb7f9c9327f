"""Preference data: a prompt, and answers that are judged whole."""

import numpy as np

from varprep.base.arrays import Bools, Ints, aligned, run_sums, starts_of, take_spans
from varprep.model.kinds.base import Cut, ExampleKind, gathered
from varprep.model.kinds.supervised import prompt_first
from varprep.model.ledger import NO_TRAINED_TOKEN
from varprep.model.pieces import Pieces
from varprep.model.row_schema import PROMPT, Column, ColumnRole, TokenView, answer_columns, prefixed
from varprep.model.tokens import Tokens

_PROMPT_IDS = Column("prompt_ids", ColumnRole.IDS, PROMPT)
_VERDICT = Column("label", ColumnRole.EXAMPLE_LABEL, dtype="bool")


class Preference(ExampleKind):
    overflow_rules = ("truncate-prompt", "truncate", "truncate-left", "drop", "error")
    piece_columns: tuple[str, ...] = ("prompt",)
    has_mask = is_preference = True

    def shorten(self, pieces: Pieces, cut: Cut) -> Pieces:
        return self.recount(prompt_first(pieces, cut, self.longest_side(pieces, cut.width, cut.shared_row)), cut.tokens)

    def longest_side(self, pieces: Pieces, width: int, shared_row: int | None) -> Ints | int:
        """The most tokens that a sequence of each piece may keep."""
        return width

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
        for chosen, some, held in gathered(pieces, pieces.sequences.counts == len(self.sides), tokens):
            by_side = run_sums(self.trained_tokens(some, held.mask), some.sequences.own).reshape(len(some), -1)
            trained[chosen] = np.where(by_side.all(axis=1), by_side.sum(axis=1), 0)
        return pieces.replace(trained=trained)


class Unpaired(Preference):
    noun = "unpaired preferences"
    sides = ("completion",)
    piece_columns = ("prompt", "label")
    method = "KTO"
    why_not_packed = "their loss compares rows"
    compares_rows = True
    padded_columns = (*ExampleKind.padded_columns, _VERDICT)
    example_columns = (_PROMPT_IDS, *answer_columns("completion", TokenView(side=0, has_prompt=False)), _VERDICT)


class Pairs(Preference):
    noun = "preference pairs"
    sides = ("chosen", "rejected")
    method = "DPO"
    padded_columns = (
        *prefixed("chosen", TokenView(side=0), *ExampleKind.padded_columns),
        *prefixed("rejected", TokenView(side=1), *ExampleKind.padded_columns),
    )
    example_columns = (
        _PROMPT_IDS,
        *answer_columns("chosen", TokenView(side=0, has_prompt=False)),
        *answer_columns("rejected", TokenView(side=1, has_prompt=False)),
    )

    def longest_side(self, pieces: Pieces, width: int, shared_row: int | None) -> Ints | int:
        """In a packed row a side gets half of the width, and whatever the other side leaves of its half."""
        if shared_row is None:
            return width
        sequences = pieces.sequences
        shorter = aligned(sequences.by_example(sequences.lengths, np.minimum), shared_row)
        return np.asarray(np.maximum(width - shorter, width // (2 * shared_row) * shared_row))

    def unusable(self, pieces: Pieces, tokens: Tokens) -> dict[str, Bools]:
        sequences = pieces.sequences
        shorter, longer = (sequences.by_example(sequences.lengths, f) - pieces.prompt for f in (np.minimum, np.maximum))
        # Without a prompt, an answer's first token is not trained.
        untrained = (pieces.trained <= 0) | (shorter <= (pieces.prompt == 0))
        equal = np.zeros(len(pieces), bool)
        for chosen, some, held in gathered(pieces, ~untrained & (shorter == longer), tokens):
            starts, lengths = starts_of(some.length) + some.prompt, shorter[chosen]
            differs = take_spans(held.ids, starts, lengths) != take_spans(held.ids, starts + lengths, lengths)
            equal[chosen] = run_sums(differs, lengths) == 0
        return {NO_TRAINED_TOKEN: untrained, "equal sides": equal}
