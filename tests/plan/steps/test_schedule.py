"""What holds for every run, whichever way its rows were made, and how long a run is."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varprep.base import large
from varprep.errors import VarprepError
from varprep.plan.packing import pack_best, pack_ordered
from varprep.plan.rows import Rows
from varprep.plan.steps import RunRequest, plan_run


@dataclass(frozen=True)
class Case:
    rows: Rows
    lengths: np.ndarray
    width: int
    request: RunRequest

    def plan(self, **changes):
        return plan_run(self.rows, self.lengths, self.lengths, self.width, replace(self.request, **changes))


def listed(rows):
    return [row.tolist() for row in np.split(rows.order, rows.ends[:-1])]


def by_step(run):
    rows = listed(run.rows)
    size = len(rows) // run.steps
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def with_lone_tokens(rows, lengths, width, max_per_row):
    """Add a piece of one token, which trains nothing, to every row that has room."""
    lengths, table = lengths.tolist(), listed(rows)
    for row in table:
        if sum(lengths[piece] for piece in row) < width and len(row) != max_per_row:
            row.append(len(lengths))
            lengths.append(1)
    return Rows(np.concatenate(table), np.cumsum([len(row) for row in table])), np.array(lengths)


@st.composite
def cases(draw):
    width = draw(st.integers(2, 48))
    longest = draw(st.integers(2, width))
    lengths = np.random.default_rng(draw(st.integers(0, 999))).integers(2, longest + 1, draw(st.integers(1, 90)))
    strategy = draw(st.sampled_from(["best", "best", "ordered", "pad"]))
    max_per_row, buckets = draw(st.sampled_from([None, None, 2, 3])), ()
    if strategy == "pad":
        rows = Rows.singles(len(lengths))
        if draw(st.booleans()):
            buckets = tuple(sorted(draw(st.sets(st.integers(2, width), max_size=3)) | {width}))
    else:
        if strategy == "best":
            rows = pack_best(lengths, width, max_per_row=max_per_row, seed=0).rows
        else:
            rows = pack_ordered(lengths, width, max_per_row=max_per_row).rows
        if draw(st.booleans()):
            rows, lengths = with_lone_tokens(rows, lengths, width, max_per_row)
    layout = draw(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2)))
    if math.prod(layout) > len(rows):
        layout = (1, min(len(rows), 2), 1)
    extent = draw(
        st.fixed_dictionaries({"epochs": st.sampled_from([1, 2, 3, 1.1, 2.5, 7])})
        | st.fixed_dictionaries({"steps": st.integers(1, 40)})
        | st.fixed_dictionaries({"tokens": st.integers(1, 4 * int(lengths.sum()))})
    )
    shuffle = draw(st.sampled_from([True, True, False]))
    request = RunRequest(
        **extent,
        batch_size=layout[0],
        world_size=layout[1],
        grad_accum=layout[2],
        shuffle=shuffle,
        repack=shuffle and strategy == "best",
        remainder=draw(st.sampled_from([None, None, "repeat", "drop"])),
        max_per_row=max_per_row,
        buckets=buckets,
        balance_steps=draw(st.sampled_from([1, 0, 3])),
        seed=draw(st.integers(0, 9)),
    )
    return Case(rows, lengths, width, request)


def padded(count, **request):
    return Case(Rows.singles(count), np.full(count, 5), 8, RunRequest(**request))


def packed(count, per_row, **request):
    rows = Rows(np.arange(count * per_row), np.arange(1, count + 1) * per_row)
    return Case(rows, np.full(count * per_row, 2), 2 * per_row, RunRequest(repack=True, **request))


@settings(max_examples=300)
@given(cases())
def test_every_run_is_whole_steps_of_sound_rows_with_each_piece_once_an_epoch(case):
    run, request = case.plan(), case.request
    rows = listed(run.rows)
    assert len(rows) == len(run.epochs) == run.steps * request.step_rows > 0
    for row in rows:
        assert case.lengths[row].sum() <= case.width
        assert case.lengths[row].max() > 1
        assert len(row) <= (request.max_per_row or len(row))

    assert run.epochs.max() <= run.full_epochs
    for epoch in range(run.full_epochs + 1):
        mine = [row for row, number in zip(rows, run.epochs, strict=True) if number == epoch]
        pieces = sorted(piece for row in mine for piece in row)
        if epoch == run.full_epochs:
            assert len(set(pieces)) == len(pieces) < len(case.lengths)
        else:
            assert pieces == list(range(len(case.lengths)))
            assert len(mine) == len(case.rows) + (-len(case.rows) % request.step_rows if run.spread else 0)

    if run.spread:
        assert (np.ptp(run.epochs.reshape(run.steps, -1), axis=1) == 0).all()
        assert (np.diff(run.epochs) >= 0).all()
    if not request.repack:
        assert {tuple(row) for row in rows} <= {tuple(row) for row in listed(case.rows)}


@settings(max_examples=150)
@given(cases())
def test_a_run_is_as_long_as_asked(case):
    run, request = case.plan(), case.request
    if request.steps:
        assert run.steps == request.steps
    elif request.tokens:
        held = run.rows.sums(case.lengths)
        assert held[: -request.step_rows].sum() < request.tokens <= held.sum()
    else:
        epoch_rows = len(case.rows) + (-len(case.rows) % request.step_rows if run.spread else 0)
        steps = math.ceil(Fraction(str(request.epochs)) * epoch_rows) / request.step_rows
        assert run.steps == (math.floor(steps) if request.remainder == "drop" else math.ceil(steps))


@given(cases())
def test_the_plan_depends_on_the_seed_and_the_rows_but_not_on_how_pieces_are_numbered(case):
    stored = replace(
        case, rows=Rows(np.arange(len(case.lengths)), case.rows.ends), lengths=case.lengths[case.rows.order]
    )
    stored = replace(stored, lengths=stored.lengths.astype(np.int32))
    run, again = case.plan(), stored.plan()
    assert run.rows.order.tolist() == case.rows.order[again.rows.order].tolist()
    assert run.rows.ends.tolist() == again.rows.ends.tolist()
    assert run.epochs.tolist() == again.epochs.tolist()


@given(cases())
def test_planning_leaves_the_given_rows_alone(case):
    before = listed(case.rows)
    case.plan()
    assert listed(case.rows) == before


@given(cases())
def test_which_rows_share_a_step_depends_only_on_its_size(case):
    size = case.request.step_rows
    steps = [sorted(step) for step in by_step(case.plan())]
    for layout in ({"batch_size": size, "world_size": 1}, {"batch_size": 1, "world_size": size}):
        assert [sorted(step) for step in by_step(case.plan(grad_accum=1, **layout))] == steps


@given(cases())
def test_a_kept_order_is_the_given_rows_again_and_again(case):
    rows, given_rows = listed(case.plan(shuffle=False, repack=False).rows), listed(case.rows)
    assert rows == [given_rows[row % len(given_rows)] for row in range(len(rows))]


@given(cases())
def test_a_longer_run_begins_with_the_shorter_one(case):
    plain = {"epochs": None, "tokens": None, "buckets": (), "balance_steps": 0}
    assert by_step(case.plan(steps=50, **plain))[:7] == by_step(case.plan(steps=7, **plain))


def test_no_two_epochs_or_seeds_share_an_order():
    orders = [
        tuple(epoch) for seed in (0, 1) for epoch in padded(30, epochs=40, seed=seed).plan().rows.order.reshape(40, 30)
    ]
    assert len(set(orders)) == 80


def test_a_large_run_holds_every_piece_once_an_epoch():
    lengths = np.random.default_rng(0).integers(2, 65, 150_000)
    request = RunRequest(epochs=2, batch_size=2, world_size=7, repack=True, balance_steps=4)
    run = Case(pack_best(lengths, 128, max_per_row=None, seed=0).rows, lengths, 128, request).plan()
    assert run.rows.order.dtype == np.int32
    assert run.rows.sums(lengths).max() <= 128
    assert (np.sort(run.rows.order.reshape(2, -1)) == np.arange(len(lengths))).all()


def test_thousands_of_epochs_of_tiny_data_each_hold_every_piece():
    run = packed(4, 3, epochs=5000, batch_size=2).plan()
    assert run.full_epochs == 5000
    assert (np.sort(run.rows.order.reshape(5000, -1)) == np.arange(12)).all()


def test_a_fraction_of_an_epoch_is_exact():
    assert padded(10, epochs=1.1).plan().steps == 11
    half = padded(40, epochs=0.5, batch_size=4).plan()
    assert (half.steps, half.full_epochs, len(set(half.rows.order.tolist()))) == (5, 0, 20)


def test_only_the_last_step_repeats_rows_and_says_so():
    run = padded(10, epochs=3, batch_size=4).plan()
    assert Counter(np.bincount(run.rows.order).tolist()) == {3: 8, 4: 2}
    assert run.notes == ["repeated 2 rows to complete the last step"]


def test_only_the_last_step_drops_rows_and_says_so():
    run = padded(10, epochs=3, batch_size=4, remainder="drop").plan()
    assert Counter(np.bincount(run.rows.order).tolist()) == {3: 8, 2: 2}
    assert (run.full_epochs, run.notes) == (2, ["dropped the last 2 rows, short of a step of 4"])


def test_tokens_are_counted_as_given_and_not_by_the_room_they_take():
    case = padded(10, tokens=100)
    assert plan_run(case.rows, case.lengths, 2 * case.lengths, case.width, case.request).steps == 10


def test_spreading_ends_each_epoch_on_a_step():
    run = packed(30, 3, epochs=2, batch_size=4).plan()
    assert (run.spread, run.steps, run.warnings) == (True, 16, [])
    assert run.notes == ["spread each epoch over 32 rows instead of 30, to fill its last step"]


def test_an_explicit_remainder_turns_spreading_off():
    run = packed(30, 3, epochs=2, batch_size=4, remainder="repeat").plan()
    assert (run.spread, run.steps) == (False, 15)


@pytest.mark.parametrize("step_rows", range(3, 15))
def test_a_few_rows_spread_over_one_step_with_a_warning(step_rows):
    run = packed(2, 7, epochs=1, batch_size=step_rows).plan()
    assert (run.steps, sorted(run.rows.order.tolist())) == (1, list(range(14)))
    assert run.rows.counts.min() >= 1
    assert f"over {step_rows} rows instead of 2" in run.warnings[0]


def test_pieces_of_one_token_are_never_spread_into_a_row_of_their_own():
    case = replace(packed(5, 2, epochs=4, batch_size=4), lengths=np.tile([3, 1], 5))
    run = case.plan()
    assert (run.spread, run.steps) == (False, 5)
    assert "takes 8 rows, and there are only 5 pieces" in run.notes[0]


@pytest.mark.parametrize(
    "case", [padded(3, steps=9, batch_size=2, world_size=8), packed(3, 5, epochs=9, batch_size=16)]
)
def test_data_too_small_for_one_step_is_refused_with_the_numbers(case):
    with pytest.raises(VarprepError, match=r"fills 3 rows .* one step takes 16 \(--batch-size .* add data"):
        case.plan()


def test_a_run_that_would_be_dropped_whole_is_refused():
    with pytest.raises(VarprepError, match=r"--epochs 0\.1 is 2 rows, and one step takes 4"):
        padded(20, epochs=0.1, batch_size=4, remainder="drop").plan()


@pytest.mark.parametrize("extent", [{"steps": 10**15}, {"epochs": 1e14}, {"tokens": 5 * 10**15}])
def test_a_run_of_too_many_epochs_is_refused(extent):
    with pytest.raises(VarprepError, match=r"a run of 1,000,000,000,000,000 rows .* limit of 10,000 epochs"):
        padded(10, **extent).plan()


def test_a_run_too_long_for_the_scratch_folder_is_refused(monkeypatch):
    monkeypatch.setattr(large, "free_space", lambda: 10**6)
    with large.stored_in(str, 0), pytest.raises(VarprepError, match=r"a run of 90,000 rows .* MB to plan"):
        padded(10, epochs=9000).plan()
