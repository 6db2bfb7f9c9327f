"""The promises that all strategies share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.plan.packing import ORDERED_REACH, assign_rows, by_longest, pack_best, pack_ordered


def rows_of(rows):
    return [row.tolist() for row in np.split(rows.order, rows.ends[:-1])] if len(rows) else []


def best(lengths, width, limit, seed):
    return rows_of(pack_best(lengths, width, max_per_row=limit, seed=seed).rows)


def ordered(lengths, width, limit, seed):
    return rows_of(pack_ordered(lengths, width, max_per_row=limit).rows)


def assigned(lengths, width, limit, seed):
    numbers = assign_rows(lengths, width, max_per_row=limit, seed=seed)
    assert numbers.min(initial=0) == 0
    return [np.flatnonzero(numbers == row).tolist() for row in range(numbers.max(initial=-1) + 1)]


PACKERS = [best, ordered, assigned]


@st.composite
def problems(draw):
    """Lengths from a stretch of the width, a width, and a limit on the pieces in a row."""
    width = draw(st.integers(1, 100) | st.sampled_from([255, 256, 65_535, 65_536, 131_072, 2**24, 2**31 - 1]))
    low, high = sorted(max(width * draw(st.integers(0, 12)) // 12, 1) for _ in range(2))
    runs = draw(st.lists(st.tuples(st.integers(low, high), st.integers(1, 12)), max_size=20))
    lengths = np.array([length for length, copies in runs for _ in range(copies)], np.int64)
    lengths = np.random.default_rng(draw(st.integers(0, 9))).permutation(lengths)
    return (
        lengths.astype(draw(st.sampled_from([np.min_scalar_type(width), np.int32, np.int64, np.uint64]))),
        width,
        draw(st.none() | st.integers(1, 6)),
    )


def check(rows, lengths, width, limit):
    sizes = lengths.tolist()
    assert sorted(piece for row in rows for piece in row) == list(range(len(sizes)))
    assert all(1 <= len(row) <= (limit or width) for row in rows)
    assert all(sum(sizes[piece] for piece in row) <= width for row in rows)


def best_fit_decreasing(lengths, width, limit):
    """The textbook's, one piece at a time."""
    rows = []
    for length in sorted(lengths.tolist(), reverse=True):
        fitting = [row for row in rows if row[0] >= length and row[1] != limit]
        if not fitting:
            rows.append([width, 0])
        row = min(fitting or rows[-1:])
        row[:] = row[0] - length, row[1] + 1
    return len(rows)


@pytest.mark.parametrize("packer", PACKERS)
@given(problem=problems(), seed=st.integers())
def test_every_piece_lands_in_exactly_one_row_that_is_neither_empty_nor_overfull(packer, problem, seed):
    check(packer(*problem, seed), *problem)


@pytest.mark.parametrize("packer", PACKERS)
@given(problem=problems(), seed=st.integers())
def test_the_same_seed_gives_the_same_plan_and_the_lengths_are_left_alone(packer, problem, seed):
    lengths, width, limit = problem
    lengths.flags.writeable = False
    assert packer(lengths, width, limit, seed) == packer(lengths.astype(np.int64), width, limit, seed)


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize(
    ("length", "count", "width", "limit", "expected"),
    [
        (1, 70_000, 2048, None, 35),
        (1, 100, 1, None, 100),
        (1, 1001, 2048, 2, 501),
        (7, 1000, 2048, 1, 1000),
        (683, 1001, 2048, None, 501),
        (2048, 300, 2048, None, 300),
        (3, 50_000, 2**24, None, 1),
    ],
)
def test_one_length_takes_the_rows_that_arithmetic_gives(packer, length, count, width, limit, expected):
    lengths = np.full(count, length)
    rows = packer(lengths, width, limit, 0)
    check(rows, lengths, width, limit)
    assert len(rows) == expected


@given(problem=problems())
def test_best_never_takes_more_rows_than_best_fit_decreasing(problem):
    assert len(best(*problem, 0)) <= best_fit_decreasing(*problem)


@given(problem=problems(), seed=st.integers())
def test_assign_rows_gives_the_rows_of_best(problem, seed):
    assert assigned(*problem, seed) == best(*problem, seed)


@given(problem=problems())
def test_ordered_moves_no_piece_beyond_its_reach(problem):
    order = [piece for row in ordered(*problem, 0) for piece in row]
    assert all(abs(piece - place) <= ORDERED_REACH for place, piece in enumerate(order))


def test_ordered_lets_a_long_piece_wait_for_its_reach_and_no_longer():
    rows = ordered(np.array([1, 1000] + [1] * 100), 1000, None, 0)
    assert rows[:2] == [[0, *range(2, ORDERED_REACH + 2)], [1]]


@given(problem=problems(), descending=st.booleans())
def test_by_longest_is_a_stable_sort_of_whole_rows(problem, descending):
    lengths, width, limit = problem
    rows = pack_ordered(lengths, width, max_per_row=limit).rows
    expected = sorted(rows_of(rows), key=lambda row: max(lengths[row]), reverse=descending)
    assert rows_of(by_longest(rows, lengths, descending=descending)) == expected
