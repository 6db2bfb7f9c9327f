import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varprep.errors import VarprepError
from varprep.plan.holdout import hold_out


def distinct(count):
    return np.arange(count, dtype=np.uint64), np.arange(count)


@settings(max_examples=200)
@given(copies=st.lists(st.sampled_from([1, 2, 2, 3, 5, 7, 30]), min_size=2, max_size=12), draws=st.data())
def test_equal_texts_fall_on_one_side_and_the_count_is_the_nearest_possible(copies, draws):
    wanted, seed = draws.draw(st.integers(1, sum(copies) - 1)), draws.draw(st.integers(0, 99))
    rng = np.random.default_rng(seed)
    texts = np.repeat(rng.integers(0, 2**64, len(copies), dtype=np.uint64), copies)
    examples = rng.permutation(np.repeat(np.arange(len(texts)), rng.integers(1, 4, len(texts))))
    hashes = texts[examples]

    held = hold_out(hashes, examples, wanted, seed)

    assert held.any() and not held.all()
    assert not set(hashes[held].tolist()) & set(hashes[~held].tolist())
    possible = {0}
    for size in copies:
        possible |= {count + size for count in possible}
    nearest = min(abs(count - wanted) for count in possible - {0, sum(copies)})
    assert abs(len(set(examples[held].tolist())) - wanted) == nearest


@pytest.mark.parametrize(("amount", "count"), [(64, 64), (1, 1), (0.1, 100), (0.0237, 24), (999, 999)])
def test_an_amount_is_a_count_or_a_fraction(amount, count):
    assert hold_out(*distinct(1000), amount, 0).sum() == count


def test_the_choice_follows_the_seed_and_the_texts_but_not_their_order():
    hashes, examples = distinct(500)
    held = hold_out(hashes, examples, 50, 0)
    assert hold_out(hashes[::-1], examples, 50, 0)[::-1].tolist() == held.tolist()
    assert (held & hold_out(hashes, examples, 50, 1)).sum() < 15


def test_a_larger_count_holds_out_the_same_examples_and_more():
    assert hold_out(*distinct(500), 80, 0)[hold_out(*distinct(500), 50, 0)].all()


def test_every_part_of_the_data_is_drawn_from():
    by_tenth = hold_out(*distinct(10_000), 0.1, 0).reshape(10, -1).sum(axis=1)
    assert by_tenth.min() > 70
    assert by_tenth.max() < 130


@pytest.mark.parametrize(
    ("amount", "message"),
    [
        (20, "20 of 20 examples leaves none"),
        (0.99, "0.99 of 20 examples leaves none"),
        (0.01, "20 examples holds out none"),
    ],
)
def test_an_empty_side_is_refused_with_the_numbers(amount, message):
    with pytest.raises(VarprepError, match=message):
        hold_out(*distinct(20), amount, 0)


def test_data_of_one_text_is_refused():
    with pytest.raises(VarprepError, match="all 5 examples are the same"):
        hold_out(np.zeros(5, np.uint64), np.arange(5), 2, 0)
