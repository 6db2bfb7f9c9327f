"""The search for the fewest rows: cheap methods first, until one meets the lower bound or the budget ends."""

from collections.abc import Iterator

from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.bound import lower_bound
from varprep.plan.packing.exact_fill import exact_fill
from varprep.plan.packing.exhaustive import HANDFUL, fit_into
from varprep.plan.packing.histogram import Histogram, Pattern, row_count
from varprep.plan.packing.relaxation import Relaxation, affordable, relax
from varprep.plan.packing.search_budget import SearchBudget
from varprep.plan.packing.stock import LONGEST

_CROWDS = (16, 64)
"""Pieces a row from which the shortest are shared out. The more there are, the more rarely that costs a row."""


def search(histogram: Histogram, budget: SearchBudget) -> tuple[list[Pattern], int]:
    """Patterns that hold every piece once, in no more rows than best-fit-decreasing, and a lower bound."""
    if min(histogram.most, histogram.width // int(histogram.lengths[0])) <= 2:
        # Best-fit gives a partner to as many pieces over half the width as can have one, and any two others fit.
        patterns = best_fit(histogram)
        return patterns, row_count(patterns)
    bound = lower_bound(histogram)
    tried = []
    for patterns in _greedy(histogram, budget):
        if row_count(patterns) == bound:
            return patterns, bound
        tried.append(patterns)
    best = min(tried, key=row_count)
    if histogram.counts.sum() <= HANDFUL:
        while fewer := fit_into(histogram, row_count(best) - 1):
            best = fewer
        return best, row_count(best)
    if not affordable(histogram, budget):
        return best, bound
    relaxation = relax(histogram, best, bound, budget)
    if relaxation.bound < row_count(best) and relaxation.uses:
        rounded, rest = _round_down(histogram, relaxation)
        if len(rest.lengths):
            rounded += search(rest, budget)[0]
        best = min(best, rounded, key=row_count)
    return best, relaxation.bound


def _greedy(histogram: Histogram, budget: SearchBudget) -> Iterator[list[Pattern]]:
    """Packings that are quick to find. Those with the fewest pieces in a row come first."""
    for share_from in dict.fromkeys([*(min(crowd, histogram.most) for crowd in _CROWDS), None]):
        if budget.left <= 0 or histogram.lengths[-1] > LONGEST:
            break
        yield (patterns := exact_fill(histogram, budget, share_from=share_from))
        # If no row grew that crowded, the next try would find the same.
        if share_from and all(pattern.pieces < share_from for pattern in patterns):
            break
    yield best_fit(histogram)


def _round_down(histogram: Histogram, relaxation: Relaxation) -> tuple[list[Pattern], Histogram]:
    """The whole uses of each pattern, at least one row in all, and the pieces that they leave."""
    lengths, left = histogram.lengths.tolist(), histogram.counts.copy()
    patterns: list[Pattern] = []
    for use, column in relaxation.uses:
        rows = max(int(use + 1e-6), 0 if patterns else 1)
        # The program may give a length more places than it has pieces. Those places stay empty.
        while rows and (column := tuple((kind, min(copies, int(left[kind]))) for kind, copies in column if left[kind])):
            alike = min(rows, *(int(left[kind]) // copies for kind, copies in column))
            for kind, copies in column:
                left[kind] -= alike * copies
            patterns.append(Pattern(alike, [(lengths[kind], copies) for kind, copies in column]))
            rows -= alike
    return patterns, histogram.holding(left)
