"""Tasks on this machine: in threads, or in forked processes where Python code is the work."""

import contextlib
import gc
import itertools
import os
import queue
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from varprep.runtime import AHEAD, Item, Result, WorkerLostError, replies

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_KEPT_BYTES = 1 << 26
_YOUNG_OBJECTS = 500_000


@dataclass
class LocalExecutor:
    workers: int
    is_cluster: bool = False

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, holds_gil: bool = False
    ) -> Generator[Result, None, None]:
        rest = iter(items)
        first = list(itertools.islice(rest, self.workers))
        workers, everything = len(first), itertools.chain(iter(first), rest)
        del first
        if workers <= 1:
            yield from map(function, everything)
            return
        with contextlib.ExitStack() as stack:
            pool = ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            # A fork inherits the loaded tokenizer, and needs no `__main__` guard in the caller's script.
            # It is safe only on Linux.
            if holds_gil and sys.platform == "linux":
                function = stack.enter_context(_forked(function, workers))
            running: deque[Future[Result]] = deque()
            for item in everything:
                running.append(pool.submit(function, item))
                while running and (running[0].done() or len(running) >= AHEAD * workers):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def close(self) -> None:
        """Nothing outlives a `map`."""


@contextlib.contextmanager
def _forked(function: Callable[[Item], Result], count: int) -> Iterator[Callable[[Item], Result]]:
    """`function`, run in whichever of `count` child processes is idle. Call it from that many threads."""
    from multiprocessing.connection import Pipe

    idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()

    def call(item: Item) -> Result:
        child = idle.get()
        try:
            child.send(item)
            reply = child.recv_bytes()
        except (EOFError, OSError):
            raise WorkerLostError(
                "a worker process died: it was killed, or memory ran out. Run the command again, "
                "with fewer --workers if memory is short."
            ) from None
        finally:
            idle.put(child)
        result: Result = replies.unpack(reply)
        return result

    children, parent = [], os.getpid()
    try:
        for _ in range(count):
            ours, theirs = Pipe()
            # A signal that came just now would send the child up its parent's stack, or lose the child's id.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            try:
                if (pid := os.fork()) == 0:
                    _serve(function, theirs, parent)
                children.append(pid)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            idle.put(ours)
        yield call
    finally:
        # A program that ignores SIGCHLD has its children reaped for it.
        for pid in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _serve(function: Callable[[Any], Any], connection: "Connection", parent: int) -> NoReturn:
    try:
        import ctypes

        # A child that outlived a killed parent would keep the output's lock and the next stage's pipe.
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Every block needs the same large buffers. By default glibc gives them back, and each page faults again.
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 4)
            libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        # A block is up to a million small objects and no cycle, which the collector would walk again and again.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
        while os.getppid() == parent:
            connection.send_bytes(replies.attempt(function, connection.recv()))
    finally:
        os._exit(0)
