"""`best` and its bounds against exact answers."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varprep.plan.packing import pack_best, pack_ordered
from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.histogram import Histogram
from varprep.plan.packing.pricing import dearest_rows
from varprep.plan.packing.relaxation import relax
from varprep.plan.packing.search import search
from varprep.plan.packing.search_budget import SearchBudget


def fewest_rows(lengths, width, limit):
    """The optimum, by trying every way to give each piece a row."""
    lengths = sorted(lengths, reverse=True)
    states = {()}
    for length in lengths:
        states = {
            tuple(sorted((*rows[:place], (tokens + length, pieces + 1), *rows[place + 1 :])))
            for rows in states
            for place, (tokens, pieces) in enumerate((*rows, (0, 0)))
            if tokens + length <= width and pieces != limit
        }
    return min(map(len, states))


@st.composite
def small_problems(draw):
    """Lengths of a sixth to a half of the width are where greedy packers go wrong."""
    width = draw(st.integers(6, 60))
    length = draw(st.sampled_from([st.integers(1, width), st.integers(width // 6, width // 2 + 1)]))
    return draw(st.lists(length, min_size=5, max_size=10)), width, draw(st.none() | st.integers(1, 4))


@settings(max_examples=200)
@given(problem=small_problems())
def test_small_cases_take_the_optimum_and_no_bound_is_above_it(problem):
    lengths, width, limit = problem
    optimum = fewest_rows(lengths, width, limit)
    packing = pack_best(np.array(lengths), width, max_per_row=limit, seed=0)
    assert len(packing.rows) == packing.bound == optimum
    assert packing.rows.sums(np.array(lengths)).max() <= width
    assert pack_ordered(np.array(lengths), width, max_per_row=limit).bound <= optimum


@given(problem=small_problems())
def test_the_linear_program_proves_no_more_than_the_optimum(problem):
    lengths, width, limit = problem
    histogram = Histogram.of(np.array(lengths), width, limit)
    assert 1 <= relax(histogram, best_fit(histogram), 0, SearchBudget(10**6)).bound <= fewest_rows(*problem)


def test_a_handful_that_defeats_the_greedy_packers_takes_the_optimum():
    lengths = [41, 44, 79, 78, 61, 85, 39, 48, 86, 80]
    assert len(pack_best(np.array(lengths), 171, max_per_row=None, seed=0).rows) == fewest_rows(lengths, 171, None) == 4


@pytest.mark.parametrize("work", [0, 40, 300, 20_000, 40_000, 700_000])
@pytest.mark.parametrize("limit", [None, 3])
def test_wherever_the_budget_ends_every_piece_has_a_place_and_the_bound_holds(work, limit):
    # Rows cut into three, so the optimum is known.
    first, second = np.random.default_rng(0).integers(30, 45, (2, 500))
    lengths = np.concatenate([first, second, 120 - first - second])
    patterns, bound = search(Histogram.of(lengths, 120, limit), SearchBudget(work))
    places = [length for rows, runs in patterns for length, copies in runs for _ in range(rows * copies)]
    assert sorted(places) == sorted(lengths)
    assert all(sum(length * copies for length, copies in runs) <= 120 for _, runs in patterns)
    assert bound == 500


@given(
    prices=st.dictionaries(st.integers(2, 16), st.integers(0, 50), min_size=1, max_size=5),
    limit=st.none() | st.integers(1, 5),
)
def test_pricing_finds_the_dearest_row_on_which_the_bound_rests(prices, limit):
    histogram = Histogram.of(np.array(list(prices)), 16, limit)
    rows = [row for size in range(1, (limit or 8) + 1) for row in combinations_with_replacement(prices, size)]
    expected = max(sum(prices[length] for length in row) for row in rows if sum(row) <= 16)
    in_order = np.array([prices[length] for length in sorted(prices)])
    dearest, columns = dearest_rows(histogram, in_order, above=expected - 1)
    assert dearest == expected
    assert {sum(in_order[kind] * copies for kind, copies in column) for column in columns} == {expected}
