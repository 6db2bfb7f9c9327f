import numpy as np

from varprep.plan.packing import deal


def test_a_long_array_is_shuffled_into_a_permutation_with_no_trace_of_its_order():
    count = deal._MANY + 12_345
    values = np.arange(count, dtype=np.uint32)
    deal._shuffle(values, np.random.default_rng(0))
    assert np.array_equal(np.sort(values), np.arange(count))
    assert abs(np.corrcoef(values, np.arange(count))[0, 1]) < 0.01
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.01
