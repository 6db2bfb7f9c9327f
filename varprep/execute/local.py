"""Tasks on this machine: in threads, or in forked processes where Python code is the work."""

import contextlib
import itertools
import os
import queue
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from varprep.execute import Item, Result, WorkerLostError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_AHEAD = 3  # tasks handed out for each worker, so that one slow task doesn't idle the others
_PR_SET_PDEATHSIG = 1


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
                while running and (running[0].done() or len(running) >= _AHEAD * workers):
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
            outcome, error = child.recv()
        except (EOFError, OSError):
            raise WorkerLostError(
                "a worker process died: it was killed, or memory ran out. Run the command again, "
                "with fewer --workers if memory is short."
            ) from None
        finally:
            idle.put(child)
        if error is not None:
            raise error
        result: Result = outcome
        return result

    children, parent = [], os.getpid()
    try:
        for _ in range(count):
            ours, theirs = Pipe()
            if (pid := os.fork()) == 0:
                _serve(function, theirs, parent)
            children.append(pid)
            theirs.close()
            idle.put(ours)
        yield call
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _serve(function: Callable[[Any], Any], connection: "Connection", parent: int) -> NoReturn:
    try:
        import ctypes

        # A child that outlived a killed parent would keep the output's lock and the next stage's pipe.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        while os.getppid() == parent:
            item = connection.recv()
            try:
                reply: tuple[Any, Exception | None] = function(item), None
            except Exception as error:
                error.__dict__["worker_traceback"] = traceback.format_exc()
                reply = None, error
            connection.send(reply)
    finally:
        os._exit(0)
