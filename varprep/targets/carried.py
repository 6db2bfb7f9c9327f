"""For callers that don't use `extra_columns` yet."""

from varprep.targets.extra_columns import LOSS_WEIGHTS
from varprep.targets.extra_columns import extra_columns as columns

__all__ = ["LOSS_WEIGHTS", "columns"]
