"""A real `dask scheduler` and two `dask worker` processes on loopback, each in a folder of its own."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import varprep
from tests.read.test_token_files import write_megatron, write_olmo
from tests.samples import WORDS, chats, ids_of, shard_bytes, table, texts, tiny_tokenizer, write_jsonl
from tests.scale.trial import Trial, contents, markers, run, until
from varprep.plan.steps import row_pools
from varprep.transforms.planner import repack_tasks

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "500ms"}


class Cluster:
    def __init__(self, folder):
        self._folder, self._processes, self.workers = folder, [], []
        note = folder / "scheduler.json"
        # The scheduler has to do without varprep.
        (folder / "without/varprep").mkdir(parents=True)
        (folder / "without/varprep/__init__.py").write_text("raise ImportError('not installed')")
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", note, first=folder / "without")
        until(lambda: note.exists() and note.read_text().endswith("}"))
        self.address = json.loads(note.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def _start(self, *arguments, first=None):
        home = self._folder / f"process-{len(self._processes)}"
        home.mkdir()
        path = os.pathsep.join(map(str, [first or home, Path(__file__).parents[2]]))
        with open(home / "log", "w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *LOOPBACK, "--preload", "tests.scale.dask_preload"],
                cwd=home,
                env={**os.environ, "PYTHONPATH": path, "DASK_TEMPORARY_DIRECTORY": str(home)},
                stderr=log,
            )
        process.home = home
        self._processes.append(process)
        return process

    def add_worker(self, *, has_varprep=True):
        options = ["--nthreads", "1", "--no-nanny"]
        worker = self._start("worker", self.address, *options, first=None if has_varprep else self._folder / "without")
        self.workers.append(worker)
        return worker

    def settle(self, count):
        """Start or kill workers until there are `count`."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) > count:
            self.workers[-1].kill()
            self.workers.pop().wait()
        while len(self.workers) < count:
            self.add_worker()
        until(lambda: len(self.client.nthreads()) == count)
        return self

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    return started.settle(2)


@contextlib.contextmanager
def wiretap(address):
    """Gives an address that leads to `address`, all the bytes that pass either way, and a way to cut the line."""
    heard, ends = [], []

    def relay(source, sink):
        heard.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                stream.extend(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", address.rpartition(":")[2]))
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    ends.append(pair[0])
                    threading.Thread(target=relay, args=pair, daemon=True).start()

    def cut():
        for end in [listener, *ends]:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", heard, cut
    finally:
        cut()


def one_line(trial):
    (line,) = trial.said.splitlines()
    return line


def test_every_task_of_every_stage_runs_on_the_cluster_and_gives_the_local_bytes(cluster, shelf, tmp_path):
    """All paths are relative, and the workers are in other folders."""
    stages = [
        "tokenize chats.jsonl more.jsonl.gz --tokenizer tokenizer -o 1",
        "truncate 1 --max-length 30 -o 2",
        "split 2 --validation 20 -o 3",
        "mix 3 3 -o 4 --temp-dir scratch",
        "sort 4 --by length -o 5",
        "pad 5 --seq-len 32 -o 6",
        "pack 4 --seq-len 64 -o 7",
        "repeat-epochs 7 --epochs 2 --memory 20KB --shard-size 300KB -o 8",
        "export 7 --to parquet -o 9",
        "filter 4 --where 'line > 9' -o 10",
        "dedup 10 --near 0.8 -o 11",
        "decontaminate 11 --against more.jsonl.gz -o 12",
    ]
    work = tmp_path / "work"
    for place, flag in (("local", ""), ("clustered", f"--scheduler {cluster.address}")):
        shutil.copytree(shelf / "tokenizer", work / "tokenizer")
        write_jsonl(work / "chats.jsonl", chats(300))
        subprocess.run(["gzip", "-n", write_jsonl(work / "more.jsonl", chats(100, seed=1))], check=True)
        for stage in stages:
            assert bool(run(f"{stage} {flag}", work, environment={"SOURCE_DATE_EPOCH": "0"}).tasks) != bool(flag)
        work.rename(tmp_path / place)
    assert contents(tmp_path / "clustered") == contents(tmp_path / "local")


def test_no_token_passes_the_scheduler_and_the_tokenizer_passes_once(cluster, shelf, tmp_path):
    rng = random.Random(0)
    records = [{"text": " ".join(rng.choices(WORDS, k=10_000))} for _ in range(100)]
    write_jsonl(tmp_path / "long.jsonl", records)
    stages = [{"pack": {"seq-len": 16384}}, {"repeat-epochs": {"epochs": 1}}]
    recipe = {"inputs": "long.jsonl", "tokenizer": f"{shelf}/tokenizer", "stages": stages, "shard-size": "4MB"}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with wiretap(cluster.address) as (address, heard, _):
        trial = run(f"run recipe.yaml -o out --memory 1MB --scheduler {address}", tmp_path)
    traffic = b"".join(heard)
    assert not trial.tasks
    assert len(traffic) < 300_000  # the tokens alone take 2 MB
    assert traffic.count((shelf / "tokenizer/tokenizer.json").read_bytes()) == 1
    for record in records:
        ids = ids_of(record["text"])[100:110]
        assert not any(np.array(ids, kind).tobytes() in traffic for kind in ("<u2", "<i4"))
    # The encoder has one record of each form, to try its remedies on.
    assert [record for record in records if record["text"][100:160].encode() in traffic] == records[:1]


def test_only_a_few_tasks_are_in_flight_and_a_tasks_error_comes_back_as_it_is(cluster, tmp_path):
    from varprep.runtime.cluster import ClusterExecutor

    drawn = []
    with contextlib.closing(ClusterExecutor(cluster.address, [str(tmp_path)])) as executor:
        for number, result in enumerate(executor.map(str, (drawn.append(item) or item for item in range(30)))):
            assert result == str(number)
            assert len(drawn) <= number + 16
        assert number == 29
        with pytest.raises(FileNotFoundError, match="nowhere"):
            list(executor.map(os.stat, [tmp_path, tmp_path / "nowhere", tmp_path]))
    assert not os.listdir(tmp_path)
    until(lambda: not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_bad_record_on_a_worker_is_named_and_nothing_is_left(cluster, commands, shelf, tmp_path):
    lines = (shelf / "text.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "text.jsonl").write_text("".join([*lines[:400], "{broken\n", *lines[400:]]))
    command = commands["tokenize"].replace(f"{shelf}/text.jsonl", "text.jsonl")
    assert "text.jsonl line 401" in one_line(run(f"{command} -o out --scheduler {cluster.address}", tmp_path, status=1))
    assert os.listdir(tmp_path) == ["text.jsonl"]


def test_a_worker_with_another_version_is_refused(cluster, commands, tmp_path, monkeypatch):
    import varprep

    monkeypatch.setattr("varprep.runtime.dask_worker.__version__", "99.0")
    with pytest.raises(varprep.VarprepError, match=rf"has varprep {varprep.__version__}, not 99\.0"):
        varprep.sort(commands["pack"].split()[1], by="length", output=tmp_path / "out", scheduler=cluster.address)


def test_a_worker_that_does_not_share_the_storage_is_refused(cluster, commands, tmp_path):
    """Each process has a memory:// of its own, as each machine has a /tmp."""
    command = f"{commands['pack']} -o out --temp-dir memory://scratch --scheduler {cluster.address}"
    assert "does not see memory://scratch/" in one_line(run(command, tmp_path, status=1))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mishap", ["cut", "Ctrl-C"])
def test_a_run_that_is_cut_off_or_interrupted_says_so_and_resumes(mishap, cluster, commands, clean, tmp_path):
    command = f"{commands['tokenize']} -o out --scheduler"
    holds = [worker.home / "hold" for worker in cluster.workers]
    with wiretap(cluster.address) as (address, _, cut):
        for hold in holds:
            hold.write_text("/train/.data-")
        trial = Trial(f"{command} {address}", tmp_path, environment=IMPATIENT)
        until(lambda: len(markers(tmp_path)) == 6 and any(cluster.client.processing().values()))
        if mishap == "cut":
            cut()
        else:
            os.kill(trial.process.pid, signal.SIGINT)
        until(lambda: not any(cluster.client.processing().values()))
        for hold in holds:
            hold.unlink()
        line = one_line(trial.wait(1 if mishap == "cut" else 130))
    assert ("the connection was lost" if mishap == "cut" else "interrupted") in line
    assert "reused 6 of 6" in run(f"{command} {cluster.address}", tmp_path).said
    assert contents(tmp_path / "out") == contents(clean["tokenize"][1])


@pytest.mark.parametrize("doom", [".ids.", "/train/.data-"])
def test_a_worker_that_is_killed_mid_run_changes_nothing(doom, cluster, commands, clean, tmp_path):
    (cluster.workers[0].home / "doom").write_text(doom)
    run(f"{commands['run']} -o out --scheduler {cluster.address}", tmp_path)
    assert cluster.workers[0].poll() == -signal.SIGKILL
    assert contents(tmp_path / "out") == contents(clean["run"][1])
    assert os.listdir(tmp_path) == ["out"]


def test_a_worker_that_joins_later_takes_over_from_the_last_one(started, commands, clean, tmp_path):
    (only,) = started.settle(1).workers
    (only.home / "doom").write_text("/train/.data-00001")
    trial = Trial(f"{commands['tokenize']} -o out --scheduler {started.address}", tmp_path)
    only.wait(60)
    started.add_worker()
    trial.wait()
    assert contents(tmp_path / "out") == contents(clean["tokenize"][1])


def test_a_run_that_loses_all_workers_says_so_and_can_be_finished_locally(started, commands, clean, tmp_path):
    (only,) = started.settle(1).workers
    (only.home / "doom").write_text("/train/.data-00001")
    command = f"{commands['tokenize']} -o out"
    for _ in range(2):  # during the run, and then from its start
        failed = run(f"{command} --scheduler {started.address}", tmp_path, status=1, environment=IMPATIENT)
        assert "the cluster has no workers" in one_line(failed)
    finished = markers(tmp_path)
    assert len(finished) >= 6
    assert not finished & run(command, tmp_path).tasks.keys()
    assert contents(tmp_path / "out") == contents(clean["tokenize"][1])


def test_a_worker_without_varprep_is_refused(started, commands, tmp_path):
    started.settle(0).add_worker(has_varprep=False)
    failed = run(f"{commands['pack']} -o out --scheduler {started.address}", tmp_path, status=1)
    assert "lacks varprep" in one_line(failed)
    started.settle(0)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "nonsense://127.0.0.1:{port}", "127.0.0.1:port"])
def test_an_address_where_no_scheduler_answers_is_one_line(address, commands, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = f"{commands['pack']} -o out --scheduler {address.format(port=deaf.getsockname()[1])}"
        assert "no Dask scheduler answers" in one_line(run(command, tmp_path, status=1, environment=IMPATIENT))
    assert not os.listdir(tmp_path)


def test_the_workers_repack_the_pools_of_a_run_into_the_same_bytes(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(row_pools, "_POOL_PIECES", 100)
    monkeypatch.setattr(row_pools, "_POOL_ROWS", 4)
    monkeypatch.setattr(repack_tasks, "TASK_PIECES", 300)
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", texts(900)), tokenizer=tiny_tokenizer())
    varprep.pack(examples, seq_len=128, output=tmp_path / "rows")
    varprep.repeat_epochs(tmp_path / "rows", epochs=2, output=tmp_path / "here")
    monkeypatch.delattr(row_pools.RowPool, "repacked")  # only the workers have it now
    varprep.repeat_epochs(tmp_path / "rows", epochs=2, scheduler=cluster.address, output=tmp_path / "there")
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


@pytest.mark.parametrize("is_file", [True, False])
def test_workers_run_a_map_that_they_have_no_copy_of(cluster, shelf, tmp_path, monkeypatch, is_file):
    monkeypatch.chdir(tmp_path)
    Path("shape.py").write_text("def twice(record):\n    return [record, record]\n")
    options = {
        "tokenizer": shelf / "tokenizer",
        "map": "shape.py:twice" if is_file else lambda record: [record, record],
    }
    varprep.tokenize(shelf / "text.jsonl", output=tmp_path / "here", **options)
    varprep.tokenize(shelf / "text.jsonl", output=tmp_path / "there", scheduler=cluster.address, **options)
    assert len(table(tmp_path / "there")) == 2400 and shard_bytes(tmp_path / "there") == shard_bytes(tmp_path / "here")


@pytest.mark.parametrize("write", [write_megatron, write_olmo])
def test_workers_read_their_own_blocks_of_a_file_of_tokens(cluster, tmp_path, write):
    documents = [ids_of(record["text"]) for record in texts(9000)]
    file = write(tmp_path / ("a.npy" if write is write_olmo else "a.bin"), documents, "int32")
    varprep.tokenize(file, tokenizer=tiny_tokenizer(), scheduler=cluster.address, output=tmp_path / "out")
    assert table(tmp_path / "out")["input_ids"].to_pylist() == documents
