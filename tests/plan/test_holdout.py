import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varprep.errors import VarprepError
from varprep.plan.holdout import Unsplittable, connected_groups, hold_out


def distinct(count):
    return np.arange(count, dtype=np.uint64), np.arange(count), np.zeros(count, np.int32)


@settings(max_examples=200)
@given(copies=st.lists(st.sampled_from([1, 2, 2, 3, 5, 7, 30]), min_size=2, max_size=12), draws=st.data())
def test_equal_texts_fall_on_one_side_and_the_count_is_the_nearest_possible(copies, draws):
    wanted, seed = draws.draw(st.integers(1, sum(copies) - 1)), draws.draw(st.integers(0, 99))
    rng = np.random.default_rng(seed)
    texts = np.repeat(rng.integers(0, 2**64, len(copies), dtype=np.uint64), copies)
    examples = rng.permutation(np.repeat(np.arange(len(texts)), rng.integers(1, 4, len(texts))))
    hashes = texts[examples]

    held = hold_out(hashes, examples, np.zeros(len(hashes), np.int32), wanted, seed)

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
    hashes, *examples = distinct(500)
    held = hold_out(hashes, *examples, 50, 0)
    assert hold_out(hashes[::-1], *examples, 50, 0)[::-1].tolist() == held.tolist()
    assert (held & hold_out(hashes, *examples, 50, 1)).sum() < 15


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
    with pytest.raises(Unsplittable, match="all 5 examples"):
        hold_out(np.zeros(5, np.uint64), *distinct(5)[1:], 2, 0)


@settings(max_examples=200)
@given(sizes=st.lists(st.sampled_from([1, 2, 3, 10, 50, 400]), min_size=2, max_size=8), draws=st.data())
def test_each_source_gives_its_share_and_keeps_an_example(sizes, draws):
    sizes, room = np.array([*sizes, 2]), sum(sizes) - len(sizes) + 1
    wanted, sources = draws.draw(st.integers(1, room)), np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(sources, hold_out(*distinct(len(sources))[:2], sources, wanted, 0))
    assert held.sum() == wanted and (held < sizes).all()
    assert np.count_nonzero(held) == min(wanted, np.count_nonzero(sizes > 1))
    assert (np.abs(held - wanted * sizes / sizes.sum()) <= len(sizes)).all()


def test_what_an_earlier_split_parted_stays_as_it_was():
    groups, examples = np.arange(30, dtype=np.uint64) // 3, np.arange(30)
    was_held, was_trained = np.isin(examples, [0, 3]), np.isin(examples, [1, 6])
    held = hold_out(groups, examples, np.zeros(30, np.int32), 7, 0, (was_held, was_trained))
    assert held[:9].nonzero()[0].tolist() == [0, 3, 4, 5] and held.sum() == 7


@given(st.lists(st.tuples(*[st.integers(0, 40)] * 3), min_size=1, max_size=30))
def test_pieces_are_one_group_exactly_if_a_chain_of_equal_keys_joins_them(pieces):
    expected = []
    for start in pieces:
        reached = {start}
        for _ in pieces:
            keys = {key for piece in reached for key in enumerate(piece)}
            reached |= {piece for piece in pieces if not keys.isdisjoint(enumerate(piece))}
        expected.append(min(reached)[0])
    assert connected_groups(*np.array(pieces, np.uint64).T).tolist() == expected
