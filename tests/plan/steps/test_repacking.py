import json
from itertools import combinations, pairwise

import numpy as np
import pytest

from varprep.plan.packing import pack_best
from varprep.plan.rows import Rows
from varprep.plan.steps import RunRequest, plan_run


def repacked_epochs(rows, lengths, width, max_per_row=None):
    run = plan_run(rows, lengths, lengths, width, RunRequest(epochs=3, repack=True, max_per_row=max_per_row))
    assert len(run.rows) == 3 * len(rows)
    assert run.rows.sums(lengths).max() <= width
    return [run.rows.slice(epoch * len(rows), (epoch + 1) * len(rows)) for epoch in range(3)]


def companions(rows):
    return {pair for row in np.split(rows.order, rows.ends[:-1]) for pair in combinations(sorted(row.tolist()), 2)}


def repeated_share(lengths, width, max_per_row=None):
    """Of the pairs that share a row in an epoch, the share that did in the epoch before: the worse of two seams."""
    lengths = np.concatenate([np.full((lengths // width).sum(), width), lengths % width])
    lengths = lengths[lengths > 1]
    rows = pack_best(lengths, width, max_per_row=max_per_row, seed=0).rows
    epochs = map(companions, repacked_epochs(rows, lengths, width, max_per_row))
    share = max(len(before & after) / len(after) for before, after in pairwise(epochs))
    print(f"{share:.1%} of companions repeated at width {width}")
    return share


@pytest.mark.parametrize("width", [512, 1024, 2048])
def test_few_companions_meet_again_on_c4(data, gpt2_lengths, width):
    texts = [json.loads(line)["text"] for line in (data / "c4_demo.jsonl").read_bytes().splitlines()]
    assert repeated_share(gpt2_lengths(texts), width) < 0.1


@pytest.mark.parametrize("width", [512, 1024, 2048])
def test_few_companions_meet_again_on_gsm8k(data, width):
    lengths, counts = np.loadtxt(data / "lengths" / "gsm8k.csv", int, delimiter=",", skiprows=1, unpack=True)
    assert repeated_share(np.repeat(lengths, counts), width) < 0.1


@pytest.mark.parametrize(
    ("width", "median", "max_per_row"), [(2048, 300, None), (2048, 500, 3), (131_072, 15_000, None)]
)
def test_few_companions_meet_again_when_lengths_are_rare(width, median, max_per_row):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, 1500).astype(int)
    assert repeated_share(lengths, width, max_per_row) < 0.1


def test_a_large_epoch_repacks_its_shared_rows_and_keeps_every_piece(monkeypatch):
    monkeypatch.setattr("varprep.plan.steps.row_pools._POOL_PIECES", 2000)
    texts = np.random.default_rng(0).lognormal(np.log(400), 1.2, 3000).astype(int)
    assert repeated_share(texts, 256) < 0.1
    for rests in (texts % 254 + 2, [7], []):
        lengths = np.append(np.full(3000, 256), rests).astype(int)
        for epoch in repacked_epochs(pack_best(lengths, 256, max_per_row=None, seed=0).rows, lengths, 256):
            assert sorted(epoch.order.tolist()) == list(range(len(lengths)))


def test_rows_of_tiny_pieces_are_broken_up():
    counts = np.array([256] * 20 + [4] * 2000)
    cuts = np.random.default_rng(0).integers(-50, 50, (2000, 3)) + np.array([128, 256, 384])
    lengths = np.concatenate([np.full(20 * 256, 2), np.diff(cuts, prepend=0, append=512).ravel()])
    for epoch in repacked_epochs(Rows(np.arange(len(lengths)), counts.cumsum()), lengths, 512):
        assert np.sort(epoch.counts)[-20:].mean() < 220


def test_rows_that_cannot_trade_stay_sound():
    lengths = np.array([2, 98, 13, 87, 100, 41, 59])
    rows = Rows(np.arange(7), np.array([2, 4, 5, 7]))
    for epoch in repacked_epochs(rows, lengths, 100):
        assert companions(epoch) == companions(rows)
