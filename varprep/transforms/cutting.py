"""Cuts and splits, carried out on the table of pieces. No token moves."""

from collections.abc import Iterator

import numpy as np

from varprep.base import arrow, large
from varprep.base.arrays import Bools, Ints, ramps, run_sums, starts_of, take_spans
from varprep.model import sequences
from varprep.model.contents import GATHER_TOKENS, stretches
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest
from varprep.model.pieces import TURNS, Pieces
from varprep.model.tokens import Tokens, scaled_down
from varprep.plan.overflow import Cuts, Parts, last_within


def divide(pieces: Pieces, parts: Parts) -> tuple[Pieces, Ledger]:
    """The pieces that `parts` makes of text."""
    if len(parts.parent) == len(pieces):
        return pieces, Ledger()
    chunks = large.each(parts.parent, parts.position, parts.length)
    divided = Pieces.join(_parts_of(pieces, Parts(*chunk)) for chunk in chunks)
    were_split = large.compute(lambda count: count > 1, large.bincount(parts.parent, len(pieces)))
    before, after = pieces.counts(), divided.counts()
    changes = {
        source: Ledger(split=count, extra_pieces=after[source].examples - before[source].examples)
        for source, count in pieces.counts(were_split).items()
    }
    return divided, Ledger.of_sources(changes)


def _parts_of(pieces: Pieces, parts: Parts) -> Pieces:
    whole, later = pieces.take(parts.parent), parts.position > 0
    divided = whole.replace(
        length=parts.length,
        trained=np.where(parts.length < whole.length, parts.length - 1, whole.trained),
        offset=np.where(later, whole.offset + parts.position - whole.head, whole.offset),
        start=np.where(later, whole.start + whole.skip + parts.position, whole.start),
    )
    if whole.skip.any():
        divided = divided.replace(skip=np.where(later, 0, whole.skip))
    if whole.head.any():
        divided = divided.replace(head=np.where(later, 0, whole.head))
    return divided


def leading_bos(pieces: Pieces, tokens: Tokens, manifest: Manifest) -> Ints:
    """1 for each piece that begins with its example's BOS."""
    first = tokens.gather(pieces.start + np.where(pieces.head, 0, pieces.skip), np.ones(len(pieces), np.int64)).ids
    bos: Ints = (pieces.head > 0) | ((pieces.offset == 0) & (first == manifest.tokenizer.bos_id))
    return bos.astype(np.int32)


def past_bos(pieces: Pieces, cuts: Cuts, bos: Ints, tokens: Tokens, manifest: Manifest) -> Cuts:
    """One token more from the front where the kept BOS would meet another: in some templates it opens every turn."""
    place = bos + cuts.front
    may_go = np.flatnonzero(
        (bos > 0) & (cuts.front > 0) & (place < np.where(pieces.plain, pieces.length, pieces.prompt) - 1)
    )
    following = tokens.gather((pieces.start + pieces.skip + place)[may_go], np.ones(len(may_go), np.int64)).ids
    front = np.array(cuts.front)
    front[may_go] += following == manifest.tokenizer.bos_id
    return Cuts(front, cuts.back, cuts.tail)


def cut(pieces: Pieces, cuts: Cuts, bos: Ints | int, tokens: Tokens, manifest: Manifest) -> Pieces:
    """The pieces after these cuts, with their trained tokens counted and their last answer found again."""
    head = np.where(cuts.front > 0, bos, pieces.head)
    length, tail = pieces.length - cuts.front - cuts.back - cuts.tail, pieces.tail - cuts.tail
    head = np.minimum(head, length)
    shorter = pieces.replace(
        length=length,
        head=head,
        offset=pieces.offset + cuts.front + head - pieces.head,
        skip=pieces.skip + cuts.front,
        tail=tail,
        tail_skip=np.where(tail > 0, pieces.tail_skip + cuts.back, 0),
        prompt=np.where(pieces.plain, 0, np.clip(pieces.prompt - cuts.front, head, length - tail)),
    )
    return with_last_answer(shorter, tokens, manifest).replace(trained=_trained(shorter, tokens, manifest))


def turn_ends(pieces: Pieces) -> tuple[Ints, Ints]:
    """Where each assistant turn ends, counted from the start of its piece, and how many entries each piece has."""
    listed, counts = _turns(pieces)
    ends = listed - np.repeat(pieces.offset, counts)
    return np.where(ends > 0, ends + np.repeat(pieces.head, counts), 0), counts


def _turns(pieces: Pieces) -> tuple[Ints, Ints]:
    assert pieces.extras is not None
    return arrow.lists(arrow.fresh(pieces.extras[TURNS]))


def with_last_answer(pieces: Pieces, tokens: Tokens, manifest: Manifest) -> Pieces:
    """Where a cut removed a chat's last answer, `prompt` becomes the start of the last answer that remains."""
    if manifest.is_preference:
        return pieces
    prompt = np.array(pieces.prompt)
    for chosen, some, mask in _masks(pieces, pieces.prompt == pieces.length, tokens):
        places = ramps(some.length)
        last_trained = last_within(places * mask, some.length, some.length)
        run_start = last_within((places + 1) * ~mask, some.length, last_trained)
        by_labels = np.maximum(run_start, last_within(*turn_ends(some), last_trained))
        # Where `TURNS` lists the answers' starts, they count instead.
        listed, counts = _turns(some)
        shift = some.offset - some.head
        start = last_within(-listed, counts, some.length + shift - 1)
        by_list = np.where(start > 0, start - shift, some.length)
        prompt[chosen] = np.maximum(np.where(run_sums(listed < 0, counts), by_list, by_labels), some.head)
    return pieces.replace(prompt=prompt)


def _masks(pieces: Pieces, wanted: Bools | bool, tokens: Tokens) -> Iterator[tuple[Ints, Pieces, Bools]]:
    """The wanted pieces that are not plain text, a batch at a time: their indexes, themselves and their masks."""
    masked = np.flatnonzero(wanted & (pieces.plain == 0) & (pieces.length > 0))
    masked = masked[np.argsort(pieces.start[masked], kind="stable")]  # a cold disk is read from front to back
    for low, high in stretches(pieces.length[masked], scaled_down(GATHER_TOKENS // 8, tokens.channels)):
        some = pieces.take(masked[low:high])
        mask = tokens.gather(*some.spans()).mask
        assert mask is not None
        yield masked[low:high], some, mask


def _trained(pieces: Pieces, tokens: Tokens, manifest: Manifest) -> Ints:
    trained: Ints = np.maximum(pieces.length - 1, 0)
    for chosen, some, mask in _masks(pieces, True, tokens):
        if manifest.is_preference:  # a pair that has lost all the trained tokens of one side has no loss at all
            by_side = sequences.trained_by_side(some, mask)[:, : manifest.examples.sides]
            trained[chosen] = np.where(by_side.all(axis=1), by_side.sum(axis=1), 0)
        else:
            trained[chosen] = run_sums(mask, some.length) - mask[starts_of(some.length)]
    return trained


def untrained(pieces: Pieces, manifest: Manifest) -> Bools:
    """The pieces whose loss would be NaN: they, or one of their sides, have no trained token."""
    if manifest.kind != "pairs":
        none: Bools = pieces.trained <= 0
        return none
    shorter_answer = np.minimum(pieces.tail, pieces.length - pieces.prompt - pieces.tail)
    either: Bools = (shorter_answer <= (pieces.prompt == 0)) | (pieces.trained <= 0)
    return either


def equal_sides(pieces: Pieces, tokens: Tokens) -> Bools:
    """The pairs whose two answers are the same tokens, and so teach nothing."""
    equal = np.zeros(len(pieces), bool)
    alike = np.flatnonzero((2 * pieces.tail == pieces.length - pieces.prompt) & (pieces.tail > 0))
    for low, high in stretches(pieces.length[alike], GATHER_TOKENS):
        some = pieces.take(alike[low:high])
        ids, chosen = tokens.gather(*some.spans()).ids, starts_of(some.length) + some.prompt
        differ = take_spans(ids, chosen, some.tail) != take_spans(ids, chosen + some.tail, some.tail)
        equal[alike[low:high]] = run_sums(differ, some.tail) == 0
    return equal
