"""The row counts in docs/reference/packing.md."""

import numpy as np
import pytest

from varprep.plan.packing import ORDERED_REACH, pack_best, pack_ordered
from varprep.plan.packing.best_fit import best_fit
from varprep.plan.packing.histogram import Histogram, row_count


def lengths_of(data, name):
    lengths, counts = np.loadtxt(data / "lengths" / f"{name}.csv", np.int32, delimiter=",", skiprows=1).T
    return np.repeat(lengths, counts)


@pytest.mark.parametrize(
    ("name", "width", "limit", "greedy", "bound"),
    [
        ("wiki_512", 512, None, 8_138_483, 8_135_727),
        ("wiki_512", 512, 3, 9_090_154, 8_143_829),
        ("squad_384", 384, None, 40_631, 40_195),
        ("gsm8k", 512, None, 2_272, 2_226),
        ("gsm8k", 1024, None, 1_127, 1_113),
    ],
)
def test_best_reaches_the_bound(data, name, width, limit, greedy, bound):
    lengths = lengths_of(data, name)
    packing = pack_best(lengths, width, max_per_row=limit, seed=0)
    assert (len(packing.rows), packing.bound) == (bound, bound)
    assert np.array_equal(np.bincount(packing.rows.order), np.ones_like(lengths))
    assert packing.rows.sums(lengths).max() <= width
    assert 1 <= packing.rows.counts.min() <= packing.rows.counts.max() <= (limit or width)
    assert row_count(best_fit(Histogram.of(lengths, width, limit))) == greedy


@pytest.mark.parametrize(("name", "percent"), [("wiki_512", 98), ("gsm8k", 94)])
def test_ordered_fills_rows_of_512_from_a_random_order(data, name, percent):
    lengths = lengths_of(data, name)
    lengths = np.random.default_rng(0).choice(lengths, min(len(lengths), 500_000), replace=False)
    rows = pack_ordered(lengths, 512, max_per_row=None).rows
    assert round(100 * lengths.sum() / (512 * len(rows))) == percent
    assert np.abs(rows.order - np.arange(len(lengths))).max() <= ORDERED_REACH
