"""What a kind of example decides: how it is cut, which of its tokens are trained, and how it may lie in rows."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from varprep.base import hashes
from varprep.base.arrays import Bools, Ints, run_sums, span_indexes, starts_of
from varprep.base.frozen import frozen
from varprep.base.large import stretches
from varprep.model.ledger import NO_TRAINED_TOKEN, Ledger
from varprep.model.pieces import Pieces, Span
from varprep.model.row_schema import ATTENTION_MASK, INPUT_IDS, LABELS, POSITION_IDS, Column, ColumnRole
from varprep.model.tokens import GATHER_TOKENS, TokenArrays, Tokens, scaled_down


@frozen
class Cut:
    """A request to make some pieces fit a width."""

    rule: str
    """A value of `--overflow`."""
    width: int
    tokens: Tokens
    bos_id: int | None
    pair_align: int | None = None
    """`--align`, if both sides of a pair must fit in one packed row. Otherwise None."""
    shares_prompt: bool = False
    """The row then holds their prompt once."""


class Divided(NamedTuple):
    """A table in which several pieces stand in the place of each long one."""

    pieces: Pieces
    change: Ledger
    shortened: Ints
    """The indexes, in the given table, of those that the ledger counts as cut: some of their tokens are in no piece."""


class ExampleKind:
    """The defaults are for one sequence, all of it trained, that may lose either end."""

    noun: str
    """What messages call such examples."""
    overflow_rules: tuple[str, ...] = ("truncate", "truncate-left", "drop", "error")
    """The values of `--overflow` that apply. `drop` and `error` cut nothing, and need no code here."""
    dividing_rule: str | None = None
    """The one of them that makes several pieces of an example. `divide` applies it, and `shorten` the others."""
    sides: tuple[str, ...] = ("",)
    """The names of an example's sequences."""
    labels: Mapping[str, int] = MappingProxyType({})
    """If each example has a label: the number, up to 127, for each way to spell one in lower case.

    A kind that has labels and no mask is read as plain text, from records that have the column `label` too.
    """
    has_mask = False
    """Each token is marked as trained or not."""
    is_plain = False
    """Its examples are plain text, whose parts can be trained apart."""
    mixes_with_text = False
    """One dataset may hold such examples and plain text."""
    is_preference = False
    """It needs a preference trainer."""
    method = "SFT"
    """How it is trained, as in `Target.methods`. SFT stands for any training on the next token."""
    why_not_packed: str | None = None
    """The reason that `pack` gives if it refuses them."""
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
        """True for text, and for records of ids until all are read and show whether they have a mask."""
        return "split" in self.overflow_rules

    @property
    def label_names(self) -> dict[int, str]:
        """The first spelling of each label."""
        names: dict[int, str] = {}
        for spelling, number in self.labels.items():
            names.setdefault(number, spelling)
        return names

    @property
    def piece_columns(self) -> tuple[str, ...]:
        """The columns of `Pieces` that it stores, beyond those that all kinds have."""
        needed = {"plain": self.mixes_with_text and not self.is_plain, "prompt": self.has_mask, "label": self.labels}
        return tuple(name for name, is_needed in needed.items() if is_needed)

    def structure_hashes(self, pieces: Pieces) -> Ints:
        """A hash of what its loss takes from each piece besides tokens and mask: its label, prompt and sides."""
        if self.has_token_loss:
            return np.zeros(len(pieces), np.uint64)
        return hashes.of_columns(pieces.prompt, pieces.fork_hashes(), pieces.label)

    def default_overflow(self, *, has_images: bool) -> str:
        return self.overflow_rules[0]

    def describe_default_overflow(self, *, has_images: bool) -> str:
        """For `stats`."""
        return "A longer example is truncated."

    def shorten(self, pieces: Pieces, cut: Cut) -> Pieces:
        """The pieces cut to the width by the rule, with their trained tokens counted again."""
        if cut.rule == "truncate-left":
            return self.recount(without_start(pieces, pieces.length - cut.width, pieces.length, cut), cut.tokens)
        if cut.rule == "truncate":
            return self.recount(pieces.keep((0, cut.width)), cut.tokens)
        raise NotImplementedError(f"{self.noun} list --overflow {cut.rule}, so their `shorten` must apply it")

    def divide(self, pieces: Pieces, is_long: Bools, cut: Cut) -> Divided:
        """The pieces in their order, with each long one divided by the `dividing_rule`."""
        raise NotImplementedError(f"{self.noun} name a `dividing_rule`, so their `divide` must apply it")

    def loss_mask(self, pieces: Pieces, mask: Bools | None) -> Bools | None:
        """The tokens that its columns mark for training, given the stored mask. None stands for all."""
        if mask is None or not pieces.context.any():
            return mask
        marked = mask.copy()
        marked[span_indexes(starts_of(pieces.length), pieces.context)] = False
        return marked

    def trained_tokens(self, pieces: Pieces, mask: Bools | None) -> Bools:
        """Which tokens of these pieces are trained. Nothing predicts a piece's first token, so that never is."""
        marked = self.loss_mask(pieces, mask)
        trained = np.ones(pieces.count().tokens, bool) if marked is None else marked.copy()
        trained[starts_of(pieces.length)[pieces.length > 0]] = False
        return trained

    def recount(self, pieces: Pieces, tokens: Tokens) -> Pieces:
        """The pieces with those columns brought up to date that follow from their tokens."""
        trained = np.maximum(pieces.length - 1, 0)
        for chosen, some, held in gather_batches(pieces, self.has_mask, tokens):
            trained[chosen] = run_sums(self.trained_tokens(some, held.mask), some.length)
        return pieces.replace(trained=trained)

    def unusable(self, pieces: Pieces, tokens: Tokens) -> dict[str, Bools]:
        """The pieces that would teach nothing, or make the loss NaN, by the ledger's reason."""
        return {NO_TRAINED_TOKEN: pieces.trained <= 0}


def gather_batches(pieces: Pieces, wanted: Bools | bool, tokens: Tokens) -> Iterator[tuple[Ints, Pieces, TokenArrays]]:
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
    following = pieces.take(may_meet).without((0, resume[may_meet]))
    resume[may_meet] += cut.tokens.gather(following.start, np.ones(len(following), np.int64)).ids == cut.bos_id
    return pieces.without((bos, resume), *more)
