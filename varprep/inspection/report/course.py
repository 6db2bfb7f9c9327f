"""How the train split changes from its start to its end, gathered a shard at a time."""

import functools

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.frozen import frozen
from varprep.inspection import usage
from varprep.inspection.opened import Opened
from varprep.inspection.report.drawing import even_edges
from varprep.inspection.report.picture import chosen_rows
from varprep.model.contents import Split
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.step_rows import steps_within

_MIXTURE_POINTS = 60
_MIXTURE_PIECES = 200
"""The fewest pieces behind a point. With fewer, chance would hide the shares."""


@frozen
class Course:
    """The figures of each step. In a dataset that is not a run, each row or example counts as a step."""

    fill: NDArray[np.float64]
    """How full each step is, in percent. Empty for examples."""
    used_cells: int
    mixture: NDArray[np.float64]
    """The tokens of each colour, in each stretch of `mixture_edges`."""
    first_rows: dict[int, int]
    """For each colour, the first row that begins with it."""
    pictured: list[Split]
    """The rows of `chosen_rows`, which the picture draws."""


def mixture_edges(manifest: Manifest) -> Ints:
    facts = manifest.splits[TRAIN]
    points = min(max(facts.pieces // _MIXTURE_PIECES, 10), _MIXTURE_POINTS)
    return even_edges(manifest.run.steps if manifest.run else facts.rows, points)


def course(opened: Opened, colors: Ints) -> Course:
    """Gather the figures of each step. `colors` gives each source its colour."""
    fill, used, mixture, first_rows, pictured = large.Growing(), 0, np.zeros(()), dict[int, int](), []
    for part in opened.map(TRAIN, functools.partial(_of_part, opened.manifest, colors)):
        fill.append(part.fill)
        used, mixture, first_rows = used + part.used_cells, mixture + part.mixture, part.first_rows | first_rows
        pictured += part.pictured
    return Course(fill.finish(), used, mixture, first_rows, pictured)


def _of_part(manifest: Manifest, colors: Ints, part: Split) -> Course:
    pieces, first, edges = part.pieces, part.first_row, mixture_edges(manifest)
    steps, starts = steps_within(manifest, first, len(part))
    points = np.repeat(np.searchsorted(edges, steps, side="right") - 1, np.add.reduceat(part.counts, starts))
    color, shape = colors[pieces.source], (len(edges) - 1, colors.max() + 1)
    mixture = np.bincount(points * shape[1] + color, pieces.length, shape[0] * shape[1]).reshape(shape)

    filled = np.flatnonzero(part.counts)
    openings, places = np.unique(color[starts_of(part.counts)[filled]], return_index=True)
    first_rows = dict(zip(openings.tolist(), (first + filled[places]).tolist(), strict=True))
    if manifest.rows is None:
        return Course(np.zeros(0), total(pieces.length), mixture, first_rows, [])
    used, cells = (np.add.reduceat(v, starts, dtype=np.int64) for v in (usage.used_cells(part, manifest), part.cells))
    pictured = [part.take(np.array([row])) for row in chosen_rows(manifest) - first if 0 <= row < len(part)]
    return Course(100 * used / (cells * manifest.row_sides), total(used), mixture, first_rows, pictured)
