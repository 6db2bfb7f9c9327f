"""Gilmore and Gomory's linear program, in which a pattern may be used a fractional number of times."""

import math

import numpy as np

from varprep.base.frozen import frozen
from varprep.plan.packing.histogram import Histogram, Pattern, row_count
from varprep.plan.packing.pricing import Column, dearest_rows, pricing_cost
from varprep.plan.packing.search_budget import SearchBudget

_ROW_PRICE = 1 << 40
_TOLERANCE = 1e-6
_FEWEST_ROUNDS = 8
_SOLVER_OPTIONS = {"output_flag": False, "presolve": "off", "solver": "simplex", "simplex_strategy": 4}
"""Strategy 4 is the primal simplex, whose last answer stays feasible when columns are added."""


@frozen
class Relaxation:
    uses: list[tuple[float, Column]]
    """How often each pattern is used, the most used first. Together they have a place for every piece, or more."""
    bound: int


def affordable(histogram: Histogram, budget: SearchBudget) -> bool:
    """Whether the budget lasts for enough rounds to be of use."""
    kinds = len(histogram.lengths)
    return _FEWEST_ROUNDS * (pricing_cost(histogram) + kinds * _pivot_cost(kinds)) <= budget.left


def relax(histogram: Histogram, start: list[Pattern], bound: int, budget: SearchBudget) -> Relaxation:
    """Solve by column generation, from a packing and a known bound, as far as the budget goes.

    The new bound does not rest on the solver. For any prices, the pieces' total price over the price of the dearest
    row is a lower bound (Farley, 1990), and both are worked out in integers.
    """
    import highspy

    kinds, counts, rows = len(histogram.lengths), histogram.counts.tolist(), row_count(start)
    kind_of = {length: kind for kind, length in enumerate(histogram.lengths.tolist())}
    solver = highspy.Highs()
    for option, value in _SOLVER_OPTIONS.items():
        solver.setOptionValue(option, value)
    solver.addRows(kinds, histogram.counts.astype(float), np.full(kinds, np.inf), 0, [], [], [])
    columns: dict[Column, None] = {}
    offered = [tuple(sorted((kind_of[length], copies) for length, copies in pattern.runs)) for pattern in start]
    uses: list[tuple[float, Column]] = []
    while budget.left > 0 and (new := [column for column in dict.fromkeys(offered) if column not in columns]):
        columns.update(dict.fromkeys(new))
        entries = np.array([run for column in new for run in column])
        sizes = np.array([len(column) for column in new])
        ones = np.ones(len(new))
        starts = np.cumsum(sizes) - sizes
        solver.addCols(len(new), ones, 0 * ones, np.inf * ones, len(entries), starts, entries[:, 0], entries[:, 1])
        solver.setOptionValue("simplex_iteration_limit", 1 + budget.left // _pivot_cost(kinds))
        solver.run()
        budget.left -= solver.getInfo().simplex_iteration_count * _pivot_cost(kinds) + pricing_cost(histogram)
        if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            break
        solution = solver.getSolution()
        uses = [(use, column) for use, column in zip(solution.col_value, columns, strict=True) if use > _TOLERANCE]
        if math.ceil(solver.getObjectiveValue() - _TOLERANCE) <= bound:
            break
        # A price is at most 2**40, and a row has fewer than 2**23 pieces at any affordable width: no overflow.
        prices = (np.clip(solution.row_dual, 0, 1) * _ROW_PRICE).astype(np.int64)
        dearest, offered = dearest_rows(histogram, prices, above=_ROW_PRICE + (_ROW_PRICE >> 24))
        price = sum(each * count for each, count in zip(prices.tolist(), counts, strict=True))
        bound = max(bound, -(-price // dearest))
        if bound == rows:
            break
    return Relaxation(sorted(uses, reverse=True), bound)


def _pivot_cost(kinds: int) -> int:
    return 10 + kinds // 8
