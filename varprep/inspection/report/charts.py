"""The charts of lengths, and of fill, balance and mixture along a dataset."""

import math

import numpy as np
from numpy.typing import NDArray

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.inspection.lengths import Lengths
from varprep.inspection.report.drawing import HALF_PAGE, Chart, Label, Shape, brief, count_ticks, even_edges, round_step
from varprep.model.manifest import Manifest

_BARS = 56
_POINTS = 200


def histogram(lengths: Lengths, width: int | None) -> Chart:
    """A histogram of lengths on a logarithmic axis, with a line at `width`."""
    chart, bins = Chart(), lengths.bins(_BARS)
    first = math.floor(math.log2(min(bins[0][0], width or math.inf) - 0.5))
    last = math.ceil(math.log2(max(bins[-1][1], width or 0) + 0.5))
    tallest = max(count for _, _, count in bins)
    step = max(int(round_step(tallest, 4)), 1)
    top = -(-tallest // step) * step

    def place(length: float) -> float:
        return (math.log2(length) - first) / (last - first)

    chart.upward((count / top, brief(count)) for count in range(0, top + 1, step))
    chart.across((place(2**power), f"{2**power:,}") for power in range(last, max(first, 0) - 1, (first - last) // 8))
    for low, high, count in bins:
        if count:
            style = "over" if width and low > width else "s0"
            outline = chart.box(place(low - 0.5), place(high + 0.5), 0, max(count / top, 0.008), 1)
            chart.shapes.append(Shape(style, outline, f"{low:,} to {high:,} tokens: {words.counted(count, 'example')}"))
    if width:
        chart.shapes.append(Shape("limit", chart.line([place(width + 0.5)] * 2, [0, 1])))
        chart.labels.append(Label(chart.x(place(width)), chart.y(1) - 5, "row width", "middle"))
    return chart


def fill(shares: NDArray[np.float64], width: int) -> Chart:
    """A chart of how full the steps are or, before `repeat-epochs`, the rows."""
    step = round_step(lack := max(100 - shares.min(), 1), 5)
    return _series(shares, 100 - step * np.arange(math.ceil(lack / step) + 1)[::-1], "{:g}%", width)


def balance(ratios: NDArray[np.float64]) -> Chart:
    step = round_step(excess := max(ratios.max() - 1, 0.04), 4)
    return _series(ratios, 1 + step * np.arange(math.ceil(excess / step) + 1), "{:.2f}", HALF_PAGE)


def _series(values: NDArray[np.float64], ticks: NDArray[np.float64], label: str, width: int) -> Chart:
    """The mean of each stretch of values, over a band from its least to its greatest."""
    chart, edges = Chart(width, 170), even_edges(len(values), _POINTS)
    chart.upward((index / (len(ticks) - 1), label.format(tick)) for index, tick in enumerate(ticks))
    chart.across(count_ticks(len(values)))
    least, greatest, sums = (reduce.reduceat(values, edges[:-1]) for reduce in (np.minimum, np.maximum, np.add))
    least, greatest, means = (np.array([least, greatest, sums / np.diff(edges)]) - ticks[0]) / (ticks[-1] - ticks[0])
    xs = _middles(edges)
    chart.shapes.append(Shape("band", chart.band(xs, _to_the_ends(least), _to_the_ends(greatest))))
    chart.shapes.append(Shape("line", chart.line(xs, _to_the_ends(means))))
    return chart


def mixture(tokens: NDArray[np.float64], edges: Ints, manifest: Manifest) -> Chart:
    """Each colour's share of the tokens, in each stretch of steps, rows or examples."""
    tops = np.cumsum(tokens, axis=1)
    chart, below = Chart(height=190), np.zeros(len(edges) + 1)
    chart.upward((percent / 100, f"{percent}%") for percent in range(0, 101, 25))
    chart.across(count_ticks(int(edges[-1])))
    for index, top in enumerate(map(_to_the_ends, tops.T / tops[:, -1])):
        chart.shapes.append(Shape(f"s{index} area", chart.band(_middles(edges), below, top)))
        below = top
    for phase in manifest.phases[1:]:
        chart.shapes.append(Shape("limit", chart.line([phase.first_step / edges[-1]] * 2, [0, 1])))
    return chart


def _middles(edges: Ints) -> NDArray[np.float64]:
    return np.concatenate([[0], (edges[:-1] + edges[1:]) / (2 * edges[-1]), [1]])


def _to_the_ends(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.pad(values, 1, mode="edge")
