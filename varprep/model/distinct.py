"""The tokens of some pieces, each once, however often the pieces repeat them."""

import dataclasses

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.model.history import spans_of, with_parts
from varprep.model.ledger import Count, Ledger
from varprep.model.pieces import Pieces
from varprep.plan.coverage import Spans
from varprep.plan.rows import Rows


def _distinct(pieces: Pieces) -> tuple[Ints, Spans]:
    """Which pieces to keep, by source and example, and the stretches that some of those must be cut down to.

    The stretches are keyed by their place among those kept. Of chats or pairs that overlap, one is kept whole.
    """
    keys = pieces.source, pieces.example
    if not len(pieces):
        return np.zeros(0, np.int64), Spans.join([])
    kept, parts, done = large.Growing(), [large.Growing() for _ in range(3)], 0
    light = pieces.only("source", "example", "hash", "copy", "plain", "offset", "full_length")
    for group in large.groups(*keys):
        chosen, cut = _of_whole_examples(light.take(group))
        kept.append(group[chosen])
        for column, values in zip(parts, (cut.key + done, cut.start, cut.stop), strict=True):
            column.append(values)
        done += len(chosen)
    return kept.finish(), Spans(*(column.finish() for column in parts))


def each_token_once(pieces: Pieces) -> Pieces:
    kept, parts = _distinct(pieces)
    return with_parts(pieces.take(kept), parts)


def counts_held(given: Pieces, taken: Pieces) -> dict[int, Count]:
    """For each source, how much of the given pieces was taken, whose `packed_piece` is their place among those.

    A given piece counts as an example once all of it was taken.
    """
    is_whole = large.zeros(len(given), bool)
    whole = large.compute(
        lambda place, length, context: place[(length == given.length[place]) & (context == given.context[place])],
        taken.packed_piece,
        taken.length,
        taken.context,
    )
    large.put(is_whole, whole, True)
    parts = each_token_once(taken.take(large.where(lambda place: ~is_whole[place], taken.packed_piece)))
    if len(parts):
        held = large.bincount(parts.packed_piece, len(given), _own_tokens(parts))
        is_whole = large.compute(lambda marks, some, own: marks | (some == own), is_whole, held, _own_tokens(given))
    counts = given.counts(is_whole)
    for source, count in parts.counts(large.compute(lambda place: ~is_whole[place], parts.packed_piece)).items():
        counts[source] = counts.get(source, Count()) + Count(0, count.tokens, count.trained)
    return counts


def _own_tokens(pieces: Pieces) -> Ints:
    """The tokens after each piece's context. Those of its parts add up to them."""
    return large.compute(np.subtract, pieces.length, pieces.context)


def _of_whole_examples(pieces: Pieces) -> tuple[Ints, Spans]:
    """`_distinct` for pieces that are sorted by source and example."""
    spans = spans_of(pieces)
    example = np.cumsum((np.diff(pieces.example, prepend=-1) != 0) | (np.diff(pieces.source, prepend=-1) != 0))
    if (np.diff(pieces.hash) != 0)[np.diff(example) == 0].any():  # runs that were joined may number examples alike
        example = np.unique(np.stack([example, pieces.hash.view(np.int64)]), axis=1, return_inverse=True)[1].ravel()
    # A first copy that is whole is kept as it is. Copies that were cut at other places would only chop it up.
    is_first_copy = pieces.copy == 0
    has_whole_copy = (np.bincount(example, spans.lengths * is_first_copy)[example] == pieces.full_length) & (
        pieces.plain != 0
    )
    candidates = np.flatnonzero(is_first_copy | ~has_whole_copy)
    order = candidates[np.lexsort((-pieces.length[candidates], spans.start[candidates], example[candidates]))]
    base = example[order].astype(np.int64) << 31
    start, stop = base + spans.start[order], base + spans.stop[order]
    begins = np.maximum(start, np.append(0, np.maximum.accumulate(stop)[:-1]))
    is_new = np.where(pieces.plain[order], begins < stop, begins == start)
    cut = np.flatnonzero((begins > start)[is_new])
    within = ((edge - base)[is_new][cut].astype(np.int32) for edge in (begins, stop))
    return order[is_new], Spans(cut, *within)


def splitting_ledgers(pieces: Pieces, sources: int) -> list[Ledger]:
    """How each source's examples are split among these pieces, which are sorted by source and example."""
    examples = Rows(large.arange(len(pieces)), large.run_ends(pieces.source, pieces.example))
    is_split = large.compute(lambda count: count > 1, examples.counts)
    source = large.compute(lambda ends: pieces.source[ends - 1], examples.ends)
    split_examples = large.bincount(source, sources, is_split).tolist()
    parts = pieces.counts(large.repeat(is_split, examples.counts))
    ledgers = [Ledger()] * sources
    for number, count in parts.items():
        whole = split_examples[number]
        ledgers[number] = Ledger(split=dataclasses.replace(count, examples=whole), extra_pieces=count.examples - whole)
    return ledgers
