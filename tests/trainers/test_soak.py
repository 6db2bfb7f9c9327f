"""A whole run from a real S3 server, moto's, through a loader with workers, while one request in twenty goes wrong."""

import collections
import random
import time

import pytest

import varprep
from tests import samples
from tests.samples import table
from tests.scale.test_remote_reader import upload
from tests.scale.test_s3 import CUT, RESET, bucket, front, server  # noqa: F401
from varprep.integrations.torch import loader

# ruff: noqa: F811

STALL = 0.5
FAULTS = [(500, "InternalError"), (503, "SlowDown"), (403, "ExpiredToken"), (301, "Moved"), RESET, CUT, "stall"]


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
def test_a_run_has_the_right_rows_though_requests_fail_and_stall(bucket, front, tmp_path, monkeypatch, layout):
    monkeypatch.setattr("varprep.base.ranges._STALL", STALL)
    texts = varprep.tokenize(samples.texts(1200, most=1500), tokenizer=samples.tiny_tokenizer())
    run = varprep.repeat_epochs(varprep.pack(texts, seq_len=2048), epochs=1, world_size=2, grad_accum=4)
    run.save(tmp_path / "upload/run", layout=layout, shard_size=100_000 if layout == "indexed" else 1_000_000)
    upload(bucket, tmp_path / "upload")
    rows = table(run.save(tmp_path / "rendered"))["input_ids"].to_pylist()
    batches, rng, injected = loader(f"{bucket.url}/run", rank=1, num_workers=2), random.Random(0), collections.Counter()

    def rule(request):
        if rng.random() >= 0.05:
            return None
        injected[fault := FAULTS[injected.total() % len(FAULTS)]] += 1
        if fault != "stall":
            return fault
        time.sleep(3 * STALL)
        return RESET

    front.rule, found = rule, []
    for step in batches.steps():
        found += [row for batch in step.batches for row in batch["input_ids"].tolist()]
        state = batches.state_dict()
    assert found == rows[1::2]
    assert state["row"] == len(rows) and injected.keys() == set(FAULTS)
