"""Tasks on this machine: in threads, or in forked processes where Python code is the work."""

import contextlib
import contextvars
import ctypes
import gc
import itertools
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from varprep.base.allocator import keep_freed_buffers
from varprep.runtime import AHEAD, Item, Result, WorkerLostError

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_function: Callable[[Any], Any]  # in a forked worker, what it runs


@dataclass
class LocalExecutor:
    workers: int
    memory: int = 0
    """The bytes that all workers together may use."""
    is_cluster: bool = False

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, holds_gil: bool = False, ahead: int = AHEAD
    ) -> Generator[Result, None, None]:
        first = list(itertools.islice(rest := iter(items), self.workers))
        workers, everything = len(first), itertools.chain(iter(first), rest)
        del first
        if workers <= 1:
            yield from map(function, everything)
            return
        with contextlib.ExitStack() as stack:
            if holds_gil and _can_fork():
                pool, children = stack.enter_context(_forked_pool(function, workers, self.memory // workers))
                function = _run
            else:
                pool, children = (
                    ThreadPoolExecutor(workers, initializer=_inherit, initargs=(contextvars.copy_context(),)),
                    [],
                )
                stack.callback(pool.shutdown, cancel_futures=True)
            running: deque[Future[Result]] = deque()
            for item in everything:
                running.append(pool.submit(function, item))
                while running and (running[0].done() or len(running) >= ahead * workers):
                    yield _result(running.popleft(), children)
            while running:
                yield _result(running.popleft(), children)

    def close(self) -> None:
        """Does nothing: each `map` ends its own workers."""


def _inherit(context: contextvars.Context) -> None:
    """Give a new thread its command's context, so that it keeps large arrays in the same scratch folder."""
    for variable, value in context.items():
        variable.set(value)


def _result(task: Future[Result], children: list[Any]) -> Result:
    # The pool doesn't notice a worker that dies halfway through sending a result.
    while not wait([task], timeout=1).done:
        if any(map(_has_ended, children)):
            raise BrokenExecutor
    return task.result()


def _has_ended(child: Any) -> bool:
    """If the caller ignores SIGCHLD, the system reaps a dead child, and `is_alive` stays true for ever."""
    from multiprocessing import connection

    return bool(connection.wait([child.sentinel], timeout=0))


def _kill(children: list[Any]) -> None:
    """`kill_workers` of Python 3.14."""
    for child in children:
        child.kill()
    for child in children:
        child.join()
        if child.is_alive():  # see `_has_ended`; the pool would try without end to tell it to stop
            child._popen.returncode = -signal.SIGKILL


def _can_fork() -> bool:
    """A fork inherits the tokenizer, and needs no `__main__` guard in the caller's script. It is safe only on Linux."""
    import multiprocessing

    return sys.platform == "linux" and not multiprocessing.current_process().daemon


@contextlib.contextmanager
def _forked_pool(function: Callable[[Any], Any], workers: int, memory: int) -> Iterator[tuple[Any, list[Any]]]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    context = multiprocessing.get_context("fork")
    pool: Any = ProcessPoolExecutor(workers, context, _start, (function, os.getpid(), memory))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until each worker has its own handlers
    try:
        try:
            pool.submit(int)  # the first task forks them all
            # While this process holds the workers' ends of the pipes too, the pool waits for ever on dead workers.
            pool._call_queue._reader.close()
            pool._result_queue._writer.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield pool, list(pool._processes.values())
    except BrokenExecutor as error:
        raise WorkerLostError(
            "a worker process died: it was killed, or memory ran out. Run the command again, "
            "with fewer --workers if memory is short."
        ) from error
    finally:
        _kill(list(pool._processes.values()))
        pool.shutdown()


def _start(function: Callable[[Any], Any], parent: int, memory: int) -> None:
    global _function
    _function = function
    # A worker that outlived a killed parent would keep the next stage's pipe open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    keep_freed_buffers(memory)
    # A block is up to a million small objects and no cycle, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(500_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _run(item: Any) -> Any:
    return _function(item)
