"""A blend that still has its shares and its length after the stages that follow it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from varprep.base import words
from varprep.base.arrays import starts_of, total
from varprep.data.contents import Contents
from varprep.options.stages import MixOptions, StageOptions
from varprep.runtime.resources import Resources
from varprep.stages import driver
from varprep.stages.shares import shares_of

_CLOSE, _PROMISED = 0.004, 0.005
_TRIES = 8
_LARGEST_CORRECTION = 20
_SPARE_ROWS = 0.001


@dataclasses.dataclass(frozen=True)
class Length:
    """So many steps of `step_rows` rows, or else the fewest that hold `tokens`."""

    step_rows: int
    steps: int | None
    tokens: int | None


def through(contents: Contents, stages: Sequence[StageOptions], resources: Resources) -> Contents:
    for stage in stages:
        contents = driver.apply([contents], stage, resources)
    return contents


def blend_through(
    parts: Sequence[Contents],
    mix: MixOptions,
    stages: Sequence[StageOptions],
    resources: Resources,
    length: Length | None = None,
) -> Contents:
    """Blend and apply `stages`. Where those move the shares, or give another length, blend again to make up for it.

    With a `length`, the stages make rows, and the result has at least those that it needs.
    """
    if not mix.weights:
        return through(driver.apply(parts, mix, resources), stages, resources)
    wanted = np.array(mix.weights, float) / sum(map(float, mix.weights))
    errors, search, corrects = list[float](), _Search(), True
    while True:
        blended = driver.apply(parts, mix, resources)
        result = through(blended, stages, resources)
        asked, held = (_shares(contents, parts, mix.by) for contents in (blended, result))
        # Where one example is a large share, no blend comes closer than this one did before the stages.
        errors.append(float(min(np.abs(held - wanted).max(), np.abs(held - asked).max())))
        tokens = search.next_tokens(int(mix.tokens or 0), blended, result, length) if length else None
        corrects = corrects and bool(held.all()) and _is_improving(errors)
        if corrects and errors[-1] > _CLOSE:
            factors = np.clip(wanted / held, 1 / _LARGEST_CORRECTION, _LARGEST_CORRECTION)
            weights = np.array(mix.weights, float) * factors
            mix = dataclasses.replace(mix, weights=[float(f"{weight:.4g}") for weight in weights / weights.sum()])
            search = _Search()
        elif tokens is None:
            return _summary(result, mix, wanted, held, errors)
        mix = dataclasses.replace(mix, tokens=tokens or mix.tokens)
        del blended, result


def _is_improving(errors: list[float]) -> bool:
    """No weight brings back what a stage takes away whatever the blend."""
    is_stuck = len(errors) > 1 and errors[-1] > max(0.9 * errors[-2], 10 * _PROMISED)
    return len(errors) < _TRIES and not is_stuck


class _Search:
    """Looks for the `--tokens` of the shortest blend that fills a phase's rows."""

    def __init__(self) -> None:
        self._rows, self._tries = 0, 0
        self._too_few, self._enough = 0, math.inf

    def next_tokens(self, tried: int, blended: Contents, result: Contents, length: Length) -> int | None:
        """The blend length to try next, or None if this try gave the length that was asked for."""
        rows, tokens, self._tries = len(result.train), total(blended.train.pieces.length), self._tries + 1
        steps = length.steps or rows * (length.tokens or 0) / total(result.train.pieces.length) / length.step_rows
        self._rows = max(self._rows, math.ceil(steps) * length.step_rows)
        if rows >= self._rows:
            if rows <= self._rows * (1 + _SPARE_ROWS) or self._tries >= _TRIES or tried <= self._too_few + 1:
                return None
            self._enough = tried
        else:
            self._too_few = tokens
        if self._enough <= self._too_few:  # more tokens have turned out to be wanted, or to pack into fewer rows
            self._enough = math.inf
        if self._tries >= _TRIES - 1 and self._enough < math.inf:
            return int(self._enough)
        guess = tokens * min(self._rows * (1 + _SPARE_ROWS / 2) / rows, _LARGEST_CORRECTION)
        return math.ceil(guess if self._too_few < guess < self._enough else (self._too_few + self._enough) / 2)


def _shares(contents: Contents, parts: Sequence[Contents], by: str) -> NDArray[np.float64]:
    """Each input's share. An input that is itself a blend has several sources."""
    return np.add.reduceat(shares_of(contents, by), starts_of(np.array([len(p.manifest.sources) for p in parts])))


def _summary(
    result: Contents, mix: MixOptions, wanted: NDArray[np.float64], held: NDArray[np.float64], errors: list[float]
) -> Contents:
    if max(errors) <= _CLOSE:
        return result
    shares = f"{', '.join(words.percent(share, 1) for share in held)} of the {mix.by.replace('-', ' ')}"
    if errors[-1] <= _PROMISED:
        return result.noting(f"the blend allows for what later stages take: after them, the inputs have {shares}")
    return result.warning(
        f"after the stages that follow `mix`, the inputs have {shares}, not "
        f"{', '.join(words.percent(share, 1) for share in wanted)}. Give those stages to each input, or add data."
    )
