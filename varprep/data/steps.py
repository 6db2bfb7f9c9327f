"""Where the steps of a run lie among its rows."""

import numpy as np

from varprep.base.arrays import Ints
from varprep.data.manifest import Manifest


def step_edges(manifest: Manifest, rows: int) -> Ints:
    """The first row of each step, and then the end. In a train split of `rows` rows that is no run, each is a step."""
    firsts = [np.arange(phase.rows.start, phase.rows.stop, phase.step_rows) for phase in manifest.phases]
    return np.append(np.concatenate(firsts) if firsts else np.arange(rows), rows)


def phase_numbers(manifest: Manifest, rows: Ints) -> Ints:
    """The phase of each of these rows of a run."""
    numbers: Ints = np.searchsorted([phase.first_row for phase in manifest.phases], rows, side="right") - 1
    return numbers
