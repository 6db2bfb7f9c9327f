"""Each function against its NumPy namesake, with chunks of three entries and nearly every array in a file."""

import mmap

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from varprep.base import large, large_tables

SMALL = arrays(np.int32, st.integers(0, 30), elements=st.integers(0, 5))


@pytest.fixture(autouse=True, scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with pytest.MonkeyPatch.context() as patch, large.stored_in(lambda: str(folder), 0):
        patch.setattr(large, "CHUNK", 3)
        patch.setattr(large, "SMALLEST_FILE", 16)
        yield folder


def test_a_large_array_lies_in_a_file_that_has_no_name(tiny):
    for values in (large.zeros(9), large.arange(9), large.copy(np.broadcast_to(1, 9))):
        values += 1
        assert isinstance(values.base.obj, mmap.mmap)
    assert not list(tiny.iterdir())


def test_parts_of_one_value_take_no_room_until_another_comes():
    sevens = [np.broadcast_to(7, 100)] * 3
    assert large.is_uniform(large.concatenate(sevens))
    assert large.concatenate([*sevens, np.broadcast_to(8, 1)]).tolist() == [7] * 300 + [8]


def test_a_table_in_many_batches_gives_the_rows_asked_for():
    table = pa.table({"name": [None, *"abcdefghij"], "turns": [[n] * (n % 3) for n in range(11)]})
    growing = large_tables.GrowingTable()
    growing.append(table[:4])
    growing.append(table[4:])
    grown = growing.finish()
    assert grown.equals(table) and len(grown.to_batches()) > 2
    for rows in ([10, 0, 3, 3, 7, 1, 9], []):
        rows = np.array(rows, np.int64)
        assert large_tables.take(grown, rows).equals(table.take(rows))


@settings(max_examples=25)
@given(values=SMALL)
def test_every_function_gives_what_numpy_gives(values):
    places = np.arange(len(values))
    pairs = [
        (large.compute(np.add, values, places), values + places),
        (large.where(lambda part: part > 2, values), np.flatnonzero(values > 2)),
        (large.take(np.arange(6) * 2, values), values * 2),
        (large.cumsum(values), np.cumsum(values)),
        (large.cumsum(values, before=True), np.cumsum(values) - values),
        (large.differences(np.cumsum(values)), values),
        (large.repeat(places, values), np.repeat(places, values)),
        (large.bincount(values, 6, places), np.bincount(values, places, 6)),
        (large.number_keys(values)[0], np.unique(values, return_inverse=True)[1]),
        (large.least(places, places // 4, len(places[::4])), places[::4]),
        (large.tiled_range(3, len(values)), np.tile(np.arange(3), (len(values), 1))),
        (large.unique(values), np.unique(values)),
        (large.first_of_each(values), np.unique(values, return_index=True)[1]),
        (large.isin(places, values), np.isin(places, values)),
        (large.run_ends(values), np.flatnonzero(np.diff(values, append=-1)) + 1),
    ]
    for found, expected in pairs:
        assert found.tolist() == expected.tolist()
    parts = [np.sort(values)[part].tolist() for part in large.stretches_of_equals(np.sort(values))]
    assert [value for part in parts for value in part] == sorted(values)
    assert sum(len(set(part)) for part in parts) == len(set(values))
    assert large.total(np.square, values) == (values**2).sum()


@settings(max_examples=40)
@given(data=st.data(), first=SMALL, kind=st.sampled_from([np.uint64, np.int64, np.int8, np.bool_]))
def test_the_order_is_stable_and_no_group_parts_equal_keys(data, first, kind):
    second = data.draw(arrays(kind, len(first)))
    expected = np.lexsort((second, first)).tolist()
    assert large.argsort(first, second).tolist() == expected
    groups = list(large.groups(first, second))
    assert np.concatenate(groups).tolist() == expected
    keys = [set(zip(first[group].tolist(), second[group].tolist(), strict=True)) for group in groups]
    assert sum(map(len, keys)) == len(set().union(*keys))
    assert all(len(group) <= 3 or len(held) == 1 for group, held in zip(groups, keys, strict=True))
