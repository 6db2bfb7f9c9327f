"""Where the steps of a run lie among its rows."""

from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Ints
from varprep.model.manifest import Manifest, Phase


def step_edges(manifest: Manifest, rows: int) -> Ints:
    """The first row of each step, and then the end. If the dataset is not a run, each of its `rows` is a step."""
    firsts = [np.arange(phase.rows.start, phase.rows.stop, phase.step_rows) for phase in manifest.phases]
    return np.append(np.concatenate(firsts) if firsts else np.arange(rows), rows)


def phase_numbers(manifest: Manifest, rows: Ints) -> Ints:
    """The phase of each of these rows of a run."""
    numbers: Ints = np.searchsorted([phase.first_row for phase in manifest.phases], rows, side="right") - 1
    return numbers


def phases_within(manifest: Manifest, first_row: int, rows: int) -> Iterator[tuple[int, Phase, slice]]:
    """Each phase that has some of these rows of a run, with its number, and which of them it has."""
    for number, phase in enumerate(manifest.phases):
        low, high = max(phase.rows.start - first_row, 0), min(phase.rows.stop - first_row, rows)
        if low < high:
            yield number, phase, slice(low, high)


def steps_within(manifest: Manifest, first_row: int, rows: int) -> tuple[Ints, Ints]:
    """For the rows of whole steps: each step's number, and where among them it begins. Outside a run, a row is one."""
    if not manifest.run:
        return first_row + np.arange(rows), np.arange(rows)
    phases = [(phase, some) for _, phase, some in phases_within(manifest, first_row, rows)]
    starts = np.concatenate([np.arange(some.start, some.stop, phase.step_rows) for phase, some in phases])
    return phases[0][0].place_of(first_row)[0] + np.arange(len(starts)), starts
