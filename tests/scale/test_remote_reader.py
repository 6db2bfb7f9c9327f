"""`varprep.open` of a URL, on moto's S3 server."""

import itertools
import multiprocessing
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import varprep
from tests import samples
from tests.scale.test_mocked_stores import hub, serving  # noqa: F401
from tests.scale.test_s3 import CUT, RESET, bucket, front, server  # noqa: F401
from tests.scale.trial import contents
from tests.store.test_layouts import CASES, LAYOUTS, build, plain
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
    monkeypatch.setattr("varprep.store.remote_ranges.read", counting)
    tokens = sum(batch["input_ids"].size for batch in varprep.open(f"{bucket.url}/{layout}").batches(rank=3))
    own = tokens * (12 if layout == "rendered" else 2)
    assert tokens == 8 * 8192 and own <= sum(fetched) < 1.8 * own


def rows_of(location, rank=2):
    return list(map(plain, varprep.open(location).batches(rank, 1)))


@pytest.mark.parametrize("layout", ["rendered", "linked"])
@pytest.mark.parametrize("fault", [(503, "SlowDown"), (403, "ExpiredToken"), RESET, CUT, "stall"], ids=str)
def test_failed_and_stalled_requests_change_nothing(large, bucket, front, monkeypatch, layout, fault):
    upload(bucket, large)
    monkeypatch.setattr(ranges, "_STALL", 0.5)
    reader, turn, over = varprep.open(f"{bucket.url}/{layout}"), itertools.count(), threading.Event()

    def rule(request):
        if next(turn) not in (0, 1, 6):  # the first is also the signed request's second try, by S3's own client
            return None
        if fault != "stall":
            return fault
        assert over.wait(10)
        return RESET

    front.rule, started = rule, time.monotonic()
    try:
        assert list(map(plain, reader.batches(2, 1))) == rows_of(large / "rendered")
        assert time.monotonic() - started < 10, "it waited for a stalled request"
    finally:
        over.set()


def test_the_body_of_a_redirect_is_not_data(bucket, front):
    bucket.put("file", data := bytes(range(256)) * 8)
    front.at("GET", "/file", lambda: (301, "PermanentRedirect"))
    assert ranges.read(f"{bucket.url}/file", [100], [1100]) == [data[100:1100]]


def test_a_web_server_gives_ranges_or_one_line(large, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ranges, "_PAUSES", (0, 0))
    held, moved = contents(large), []

    def answer(method, path, query, headers, body):
        return (301, {"moved": "x" * 100}) if moved else (200, held[path[1:]]) if path[1:] in held else (404, {})

    with serving(answer) as address:
        assert rows_of(f"{address}/rendered") == rows_of(f"{address}/indexed") == rows_of(large / "rendered")
        moved.append(True)
        with pytest.raises(varprep.VarprepError, match="answered with the status 301"):
            ranges.read(f"{address}/rendered/varprep.json", [10], [20])


@pytest.mark.parametrize("was_read", [False, True])
def test_shards_that_are_written_over_are_noticed_even_before_the_manifest_is(large, bucket, tmp_path, was_read):
    rows = varprep.pack(large / "store", seq_len=8192)
    varprep.repeat_epochs(rows, epochs=1, batch_size=1, world_size=16, seed=1, output=tmp_path / "rendered")
    upload(bucket, large)
    reader = varprep.open(f"{bucket.url}/rendered")
    if was_read:
        reader[0]
    for path in (tmp_path / "rendered/train").glob("*.arrow"):
        assert path.stat().st_size == (large / "rendered/train" / path.name).stat().st_size
        bucket.put(f"rendered/train/{path.name}", path.read_bytes())
    with pytest.raises(varprep.VarprepError, match="was replaced or changed after it was opened"):
        reader[1]


def test_a_missing_or_cut_shard_is_found_on_opening_with_or_without_a_listing(large, bucket, front):
    upload(bucket, large)
    path = "rendered/" + samples.manifest(large / "rendered")["splits"]["train"]["shards"][0]["data"]["path"]
    bucket.put(path, b"cut")
    with pytest.raises(varprep.VarprepError, match="has 3 bytes"):
        varprep.open(f"{bucket.url}/rendered")
    bucket.put(path, (large / path).read_bytes())
    front.rule = lambda request: (403, "AccessDenied") if "list-type" in request else None
    assert rows_of(f"{bucket.url}/rendered") == rows_of(large / "rendered")
    front.rule = None
    bucket.client.delete_object(Bucket=bucket.name, Key=path)
    with pytest.raises(varprep.VarprepError, match="is missing"):
        varprep.open(f"{bucket.url}/rendered")


FORKING = """
import gc, multiprocessing, sys, varprep

def work():
    reader[5]
    gc.collect()

from varprep.base import ranges
ranges._STALL = 100  # a request that hangs is not to be saved by another try
reader = varprep.open(sys.argv[1])
reader[0]
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
print(worker.exitcode, reader[9]["input_ids"].sum())
"""


def test_reads_go_on_after_a_fork_collects_garbage(large, server, monkeypatch):
    """On a server that keeps connections open, which moto's doesn't."""
    held = contents(large)
    with serving(lambda method, path, *others: (200, held[path.removeprefix("/bucket/")]), "HTTP/1.1") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        command = [sys.executable, "-c", FORKING, "s3://bucket/indexed"]
        said = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert said.split() == ["0", str(varprep.open(large / "rendered")[9]["input_ids"].sum())]


def test_a_fork_reads_while_its_parent_is_in_the_middle_of_a_read(large, bucket, front):
    upload(bucket, large)
    reader, arrived, over = varprep.open(f"{bucket.url}/rendered"), threading.Event(), threading.Event()
    reader[0]
    front.at("GET", ".arrow", lambda: arrived.set() or (over.wait(30) and None))
    parent = threading.Thread(target=lambda: reader[127])
    parent.start()
    assert arrived.wait(30)
    worker = multiprocessing.get_context("fork").Process(target=lambda: reader[126], daemon=True)
    worker.start()
    worker.join(8)
    over.set()
    parent.join()
    worker.kill()
    assert worker.exitcode == 0


@pytest.mark.parametrize(("layout", "token_bytes"), [("rendered", 12), ("indexed", 2)])
def test_from_the_hub_a_rank_fetches_at_most_twice_its_own_bytes(large, hub, layout, token_bytes):
    hub.files |= contents(large)
    code = "import sys, varprep; print(sum(b['input_ids'].sum() for b in varprep.open(sys.argv[1]).batches(3)))"
    command = [sys.executable, "-c", code, f"hf://datasets/someone/data/{layout}"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert int(said) == sum(batch["input_ids"].sum() for batch in varprep.open(large / layout).batches(3))
    assert 1 <= hub.sent / (8 * 8192 * token_bytes) <= 2


def test_a_store_that_stays_down_or_was_changed_gives_one_line(large, bucket, front, monkeypatch):
    upload(bucket, large)
    monkeypatch.setattr("varprep.base.ranges._PAUSES", (0, 0))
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
