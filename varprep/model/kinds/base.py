"""What a kind of example decides: how it is cut, which of its tokens are trained, and how it may lie in rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Bools, Ints, run_sums, starts_of
from varprep.base.large import stretches
from varprep.model.ledger import NO_TRAINED_TOKEN
from varprep.model.pieces import Pieces, Span
from varprep.model.row_schema import ATTENTION_MASK, INPUT_IDS, LABELS, POSITION_IDS, Column, ColumnRole
from varprep.model.tokens import GATHER_TOKENS, TokenArrays, Tokens, scaled_down


@dataclass(frozen=True)
class Cut:
    """A request to shorten some pieces."""

    rule: str
    """A value of `--overflow`."""
    width: int
    tokens: Tokens
    bos_id: int | None
    shared_row: int | None = None
    """If all sequences of a piece must fit in the width together, the multiple that each is rounded up to."""


class ExampleKind:
    """The defaults are for one sequence, all of it trained, that may lose either end."""

    noun: str
    """What messages call such examples."""
    overflow_rules: tuple[str, ...] = ("truncate", "truncate-left", "drop", "error")
    """The values of `--overflow` that apply. The first is the default."""
    sides: tuple[str, ...] = ("",)
    """The names of an example's sequences."""
    piece_columns: tuple[str, ...] = ()
    """The columns of `Pieces` that it stores, beyond those that all kinds have."""
    has_mask = False
    """Each token is marked as trained or not."""
    is_plain = False
    """Its examples are plain text, whose parts can be trained apart."""
    mixes_with_text = False
    is_preference = False
    method = "SFT"
    """How it is trained, as in `Target.methods`. SFT stands for any training on the next token."""
    why_not_packed: str | None = None
    compares_rows = False
    """Its loss depends on which rows share a micro-batch."""

    padded_columns: tuple[Column, ...] = (INPUT_IDS, ATTENTION_MASK, LABELS)
    """Its columns in padded rows, unless a target has others."""
    packed_columns: tuple[Column, ...] = (INPUT_IDS, LABELS, POSITION_IDS)
    """No `attention_mask`: with one, transformers ignores the positions, and pieces attend to each other."""
    example_columns: tuple[Column, ...] = (INPUT_IDS, Column("length", ColumnRole.LENGTH))
    """Its columns before `pack` or `pad`."""

    @property
    def has_token_loss(self) -> bool:
        """Whether its loss is a sum over tokens. Otherwise it judges whole answers or texts, and trains no prompt."""
        return self.method == "SFT"

    @property
    def may_be_plain(self) -> bool:
        return "split" in self.overflow_rules

    @property
    def has_label(self) -> bool:
        """Whether each example has a number of its own, such as a verdict."""
        return "label" in self.piece_columns

    def shorten(self, pieces: Pieces, cut: Cut) -> Pieces:
        """The pieces cut to the width by the rule, with their trained tokens counted again."""
        if cut.rule == "truncate-left":
            return self.recount(without_start(pieces, pieces.length - cut.width, pieces.length, cut), cut.tokens)
        return self.recount(pieces.keep((0, cut.width)), cut.tokens)

    def loss_mask(self, pieces: Pieces, mask: Bools | None) -> Bools | None:
        """The tokens that its columns mark for training, given the stored mask. None stands for all."""
        return mask

    def trained_tokens(self, pieces: Pieces, mask: Bools | None) -> Bools:
        """Which tokens of these pieces are trained. Nothing predicts a piece's first token, so that never is."""
        marked = self.loss_mask(pieces, mask)
        trained = np.ones(pieces.count().tokens, bool) if marked is None else marked.copy()
        trained[starts_of(pieces.length)[pieces.length > 0]] = False
        return trained

    def recount(self, pieces: Pieces, tokens: Tokens) -> Pieces:
        """The pieces with those columns brought up to date that follow from their tokens."""
        trained = np.maximum(pieces.length - 1, 0)
        for chosen, some, held in gathered(pieces, self.has_mask, tokens):
            trained[chosen] = run_sums(self.trained_tokens(some, held.mask), some.length)
        return pieces.replace(trained=trained)

    def unusable(self, pieces: Pieces, tokens: Tokens) -> dict[str, Bools]:
        """The pieces that would teach nothing, or make the loss NaN, by the ledger's reason."""
        return {NO_TRAINED_TOKEN: pieces.trained <= 0}


def gathered(pieces: Pieces, wanted: Bools | bool, tokens: Tokens) -> Iterator[tuple[Ints, Pieces, TokenArrays]]:
    """The wanted pieces, a batch at a time: their indexes, themselves and their tokens."""
    chosen = np.flatnonzero(wanted & (pieces.length > 0))
    chosen = chosen[np.argsort(pieces.start[chosen], kind="stable")]  # a cold disk is read from front to back
    for low, high in stretches(pieces.length[chosen], scaled_down(GATHER_TOKENS // 8, tokens.channels)):
        some = pieces.take(chosen[low:high])
        yield chosen[low:high], some, tokens.gather(*some.spans())


def leading_bos(pieces: Pieces, cut: Cut) -> Ints:
    """1 for each piece that begins with its example's BOS, and 0 for the others."""
    first = cut.tokens.gather(pieces.start, np.ones(len(pieces), np.int64)).ids
    return np.asarray((pieces.offset == 0) & (first == cut.bos_id), np.int32)


def without_start(pieces: Pieces, excess: Ints, limit: Ints, cut: Cut, *more: Span) -> Pieces:
    """The pieces without `excess` tokens at their start. A BOS stays. `more` lists spans to take out besides.

    In some templates a BOS opens every turn. Where two would meet, one more token goes, if it lies before `limit`.
    """
    bos, shortened = np.zeros(len(pieces), np.int32), np.flatnonzero(excess)
    bos[shortened] = leading_bos(pieces.take(shortened), cut)
    resume = bos + excess
    may_meet = np.flatnonzero((bos > 0) & (resume < limit - 1))
    following = pieces.take(may_meet).keep((resume[may_meet], resume[may_meet] + 1))
    resume[may_meet] += cut.tokens.gather(*following.spans()).ids == cut.bos_id
    return pieces.without((bos, resume), *more)
