"""Counts of trained tokens, against counting them one by one."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from varprep.plan.coverage import Spans, TrainedSpans, distinct_spans, overlay, trained_stretches
from varprep.plan.key_sort import stable_order

KEYS = [0, 1, 2**63, 2**63 + 1, 2**64 - 1]


def span_lists(keys=KEYS):
    span = st.tuples(st.sampled_from(keys), st.integers(0, 4), st.integers(1, 4))
    return st.lists(span.map(lambda s: (s[0], s[1], s[1] + s[2])), max_size=12)


def as_spans(listed, dtype=np.uint64):
    return Spans(*(np.array([span[n] for span in listed], t) for n, t in enumerate([dtype, np.int32, np.int32])))


def tokens_of(listed):
    return Counter((key, place) for key, start, stop in listed for place in range(start, stop))


@given(span_lists(), span_lists().filter(len), st.data())
def test_the_holders_of_a_token_share_its_count_evenly(trained, asked, data):
    owners = data.draw(st.lists(st.integers(0, 1), min_size=len(asked), max_size=len(asked)))
    counts = TrainedSpans(as_spans(trained)).counts(as_spans(asked), np.array(owners))
    stretches, times = counts.stretches(as_spans(asked))
    shares, most = {}, Counter()
    for index, start, stop, count in zip(stretches.key, stretches.start, stretches.stop, times, strict=True):
        most[index] = max(most[index], count)
        for place in range(start, stop):
            shares.setdefault((owners[index], asked[index][0], place), []).append(count)
    assert sum(map(len, shares.values())) == tokens_of(asked).total()
    assert counts.most.tolist() == [most[index] for index in range(len(asked))]
    for (_, key, place), held in shares.items():
        assert sum(held) == tokens_of(trained)[key, place] and max(held) - min(held) <= 1


@given(span_lists(keys=[7, 9]), span_lists(keys=[7, 9]).filter(len))
def test_equal_spans_that_are_summed_count_as_they_did_one_by_one(trained, asked):
    trained = trained + trained[::2]
    spans, times = distinct_spans(as_spans(trained), np.ones(len(trained), np.int64))
    assert list(zip(zip(spans.key, spans.start, spans.stop, strict=True), times, strict=True)) == sorted(
        Counter(trained).items()
    )
    results = (
        TrainedSpans(spans, times).counts(as_spans(asked)),
        TrainedSpans(as_spans(trained)).counts(as_spans(asked)),
    )
    summed, singly = ([own.most, own.uneven_counts, *vars(own.uneven).values()] for own in results)
    assert [column.tolist() for column in summed] == [column.tolist() for column in singly]


def test_an_example_that_many_hold_has_only_as_many_stretches_as_its_count_has_changes():
    cut_anywhere = [span for cut in range(1, 50) for span in ((7, 0, cut), (7, cut, 50))]
    trained = as_spans([*cut_anywhere, (7, 0, 20)])
    stretches, counts = trained_stretches(np.full(30, 7, np.uint64), trained, np.ones(len(trained), np.int64))
    assert list(zip(stretches.start, stretches.stop, counts, strict=True)) == [(0, 20, 50), (20, 50, 49)] * 30


def test_of_two_copies_that_were_cut_differently_the_trained_piece_is_the_one_that_counts():
    asked = as_spans([(7, 0, 5), (7, 5, 10), (7, 0, 3), (7, 3, 10)])
    counts = TrainedSpans(as_spans([(7, 0, 3)])).counts(asked)
    assert counts.most.tolist() == [0, 0, 1, 0] and not len(counts.uneven)


@given(span_lists([0, 1, 5]), span_lists([0, 1, 5]))
def test_an_overlay_sums_each_layer(first, second):
    cells, sums = overlay([(as_spans(first, np.int64), None), (as_spans(second, np.int64), np.full(len(second), 3))])
    for listed, weight, found in zip((first, second), (1, 3), sums, strict=True):
        each = zip(cells.key, cells.start, cells.stop, found, strict=True)
        held = {(key, place): count for key, start, stop, count in each for place in range(start, stop) if count}
        assert held == {token: weight * count for token, count in tokens_of(listed).items()}


@given(st.lists(st.sampled_from([*KEYS, 2, 3, 2**63 + 2]) | st.integers(0, 2**64 - 1)))
def test_the_stable_order_is_pythons_stable_one(keys):
    assert stable_order(np.array(keys, np.uint64)).tolist() == sorted(range(len(keys)), key=keys.__getitem__)
