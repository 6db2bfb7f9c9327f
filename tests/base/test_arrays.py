import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.base.arrays import take_spans


@pytest.mark.parametrize("longest", [1, 5, 40, 900])
@given(
    count=st.integers(0, 60),
    item=st.sampled_from([(), (3,)]),
    dtype=st.sampled_from([None, np.int64]),
    seed=st.integers(0, 2**32),
)
def test_spans_of_any_size_are_the_slices_end_to_end(longest, count, item, dtype, seed):
    rng = np.random.default_rng(seed)
    source = rng.integers(0, 2**16, (1000, *item), dtype=np.uint16)
    lengths = rng.integers(0, longest + 1, count, dtype=np.int32)
    starts = rng.integers(0, len(source) - lengths + 1)
    slices = [source[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    taken = take_spans(source, starts, lengths, dtype)
    np.testing.assert_array_equal(taken, np.concatenate([source[:0], *slices], dtype=dtype), strict=True)
    assert not np.shares_memory(taken, source)
