"""Marked texts as examples with labels: supervised ones, pairs and unpaired preferences."""

import numpy as np

from varprep.base.arrays import IGNORE, Ints, common_prefix_lengths, span_indexes, starts_of, take_spans, total
from varprep.encode.encoded import Encoded
from varprep.encode.marked import Marked
from varprep.model.channels import WEIGHTS
from varprep.model.segments import Role, Segments


def supervised_examples(marked: Marked, *, train_all: bool) -> Encoded:
    """The trained turns are labelled. With `train_all`, so is everything between the turns."""
    offsets = np.repeat(starts_of(marked.lengths), marked.turn_counts)
    apart = marked.trained != train_all
    labels = _labels(marked.ids, (marked.starts + offsets)[apart], (marked.ends + offsets)[apart], inside=not train_all)
    if train_all and marked.images is not None:
        segments = _segments(marked)
        labels[segments.per_token(segments.image != 0)] = IGNORE
    prompt = marked.starts[marked.trained_turns()[1]]
    channels = {}
    if len(scaled := np.flatnonzero(marked.trained & (marked.weights != 1))):
        weights = channels[WEIGHTS.name] = np.ones(len(labels), WEIGHTS.dtype)
        sizes = (marked.ends - marked.starts)[scaled]
        weights[span_indexes((marked.starts + offsets)[scaled], sizes)] = np.repeat(marked.weights[scaled], sizes)
    return Encoded(marked.ids, marked.lengths, marked.owners, labels, prompt, _segments(marked), channels=channels)


def repeated_tokens(marked: Marked) -> int:
    """The tokens with which a record's later examples begin just as the one before them does."""
    later = np.flatnonzero(marked.owners[1:] == marked.owners[:-1]) + 1
    if not len(later):
        return 0
    starts = starts_of(marked.lengths)
    limits = np.minimum(marked.lengths[later], marked.lengths[later - 1])
    return total(common_prefix_lengths(marked.ids, starts[later], starts[later - 1], limits))


def unpaired_examples(marked: Marked) -> Encoded:
    prompt = marked.starts[marked.trained_turns()[0]]
    return Encoded(marked.ids, marked.lengths, marked.owners, _answer_labels(marked), prompt, _segments(marked))


def pairs(marked: Marked, *, is_chat: bool) -> Encoded:
    """Both sides share the ids before either answer starts, up to the first one on which they differ.

    In a chat, only the assistant's turns are trained. Plain text has no turns, so all that the sides don't share is.
    """
    starts, answers = starts_of(marked.lengths), marked.starts[marked.trained_turns()[0]]
    prompt = common_prefix_lengths(marked.ids, starts[0::2], starts[1::2], np.minimum(answers[0::2], answers[1::2]))
    if not is_chat:
        marked = marked.with_answers(np.repeat(prompt, 2), marked.ends)
    skipped = np.zeros_like(starts)
    skipped[1::2] = prompt
    stored = starts + skipped, marked.lengths - skipped
    ids, labels = take_spans(marked.ids, *stored), take_spans(_answer_labels(marked), *stored)
    lengths = marked.lengths[0::2] + marked.lengths[1::2] - prompt
    return Encoded(ids, lengths, marked.owners[0::2], labels, prompt, _segments(marked).forked(2, prompt))


def _segments(marked: Marked) -> Segments:
    """A token that straddles two parts belongs to the later one, or to an answer."""
    parts = marked.parts
    shift = np.repeat(starts_of(marked.lengths), parts.counts)[:, None]
    lowered = np.minimum.accumulate((parts.spans + shift).ravel()[::-1])[::-1].reshape(-1, 2) - shift
    starts, ends = np.where(parts.is_answer[:, None], parts.spans, lowered).T
    segments = Segments.around_answers(marked.lengths, parts.counts, starts, ends, parts.roles, Role.TEMPLATE)
    if marked.images is None:
        return segments
    images = np.zeros(len(segments), np.int64)
    images[segments.role == Role.IMAGE] = marked.images
    return segments.replace(image=images)


def _answer_labels(marked: Marked) -> Ints:
    """The labels of the trained turns. Nothing predicts a text's first token, so that has none."""
    firsts = starts_of(marked.lengths)
    offsets = np.repeat(firsts, marked.turn_counts)
    starts, ends = (marked.starts + offsets)[marked.trained], (marked.ends + offsets)[marked.trained]
    labels = _labels(marked.ids, starts, ends, inside=True)
    labels[firsts] = IGNORE
    return labels


def _labels(ids: Ints, starts: Ints, ends: Ints, *, inside: bool) -> Ints:
    """`ids` with only the inside of some spans trained, or only the outside."""
    edges = np.concatenate([[0], np.stack([starts, ends], axis=1).ravel(), [len(ids)]])
    runs = np.diff(np.maximum.accumulate(edges))  # two spans may share a token
    is_trained = np.repeat(np.arange(len(runs)) % 2 == inside, runs)
    return np.where(is_trained, ids, np.int32(IGNORE))
