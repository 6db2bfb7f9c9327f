"""`varprep.open` of a URL, on moto's S3 server."""

import itertools
import re
import time
from pathlib import Path

import pytest

import varprep
from tests import samples
from tests.formats.test_layouts import CASES, LAYOUTS, build, plain
from tests.scale.test_s3 import bucket, front, server  # noqa: F401
from varprep.base import ranges

# ruff: noqa: F811


def upload(bucket, folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.put(str(path.relative_to(folder)), path.read_bytes())


@pytest.mark.parametrize("case", ["examples", "buckets", "kto", "token columns"])
def test_a_url_gives_the_rows_of_the_folder(case, bucket, tmp_path):
    make, reading, stages = CASES[case]
    dataset, folders = build(tmp_path, make(61), reading, stages, shard_size=20_000)
    dataset.save(tmp_path / "compressed", compression="zstd")
    upload(bucket, tmp_path)
    local = varprep.open(folders["rendered"])
    rank = 1 if local.steps else 0
    for name in (*LAYOUTS, "compressed"):
        remote = varprep.open(f"{bucket.url}/{name}")
        assert list(map(plain, remote.batches(rank, 3))) == list(map(plain, local.batches(rank, 3)))
        assert plain(remote[5:9]) == plain(local[5:9])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("large"), {"epochs": 1, "batch_size": 1, "world_size": 16}
    records = [{"input_ids": [6 + (n * k) % 290 for k in range(8192)]} for n in range(1, 129)]
    build(folder, records, {}, [("pack", {"seq_len": 8192}), ("repeat_epochs", run)])
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_fetches_little_besides_its_own_rows(large, layout, bucket, monkeypatch):
    upload(bucket, large)
    fetched, read_ranges = [], ranges.read

    def counting(url, starts, stops):
        fetched.append(sum(stops) - sum(starts))
        return read_ranges(url, starts, stops)

    monkeypatch.setattr("varprep.base.ranges.read", counting)
    monkeypatch.setattr("varprep.formats.fetching.read", counting)
    tokens = sum(batch["input_ids"].size for batch in varprep.open(f"{bucket.url}/{layout}").batches(rank=3))
    own = tokens * (12 if layout == "rendered" else 2)
    assert tokens == 8 * 8192 and own <= sum(fetched) < 1.8 * own


def test_failed_and_slow_requests_change_nothing(large, bucket, front):
    upload(bucket, large)
    reader, turn = varprep.open(f"{bucket.url}/linked"), itertools.count()

    def rule(request):
        if (number := next(turn) % 5) == 0:
            time.sleep(0.2)
        return {1: (503, "SlowDown"), 3: (403, "ExpiredToken")}.get(number)  # botocore itself retries only the first

    front.rule = rule
    assert list(map(plain, reader.batches(2, 1))) == list(map(plain, varprep.open(large / "rendered").batches(2, 1)))
    assert next(turn) > 5


def test_a_store_that_stays_down_or_was_changed_gives_one_line(large, bucket, front, monkeypatch):
    upload(bucket, large)
    monkeypatch.setattr("varprep.base.ranges._PAUSES", (0,))
    reader = varprep.open(f"{bucket.url}/linked")
    front.rule = lambda request: (403, "AccessDenied")
    with pytest.raises(varprep.VarprepError, match="Check the address and your access"):
        next(reader.batches())
    front.rule = None
    path = samples.manifest(large / "store")["token_files"][0]["data"]["path"]
    bucket.put(f"store/{path}", (large / "store" / path).read_bytes()[::-1])
    with pytest.raises(varprep.VarprepError, match=re.escape(f"store/{path} does not match its checksums")):
        next(reader.batches())


def test_a_linked_dataset_names_a_remote_store_by_its_url(large, bucket, tmp_path):
    store = varprep.convert(large / "store", layout="indexed", output=f"{bucket.url}/store")
    for output in tmp_path / "rows", f"{bucket.url}/rows":
        rows = varprep.pack(store, seq_len=8192, layout="linked", output=output)
        assert plain(rows[:3]) == plain(varprep.pack(large / "store", seq_len=8192)[:3])
    assert samples.manifest(tmp_path / "rows")["token_files"][0]["folder"] == f"{bucket.url}/store"
    assert varprep.verify(f"{bucket.url}/rows", workers=1)["ok"]
    with pytest.raises(varprep.UsageError, match="Upload that first"):
        varprep.convert(large / "store", layout="linked", output=f"{bucket.url}/local")


def test_any_fsspec_url_opens(large):
    assert plain(varprep.open(f"file://{large}/linked")[7:9]) == plain(varprep.open(large / "rendered")[7:9])
