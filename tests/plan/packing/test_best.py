import subprocess
import sys

import numpy as np
import pytest

from varprep.errors import UsageError
from varprep.plan.packing import assign_rows, pack_best


def log_normal(median, count, width):
    return np.clip(np.random.default_rng(0).lognormal(np.log(median), 0.6, count).astype(np.int64), 1, width)


@pytest.mark.parametrize(
    ("median", "count", "width"),
    [(20, 600_000, 2048), (500, 50_000, 2048), (25_000, 20_000, 131_072), (200_000, 20_000, 2**24)],
)
def test_best_is_within_a_row_of_the_bound_at_any_width(median, count, width):
    lengths = log_normal(median, count, width)
    packing = pack_best(lengths, width, max_per_row=None, seed=0)
    assert np.array_equal(np.sort(packing.rows.order), np.arange(count))
    assert packing.rows.sums(lengths).max() <= width
    assert packing.bound == -(-lengths.sum() // width)
    assert len(packing.rows) <= packing.bound + 1


def test_short_pieces_are_shared_out_instead_of_crowding_the_last_rows():
    counts = np.bincount(assign_rows(log_normal(20, 100_000, 2048), 2048))
    assert counts.max() <= 1.1 * counts.mean()


@pytest.mark.parametrize("count", [1000, 200_000])
def test_the_order_of_rows_shows_neither_the_lengths_nor_the_order_of_the_input(count):
    lengths = np.random.default_rng(0).integers(50, 61, count)
    rows = assign_rows(lengths, 60)
    for other in (lengths, np.arange(count), assign_rows(lengths, 60, seed=1)):
        assert abs(np.corrcoef(rows, other)[0, 1]) < 4 / count**0.5


@pytest.mark.parametrize("count", [1000, 200_000])
def test_another_seed_gives_other_companions(count):
    lengths = np.tile([3, 7], count // 2)
    pairs = [pack_best(lengths, 10, max_per_row=None, seed=seed).rows.order.reshape(-1, 2) for seed in (0, 1)]
    assert len({*map(tuple, pairs[0].tolist())} & {*map(tuple, pairs[1].tolist())}) < 10


def test_the_solver_is_not_imported_when_a_greedy_packing_meets_the_bound():
    code = "import sys; from varprep.plan.packing import *; assign_rows(range(1, 99), 99); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in modules
    assert "highspy" not in modules


@pytest.mark.parametrize(
    "lengths",
    [[2, 3, 4], (2, 3, 4), range(2, 5), np.arange(2, 5, dtype=">u2"), np.array([4, 0, 3, 0, 2], np.int8)[::-2]],
)
def test_assign_rows_takes_any_sequence_of_integers(lengths):
    rows = assign_rows(lengths, np.int8(5), max_per_row=10**30, seed=np.int64(3))
    assert rows.dtype == np.int64
    assert rows.tolist() in ([0, 0, 1], [1, 1, 0])


def test_no_lengths_give_no_rows():
    rows = assign_rows([], 8)
    assert (rows.shape, rows.dtype) == ((0,), np.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"lengths": [3, 0]}, r"lengths\[1\] is 0"),
        ({"lengths": [-1]}, r"lengths\[0\] is -1"),
        ({"lengths": [3, 3, 2905]}, r"lengths\[2\]: 2,905 tokens exceed seq_len 8"),
        ({"lengths": [3.0]}, "must be integers"),
        ({"lengths": [True]}, "must be integers"),
        ({"lengths": [3, None]}, "none missing"),
        ({"lengths": [2**70]}, "64 bits"),
        ({"lengths": ["3"]}, "must be integers"),
        ({"lengths": [[1, 2], [3]]}, "flat sequence"),
        ({"lengths": [[1, 2], [3, 4]]}, "flat sequence"),
        ({"lengths": 3}, "flat sequence"),
        ({"lengths": iter([3])}, "flat sequence"),
        ({"seq_len": 0}, "seq_len must be from 1"),
        ({"seq_len": 2**31}, "seq_len must be from 1"),
        ({"seq_len": 8.0}, "seq_len must be an integer"),
        ({"max_per_row": 0}, "max_per_row must be at least 1"),
        ({"max_per_row": True}, "max_per_row must be an integer"),
        ({"seed": None}, "seed must be an integer"),
    ],
)
def test_a_wrong_call_gets_its_cause(call, message):
    with pytest.raises(UsageError, match=message):
        assign_rows(**{"lengths": [3], "seq_len": 8, **call})
