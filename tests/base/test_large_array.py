"""Ordinary NumPy on a long column gives NumPy's results, and holds no whole column in memory."""

import numpy as np
import pytest

from tests.memory import peak_bytes
from varprep.base import large
from varprep.base.large_array import LargeArray, MemoryLimitWarning
from varprep.model.pieces import Pieces

COUNT = 200_000
LENGTHS, SOURCES = np.random.default_rng(0).integers(1, 999, (2, COUNT), dtype=np.int32)

EXPRESSIONS = [
    "(p.length > 500) & ~(p.source % 2 == 0)",
    "p.length.astype(np.int64) << 20 | p.source",
    "p.length[p.source > 300]",
    "p.length[np.argsort(p.source, kind='stable')]",
    "p.length[1:] != p.length[:-1]",
    "p.copy + p.length / 2",
    "np.where(p.length > 9, p.source, -1)",
    "np.clip(p.length, 5, p.source + 5)",
    "np.flatnonzero(p.length > 100)",
    "np.cumsum(p.length) - p.length.cumsum() // 2",
    "np.concatenate([p.length, np.diff(p.source), [7]])",
    "np.repeat(p.length, p.source % 3)",
    "np.bincount(p.source, p.length)",
    "np.unique(p.length * 1000 + p.source)",
    "np.isin(p.length, [3, 4]) | np.isin(p.length * 3, p.source * 2)",
    "np.searchsorted(np.sort(p.source), p.length)",
    "np.count_nonzero(p.length > 3) + p.length.sum() + np.max(p.source)",
]


@pytest.fixture(autouse=True)
def small_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(large, "CHUNK", 2000)
    monkeypatch.setattr(large, "SMALLEST_FILE", 16_000)
    with large.stored_in(lambda: str(tmp_path), 0):
        yield


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_gives_numpys_result_in_less_memory_than_one_column(expression):
    plain = type("Plain", (), {"length": LENGTHS, "source": SOURCES, "copy": np.zeros(COUNT, np.int32)})
    pieces, results = Pieces.of(LENGTHS, source=SOURCES), []
    eval(expression, {"np": np, "p": pieces[:9000]})  # what it imports
    assert peak_bytes(lambda: results.append(eval(expression, {"np": np, "p": pieces}))) < 3 * COUNT
    expected = eval(expression, {"np": np, "p": plain})
    assert results[0].dtype == expected.dtype
    assert np.array_equal(np.asarray(results[0]), expected)
    assert isinstance(results[0], LargeArray) == (np.size(expected) > 8000)


def test_any_other_function_gives_its_result_with_a_warning():
    with pytest.warns(MemoryLimitWarning, match="`roll` holds a whole column"):
        assert np.array_equal(np.roll(Pieces.of(LENGTHS).length, 1), np.roll(LENGTHS, 1))


def test_groups_are_whole_sorted_and_small():
    pieces, seen = Pieces.of(LENGTHS, source=SOURCES), []
    for indexes, group in pieces.group_by(pieces.source):
        assert len(group) <= 2000
        assert np.array_equal(group.length, LENGTHS[indexes])
        seen += np.unique(group.source).tolist()
    assert seen == np.unique(SOURCES).tolist()
