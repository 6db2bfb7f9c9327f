from itertools import permutations

import numpy as np
import pytest

from varprep.plan.packing import pack_best
from varprep.plan.rows import Rows
from varprep.plan.steps import RunRequest, plan_run, step_imbalance

WIDTH = 32_768


@pytest.fixture(scope="module")
def row_costs():
    """The cost of each row of a run on 20,000 log-normal lengths, for 8 ranks of 2 rows unless told otherwise."""
    lengths = np.random.default_rng(0).lognormal(7.5, 1.2, 20_000).astype(int).clip(2, WIDTH)
    rows = pack_best(lengths, WIDTH, max_per_row=None, seed=0).rows

    def costs(**changes):
        request = RunRequest(**{"epochs": 3, "batch_size": 2, "world_size": 8, "repack": True, **changes})
        return plan_run(rows, lengths, lengths, WIDTH, request).rows.sums(lengths**2)

    return costs


def test_imbalance_follows_micro_batches_dealt_to_ranks_in_turn():
    costs = np.array([1, 1, 5, 5, 2, 2, 4, 4] + [3] * 8)
    assert step_imbalance(costs, batch_size=2, world_size=2, grad_accum=2).tolist() == [18 / 12, 1]


def test_balancing_shortens_the_wait_for_the_slowest_rank(row_costs):
    off, within, over_eight = (step_imbalance(row_costs(balance_steps=steps), 2, 8, 1).mean() for steps in (0, 1, 8))
    print(f"slowest / mean: {off:.2f} off, {within:.2f} within a step, {over_eight:.2f} over 8 steps")
    assert off > 1.7
    assert within < off - 0.25
    assert over_eight < 1.06


def test_with_two_rows_a_rank_no_other_order_of_a_step_is_better(row_costs):
    steps = row_costs(world_size=3).reshape(-1, 6)[:200]
    every_order = steps[:, list(permutations(range(6)))].reshape(200, 720, 3, 2)
    slowest = every_order.sum(axis=3).max(axis=2)
    assert (slowest[:, 0] == slowest.min(axis=1)).all()


def test_a_rank_is_balanced_over_all_its_accumulated_batches(row_costs):
    off, within = (step_imbalance(row_costs(balance_steps=steps, grad_accum=4), 2, 8, 4).mean() for steps in (0, 1))
    assert within < 1.06 < 1.3 < off


@pytest.mark.parametrize("steps", [1, 8])
def test_no_rank_or_place_in_a_batch_is_always_the_heaviest(row_costs, steps):
    costs = row_costs(balance_steps=steps).reshape(-1, 16)
    above_middle = (costs > np.median(costs, axis=1, keepdims=True)).mean(axis=0)
    heaviest = (costs == costs.max(axis=1, keepdims=True)).mean(axis=0)
    assert np.ptp(above_middle) < 0.15
    assert np.ptp(heaviest) < 0.1


def test_balancing_over_steps_leaves_no_length_order(row_costs):
    costs = row_costs(balance_steps=8).reshape(-1, 16).sum(axis=1)
    assert 0.45 < (np.diff(costs) > 0).mean() < 0.55


@pytest.mark.parametrize("steps", [1, 5])
def test_a_row_stays_within_its_window_of_steps(row_costs, steps):
    windows = [row_costs(epochs=1, balance_steps=n)[: 100 * 16].reshape(-1, steps * 16) for n in (0, steps)]
    assert (np.sort(windows[0]) == np.sort(windows[1])).all()


def test_balancing_over_steps_yields_to_a_kept_order_with_a_warning():
    lengths = np.arange(17, 1, -1)
    request = RunRequest(epochs=1, batch_size=2, world_size=2, shuffle=False, balance_steps=4)
    run = plan_run(Rows.singles(16), lengths, lengths, 32, request)
    assert run.rows.order.tolist() == list(range(16))
    assert run.warnings == ["--balance-steps 4 does nothing while the order is kept"]
