import contextlib
import copyreg
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest

from varprep.errors import RecordError
from varprep.runtime import WorkerLostError
from varprep.runtime.local import LocalExecutor

forks = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads")
every_way = pytest.mark.parametrize(("workers", "holds_gil"), [(1, False), (3, False), (3, True)])


@every_way
def test_results_keep_their_order_and_items_are_drawn_only_a_little_ahead(workers, holds_gil):
    drawn, results = [], []
    items = (drawn.append(item) or item for item in range(50))
    for result in LocalExecutor(workers).map(lambda item: item * item, items, holds_gil=holds_gil):
        assert len(drawn) <= len(results) + 8 * workers
        results.append(result)
    assert results == [item * item for item in range(50)]


@every_way
def test_the_first_failing_task_raises_its_own_error(workers, holds_gil):
    def task(item):
        if item >= 4:
            raise RecordError("odd", f"item {item}")

    with pytest.raises(RecordError, match="item 4"):
        list(LocalExecutor(workers).map(task, range(20), holds_gil=holds_gil))


@forks
def test_an_error_that_cannot_be_pickled_still_says_what_happened(monkeypatch):
    monkeypatch.delitem(
        copyreg.dispatch_table, TypeError, raising=False
    )  # importing Dask changes how errors are pickled

    def task(item):
        raise ValueError("stuck", threading.Lock())

    with pytest.raises(TypeError, match="pickle") as caught:
        list(LocalExecutor(2).map(task, range(4), holds_gil=True))
    assert "ValueError: ('stuck'" in str(caught.value.__cause__)


@forks
def test_closing_the_results_leaves_no_process_and_no_thread():
    threads = set(threading.enumerate())
    with contextlib.closing(LocalExecutor(2).map(lambda item: os.getpid(), range(10**9), holds_gil=True)) as results:
        children = {next(results) for _ in range(20)}
    assert os.getpid() not in children
    assert not [pid for pid in children if os.path.exists(f"/proc/{pid}")]
    assert set(threading.enumerate()) <= threads


@pytest.fixture(params=[signal.SIG_DFL, signal.SIG_IGN], ids=["waited for", "reaped by the system"])
def reaping(request):
    before = signal.signal(signal.SIGCHLD, request.param)
    yield
    signal.signal(signal.SIGCHLD, before)


@forks
def test_a_worker_that_dies_is_an_error_and_not_a_hang(reaping):
    with pytest.raises(WorkerLostError):
        list(LocalExecutor(2).map(lambda item: item == 5 and os._exit(0), range(20), holds_gil=True))


@forks
def test_a_worker_that_dies_while_tasks_wait_is_an_error_and_not_a_hang(reaping):
    def items():
        for item in range(20):
            yield item
            time.sleep(0.02)  # for the pool to fill its queue

    with pytest.raises(WorkerLostError):
        list(
            LocalExecutor(2).map(lambda item: time.sleep(3600 if item else 0.5) or os._exit(0), items(), holds_gil=True)
        )


@forks
def test_a_worker_that_dies_halfway_through_a_result_is_an_error_and_not_a_hang(reaping):
    def task(item):
        if item == 3:
            multiprocessing.connection.Connection._send_bytes = lambda self, _: (self._send(b"\1" * 9), os._exit(0))
        return item

    with pytest.raises(WorkerLostError):
        list(LocalExecutor(2).map(task, range(20), holds_gil=True))


@forks
def test_closing_stops_tasks_that_are_running_or_half_sent():
    others = set(multiprocessing.active_children())
    items = [(0, b""), *[(3600, bytes(1 << 20))] * 9]
    with contextlib.closing(LocalExecutor(2).map(lambda item: time.sleep(item[0]), items, holds_gil=True)) as results:
        next(results)
    assert set(multiprocessing.active_children()) <= others


@forks
def test_a_daemon_which_may_have_no_children_uses_threads(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert set(LocalExecutor(2).map(lambda item: os.getpid(), range(4), holds_gil=True)) == {os.getpid()}
