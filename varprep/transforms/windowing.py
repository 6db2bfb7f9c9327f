"""Puts windows in the place of long chats, and accounts for what they repeat and what they lose."""

import numpy as np

from varprep.base.arrays import Bools, Ints
from varprep.model.kinds.example_kind import ExampleKind, gather_batches
from varprep.model.kinds.windows import cut_into_windows
from varprep.model.ledger import NO_WHOLE_TURN, Count, Ledger, ledger_of_dropped
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens


def in_windows(
    pieces: Pieces, marks: Bools, tokens: Tokens, kind: ExampleKind, width: int
) -> tuple[Pieces, Ints, Ledger, Bools]:
    """The pieces with the marked ones cut into windows, the origin of each, the ledger, and which lost tokens."""
    origins, tables = [np.flatnonzero(~marks)], [pieces.filter(~marks)]
    count, held, distinct, trained, lost_answers = np.zeros((5, len(pieces)), np.int64)
    for chosen, chats, arrays in gather_batches(pieces, marks, tokens):
        windows = cut_into_windows(chats, tokens, kind.trained_tokens(chats, arrays.mask), width)
        lost_answers[chosen] = windows.lost_answers
        if len(windows.pieces):
            made, owners = kind.recount(windows.pieces, tokens), chosen[windows.chats]
            origins.append(owners)
            tables.append(made)
            np.add.at(count, owners, 1)
            np.add.at(held, owners, made.length)
            np.add.at(distinct, owners, windows.new_tokens)
            np.add.at(trained, owners, made.trained)

    lost = pieces.replace(length=pieces.length - distinct, trained=pieces.trained - trained)
    is_cut = (count > 0) & (lost.length > 0)
    change = ledger_of_dropped(NO_WHOLE_TURN, pieces.counts(marks & (count == 0)))
    change += Ledger.of_counts(lost.counts(is_cut), lambda some: Ledger(cut=some))
    change += Ledger.of_counts(pieces.counts(count > 1), lambda some: Ledger(split=some))
    figures = np.maximum(count - 1, 0), held - distinct, lost_answers
    by_source = zip(*(np.bincount(pieces.source, values).astype(int).tolist() for values in figures), strict=True)
    change += Ledger.of_sources(
        {
            source: Ledger(extra_pieces=extra, context=Count(extra, repeated), lost_answers=answers)
            for source, (extra, repeated, answers) in enumerate(by_source)
            if extra or answers
        }
    )
    origin = np.concatenate(origins)
    order = np.argsort(origin, kind="stable")
    return Pieces.join(tables).take(order), origin[order], change, is_cut
