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

_CLOSE, _PROMISED = 0.0025, 0.005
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
    rows = length.steps * length.step_rows if length and length.steps else 0
    tries, is_hopeless, errors = _TRIES, False, [math.inf]
    while True:
        blended = driver.apply(parts, mix, resources)
        result = through(blended, stages, resources)
        asked, held = (_shares(contents, parts, mix.by) for contents in (blended, result))
        # Where one example is a large share, no blend comes closer than this one did before the stages.
        errors.append(float(min(np.abs(held - wanted).max(), np.abs(held - asked).max())))
        is_hopeless |= len(errors) > 3 and errors[-1] > max(0.7 * errors[-3], _PROMISED)
        corrects = errors[-1] > _CLOSE and not is_hopeless and tries > 1
        if length and length.tokens:
            needed = len(result.train) * length.tokens / total(result.train.pieces.length)
            rows = max(rows, math.ceil(needed / length.step_rows) * length.step_rows)
        spare = len(result.train) - rows if rows else 0
        if not corrects and spare >= 0 and (spare <= _SPARE_ROWS * rows or tries <= 1):
            return _summary(result, mix, wanted, held, errors)
        if corrects:
            factors = np.clip(wanted / np.maximum(held, 1e-9), 1 / _LARGEST_CORRECTION, _LARGEST_CORRECTION)
            weights = np.array(mix.weights, float) * factors
            mix = dataclasses.replace(mix, weights=[float(f"{weight:.4g}") for weight in weights / weights.sum()])
        if rows:
            # Once the tries are used up, too many rows are better than too few.
            scale = (rows * (1 + _SPARE_ROWS / 2) + max(2 - tries, 0)) / len(result.train)
            scale = min(scale, _LARGEST_CORRECTION) * (1.01 ** (2 - tries) if tries < 1 else 1)
            mix = dataclasses.replace(mix, tokens=math.ceil(total(blended.train.pieces.length) * scale))
        tries -= 1
        del blended, result


def _shares(contents: Contents, parts: Sequence[Contents], by: str) -> NDArray[np.float64]:
    """Each input's share. An input that is itself a blend has several sources."""
    return np.add.reduceat(shares_of(contents, by), starts_of(np.array([len(p.manifest.sources) for p in parts])))


def _summary(
    result: Contents, mix: MixOptions, wanted: NDArray[np.float64], held: NDArray[np.float64], errors: list[float]
) -> Contents:
    if max(errors[1:]) <= _CLOSE:
        return result
    shares = f"{', '.join(words.percent(share, 1) for share in held)} of the {mix.by.replace('-', ' ')}"
    if errors[-1] <= _PROMISED:
        return result.noting(f"the blend allows for what later stages take: after them, the inputs have {shares}")
    return result.warning(
        f"after the stages that follow `mix`, the inputs have {shares}, not "
        f"{', '.join(words.percent(share, 1) for share in wanted)}. Give those stages to each input, or add data."
    )
