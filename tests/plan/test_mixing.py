import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.base import machine
from varprep.errors import VarprepError
from varprep.plan.mixing import blend


@st.composite
def sources(draw):
    """Sizes, of which some are 0, lengths and weights."""
    sizes = draw(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=25).filter(any), min_size=1, max_size=4))
    weights = [draw(st.sampled_from([0.1, 0.3, 0.7, 1, 3])) for _ in sizes]
    lengths = [np.array(size) + draw(st.integers(1, 30)) for size in sizes]
    return [np.array(size) for size in sizes], lengths, weights


def mixed(sizes, lengths, weights, tokens=None, seed=0, keep_order=None):
    return blend(sizes, lengths, weights, tokens=tokens, seed=seed, keep_order=keep_order or [False] * len(sizes))


def picked(values, found):
    return np.array([values[source][index] for source, index in zip(found.source, found.index, strict=True)])


@given(sources(), st.none() | st.integers(1, 5000))
def test_a_source_repeats_whole_before_any_of_it_repeats_again(given_sources, tokens):
    found = mixed(*given_sources, tokens)
    for source, size in enumerate(given_sources[0]):
        index, copy = found.index[found.source == source], found.copy[found.source == source]
        assert copy.tolist() == [place // len(size) for place in range(len(index))]
        assert len(set(zip(index.tolist(), copy.tolist(), strict=True))) == len(index)
        assert set(index.tolist()) <= set(range(len(size)))


@given(sources(), st.none() | st.integers(1, 5000))
def test_at_no_point_is_a_source_more_than_an_example_off_its_share(given_sources, tokens):
    sizes, _, weights = given_sources
    found = mixed(*given_sources, tokens)
    counted = picked(sizes, found)
    read = np.array([np.cumsum(counted * (found.source == source)) for source in range(len(sizes))])
    margin, weights = np.array([size.max() / 2 for size in sizes])[:, None], np.array(weights)[:, None]
    assert (((read - margin) / weights).max(axis=0) <= ((read + margin) / weights).min(axis=0) + 1e-6).all()


@given(sources())
def test_by_default_the_blend_is_the_smallest_that_holds_every_source_whole(given_sources):
    found = mixed(*given_sources)
    passes = []
    for source, size in enumerate(given_sources[0]):
        assert set(found.index[found.source == source].tolist()) == set(range(len(size)))
        passes.append((found.source == source).sum() / len(size))
    assert min(passes) == 1


@given(sources(), st.integers(1, 5000))
def test_a_blend_of_given_length_ends_with_the_example_that_reaches_it(given_sources, tokens):
    held = picked(given_sources[1], mixed(*given_sources, tokens))
    assert held[:-1].sum() < tokens <= held.sum()


@pytest.mark.parametrize("by_examples", [False, True])
@pytest.mark.parametrize("tokens", [None, 600_000])
def test_shares_hold_in_every_tenth(by_examples, tokens):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(2, longest, count) for longest, count in ((600, 3000), (40, 500), (200, 7))]
    sizes = [np.ones_like(length) for length in lengths] if by_examples else lengths
    found = mixed(sizes, lengths, [6, 3, 1], tokens)
    for source, counted in zip(np.array_split(found.source, 10), np.array_split(picked(sizes, found), 10), strict=True):
        assert np.bincount(source, counted) / counted.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.01)


def test_weights_that_match_the_sizes_repeat_nothing():
    sizes = [np.ones(70, int), np.ones(20, int), np.ones(10, int)]
    found = mixed(sizes, sizes, [0.7, 0.2, 0.1])
    assert (len(found.index), found.copy.max()) == (100, 0)


def test_a_sorted_source_keeps_its_order_and_another_is_shuffled_in_every_pass():
    sizes = [np.ones(30, int), np.ones(30, int)]
    found = mixed(sizes, sizes, [1, 1], tokens=180, keep_order=[True, False])
    assert found.index[found.source == 0].tolist() == list(range(30)) * 3
    assert len({tuple(order) for order in found.index[found.source == 1].reshape(3, 30)} - {tuple(range(30))}) == 3


def test_the_seed_decides_the_blend():
    sizes = [np.arange(1, 40), np.arange(1, 9)]
    first, again, other = (mixed(sizes, sizes, [1, 1], seed=seed).index.tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_a_source_with_nothing_to_count_is_refused():
    with pytest.raises(VarprepError, match="input 2 has nothing that counts"):
        mixed([np.array([3]), np.array([0, 0])], [np.array([3]), np.array([3, 3])], [1, 1])


@pytest.mark.parametrize(
    ("weights", "tokens", "remedy"),
    [([1, 1e-15], None, "--weights"), ([1, 1e-320], None, "--weights"), ([1, 1], 10**17, "Lower --tokens")],
)
def test_a_blend_too_large_for_memory_is_refused(weights, tokens, remedy):
    sizes = [np.array([5, 5]), np.array([5])]
    with pytest.raises(VarprepError, match=rf"a blend of [\d,]+ examples takes about [\d,.]+ [GT]B.*{remedy}"):
        mixed(sizes, sizes, weights, tokens)


def test_a_containers_limit_counts_as_the_memory(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    lengths = [np.array([5]), np.array([5])]
    with pytest.raises(VarprepError, match="this machine has 1 MB"):
        blend(lengths, lengths, [1, 1], tokens=10**6, seed=0, keep_order=[False, False])
