"""How well rows and steps are used."""

import numpy as np
from numpy.typing import NDArray

from varprep.base.arrays import Ints
from varprep.model import row_costs
from varprep.model.contents import Split
from varprep.model.manifest import Manifest
from varprep.model.step_rows import phases_within
from varprep.plan.steps import step_imbalance


def used_cells(split: Split, manifest: Manifest) -> Ints:
    """The cells of each row that are not padding."""
    return split.row_sums(row_costs.filled_cells(split.pieces, manifest))


def imbalance(split: Split, manifest: Manifest) -> NDArray[np.float64]:
    """For each step, the slowest rank's attention cost, with that of its images, over the mean."""
    pieces = split.pieces
    each = row_costs.tree_attention(pieces) if manifest.has_trees else pieces.longest_sequence.astype(np.int64) ** 2
    if manifest.images:
        each += row_costs.IMAGE_TOKEN_COST * pieces.image_tokens
    costs = split.row_sums(each)
    phases = phases_within(manifest, split.first_row, len(split))
    return np.concatenate(
        [step_imbalance(costs[rows], p.batch_size, p.world_size, p.grad_accum) for _, p, rows in phases]
    )
