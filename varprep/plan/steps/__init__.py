"""The plan of a whole training run: every row of every epoch, in whole steps."""

from varprep.plan.steps.balance import step_imbalance
from varprep.plan.steps.request import RunRequest
from varprep.plan.steps.row_pools import Repack, RowPool
from varprep.plan.steps.schedule import MOST_EPOCHS, Schedule, plan_run, run_of_rows, spread_to_steps
from varprep.plan.steps.spreading import spread

__all__ = [
    "MOST_EPOCHS",
    "Repack",
    "RowPool",
    "RunRequest",
    "Schedule",
    "plan_run",
    "run_of_rows",
    "spread",
    "spread_to_steps",
    "step_imbalance",
]
