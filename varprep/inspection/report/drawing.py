"""What a chart is made of. It holds numbers and plain text; the page's template makes the markup."""

import math
from collections.abc import Iterable
from dataclasses import field
from typing import Any

import numpy as np

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen

LEFT, TOP, RIGHT, BOTTOM = 56, 16, 20, 26
"""The margins around the plot."""
HALF_PAGE, WHOLE_PAGE = 530, 1120


@frozen
class Shape:
    style: str
    outline: str
    """SVG path data."""
    tip: str = ""


@frozen
class Label:
    x: float
    y: float
    text: str
    anchor: str


@frozen
class Chart:
    """Places in the plot are fractions, from its lower left corner."""

    width: int = HALF_PAGE
    height: int = 220
    shapes: list[Shape] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def x(self, fraction: Any) -> Any:
        return LEFT + fraction * (self.width - LEFT - RIGHT)

    def y(self, fraction: Any) -> Any:
        return TOP + (1 - fraction) * (self.height - TOP - BOTTOM)

    def box(self, left: float, right: float, low: float, high: float, gap: float = 0) -> str:
        """`gap` is left free on the right, as far as the box can spare it."""
        start, stop = self.x(left), self.x(right)
        stop -= min(gap, (stop - start) / 3)
        return f"M{start:.1f} {self.y(low):.1f}H{stop:.1f}V{self.y(high):.1f}H{start:.1f}z"

    def line(self, xs: Any, ys: Any) -> str:
        return "M" + " ".join(f"{self.x(x):.1f} {self.y(y):.1f}" for x, y in zip(xs, ys, strict=True))

    def band(self, xs: Any, lows: Any, highs: Any) -> str:
        return self.line([*xs, *xs[::-1]], [*highs, *lows[::-1]]) + "z"

    def across(self, ticks: Iterable[tuple[float, str]]) -> None:
        for x, text in ticks:
            self.shapes.append(Shape("tick", f"M{self.x(x):.1f} {self.y(0):.1f}v4"))
            self.labels.append(Label(self.x(x), self.y(0) + 17, text, "middle"))

    def upward(self, ticks: Iterable[tuple[float, str]]) -> None:
        for y, text in ticks:
            self.shapes.append(Shape("grid", self.line([0, 1], [y, y])))
            self.labels.append(Label(LEFT - 7, self.y(y) + 4, text, "end"))


def round_step(span: float, most: int) -> float:
    """The least of 1, 2 or 5 times a power of ten that covers `span` in `most` steps."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * most >= span * (1 - 1e-9))


def count_ticks(count: int, most: int = 5) -> list[tuple[float, str]]:
    return [(value / count, brief(value)) for value in range(0, count + 1, max(int(round_step(count, most)), 1))]


def brief(count: int) -> str:
    for scale, letter in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= max(scale, 10**4):
            return f"{count / scale:g}{letter}"
    return f"{count:,}"


def even_edges(count: int, most: int) -> Ints:
    """The edges of at most `most` stretches of `count` items, none empty."""
    parts = min(count, most)
    return np.arange(parts + 1) * count // max(parts, 1)
