import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from varprep.plan.rows import Rows
from varprep.plan.steps import RunRequest, plan_run


def bucketed(lengths, buckets, **request):
    return plan_run(Rows.singles(len(lengths)), lengths, lengths, buckets[-1], RunRequest(buckets=buckets, **request))


@given(
    lengths=st.lists(st.integers(2, 64), min_size=6, max_size=80).map(np.array),
    batch_size=st.integers(1, 3),
    shuffle=st.booleans(),
    balance_steps=st.sampled_from([0, 1, 4]),
)
def test_each_step_has_the_narrowest_width_that_holds_it(lengths, batch_size, shuffle, balance_steps):
    buckets = (8, 20, 64)
    run = bucketed(
        lengths, buckets, epochs=2.5, batch_size=batch_size, world_size=2, shuffle=shuffle, balance_steps=balance_steps
    )
    for pieces, widths in zip(run.rows.order.reshape(run.steps, -1), run.widths.reshape(run.steps, -1), strict=True):
        assert set(widths.tolist()) == {min(width for width in buckets if width >= lengths[pieces].max())}


def test_only_leftovers_move_to_a_wider_bucket():
    lengths = np.repeat([8, 16, 32], [10, 9, 5])
    assert sorted(bucketed(lengths, (8, 16, 32), epochs=1, batch_size=4).widths[::4]) == [8, 8, 16, 16, 32, 32]


def test_steps_do_not_come_in_length_order():
    lengths = np.random.default_rng(0).integers(2, 65, 4000)
    widths = bucketed(lengths, (16, 32, 48, 64), epochs=1, batch_size=4).widths[::4]
    assert abs(np.corrcoef(widths, np.arange(len(widths)))[0, 1]) < 0.1
    assert (np.diff(widths) != 0).mean() > 0.7


def test_epochs_interleave_only_near_a_seam():
    lengths = np.random.default_rng(0).integers(2, 65, 1001)
    run = bucketed(lengths, (16, 32, 64), epochs=3, batch_size=4)
    strays = np.flatnonzero(run.epochs != np.arange(len(run.epochs)) // 1001)
    assert np.abs((strays + 500) % 1001 - 500).max() <= 4 * 4


def test_without_buckets_there_are_no_widths():
    lengths = np.array([2, 3])
    assert plan_run(Rows.singles(2), lengths, lengths, 8, RunRequest(epochs=1)).widths is None


def test_buckets_at_least_halve_the_padding_of_preference_pairs(data, gpt2_lengths):
    pairs = json.loads((data / "dpo_en_demo.json").read_bytes())
    sides = np.array(
        [
            gpt2_lengths("\n".join(turn["value"] for turn in [*pair["conversations"], pair[side]]) for pair in pairs)
            for side in ("chosen", "rejected")
        ]
    ).clip(max=2048)
    run = bucketed(sides.max(axis=0), (256, 512, 1024, 2048), epochs=1, batch_size=4)
    share = (2 * run.widths.sum() - sides.sum()) / (2048 * sides.size - sides.sum())
    print(f"buckets leave {share:.0%} of the padding")
    assert share < 0.5


def test_a_long_run_pads_hardly_more_than_if_each_row_had_its_own_bucket():
    lengths = np.random.default_rng(0).integers(2, 65, 300_000)
    run = bucketed(lengths, (16, 32, 48, 64), epochs=1, batch_size=2, world_size=2, balance_steps=3)
    assert (np.sort(run.rows.order) == np.arange(len(lengths))).all()
    assert (run.widths >= lengths[run.rows.order]).all()
    assert run.widths.sum() < 1.001 * (-(-lengths // 16) * 16).sum()
