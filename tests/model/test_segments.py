"""Segments against a plain oracle, in which each token knows its place, its role and the token before it."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from varprep.base.arrays import span_indexes
from varprep.model.pieces import Pieces
from varprep.model.segments import Role, Segments

STRIDE = 100  # an example's tokens are stored from a multiple of this on


@st.composite
def trees(draw):
    """A list of (length, role, parent), depth first."""
    segments, path = [], []
    for index in range(draw(st.integers(1, 6))):
        if index and draw(st.booleans()):
            del path[draw(st.integers(0, len(path))) :]
        segments.append((draw(st.integers(1, 4)), draw(st.sampled_from(Role)), index - (path[-1] if path else -1)))
        path.append(index)
    return segments


def pieces_of(examples):
    length, role, parent = (np.array(column) for column in zip(*(s for tree in examples for s in tree), strict=True))
    lengths = np.array([sum(s[0] for s in tree) for tree in examples])
    segments = Segments.of(np.array([len(tree) for tree in examples]), length, role=role, parent=parent)
    return Pieces.of(lengths, start=STRIDE * np.arange(len(examples))).with_segments(segments)


def paths_of(tree, first):
    """For each token, the addresses from the root down to it."""
    paths, ends = [], []
    for index, (length, _, parent) in enumerate(tree):
        path = ends[index - parent] if parent <= index else []
        for _ in range(length):
            path = [*path, first + len(paths)]
            paths.append(path)
        ends.append(path)
    return paths


def leaves(paths):
    inner = {token for path in paths for token in path[:-1]}
    return [path for path in paths if path[-1] not in inner]


def sequences_of(pieces):
    addresses, sequences = span_indexes(*pieces.spans()), pieces.sequences
    flat = addresses[span_indexes(*sequences.spans())]
    return [part.tolist() for part in np.split(flat, np.cumsum(sequences.lengths)[:-1]) if len(part)]


CUTS = st.lists(st.lists(st.integers(0, 14), min_size=4, max_size=4).map(sorted), max_size=2)


@given(examples=st.lists(trees(), min_size=1, max_size=4), cuts=CUTS)
def test_a_cut_keeps_each_token_with_its_role_its_place_and_its_ancestors(examples, cuts):
    pieces = pieces_of(examples)
    paths = [paths_of(tree, STRIDE * number) for number, tree in enumerate(examples)]
    for a, b, c, d in cuts:
        pieces = pieces.keep((a, b), (c, d))
        paths = [own[a:b] + own[c:d] for own in paths]
    held = [path[-1] for own in paths for path in own]
    due = [leaf for own in paths for leaf in leaves([[token for token in path if token in held] for path in own])]
    roles = [[role for length, role, _ in tree for _ in range(length)] for tree in examples]

    segments = pieces.segments
    assert segments.per_token(segments.role).tolist() == [roles[token // STRIDE][token % STRIDE] for token in held]
    places = span_indexes(segments.repeated(pieces.offset) + segments.offsets, segments.length)
    assert places.tolist() == [token % STRIDE for token in held]
    last = np.array([len(pieces) - 1])
    for same in (
        pieces,
        pieces.without_roles(),
        pickle.loads(pickle.dumps(pieces)),
        Pieces.join([pieces[:1], pieces[1:]]),
        pieces_of(examples).patch(np.arange(len(pieces)), pieces),
        pieces.patch(last, pieces.take(last).with_own_segments()),
    ):
        assert span_indexes(*same.spans()).tolist() == held
        assert sequences_of(same) == due


def test_a_pair_holds_its_prompt_once_and_keeps_a_blank_answer_as_a_side():
    lengths, one = np.array([5, 4, 3, 6]), np.ones(4, int)
    sides = Segments.around_answers(lengths, one, np.full(4, 3), lengths)
    pairs = Pieces.of(np.array([6, 6])).with_segments(sides.forked(2, np.array([3, 3])))
    assert pairs.sequences.lengths.tolist() == [5, 4, 3, 6]
    assert pairs.without_roles().sequences.lengths.tolist() == [5, 4, 3, 6]
    assert pairs.longest_sequence.tolist() == [5, 6]
    assert pairs[:1].segments.role.tolist() == [Role.PROMPT, Role.ANSWER, Role.STOP, Role.STOP]
