"""Plain text, as for pretraining."""

from typing import TYPE_CHECKING

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints
from varprep.model.kinds.example_kind import Cut, Divided, ExampleKind
from varprep.model.ledger import NO_TRAINED_TOKEN, Ledger, ledger_of_dropped
from varprep.model.pieces import Pieces

if TYPE_CHECKING:
    from varprep.plan.text_splitting import TextParts


class Text(ExampleKind):
    noun = "text"
    overflow_rules = ("split", *ExampleKind.overflow_rules)
    dividing_rule = "split"
    is_plain = mixes_with_text = True

    def describe_default_overflow(self, *, has_images: bool) -> str:
        return "Longer text is split and loses nothing. With --overflow truncate it would lose the tokens beyond."

    def divide(self, pieces: Pieces, is_long: Bools, cut: Cut) -> Divided:
        from varprep.plan.text_splitting import split_long

        pieces, change = in_parts(pieces, split_long(pieces.length, cut.width, is_long))
        if not pieces.trained.all():  # only at a width of 2, where an odd length must leave one token over
            change += ledger_of_dropped(NO_TRAINED_TOKEN, pieces.counts(pieces.trained == 0))
            pieces = pieces.take(np.flatnonzero(pieces.trained))
        return Divided(pieces, change, np.zeros(0, np.int64))


def in_parts(pieces: Pieces, parts: "TextParts") -> tuple[Pieces, Ledger]:
    """The pieces that `parts` makes of text."""
    if len(parts.parent) == len(pieces):
        return pieces, Ledger()

    def of(parents: Ints, starts: Ints, lengths: Ints) -> Pieces:
        whole = pieces.take(parents)
        trained = np.where(lengths < whole.length, lengths - 1, whole.trained)
        return whole.keep((starts, starts + lengths)).replace(trained=trained)

    divided = Pieces.join(of(*chunk) for chunk in large.each(parts.parent, parts.position, parts.length))
    were_split = large.compute(lambda count: count > 1, large.bincount(parts.parent, len(pieces)))
    before, after = pieces.counts(), divided.counts()
    changes = {
        source: Ledger(split=count, extra_pieces=after[source].examples - before[source].examples)
        for source, count in pieces.counts(were_split).items()
    }
    return divided, Ledger.of_sources(changes)
