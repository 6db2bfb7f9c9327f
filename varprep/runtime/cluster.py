"""Tasks on a Dask cluster. The scheduler sees only plans and results, as bytes, and needs no varprep."""

import contextlib
import itertools
import logging
import pickle
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from varprep.base import files
from varprep.errors import VarprepError
from varprep.runtime import AHEAD, Item, Result, WorkerLostError, dask_worker

_PROBE = ".cluster-probe"


@dataclass
class _SubmittedTask:
    item: bytes
    future: Any
    """Gives a reply, or the address of a worker that has not been sent the function."""


class ClusterExecutor:
    is_cluster = True

    def __init__(self, address: str, shared: Sequence[str]) -> None:
        """`shared` are the folders that every worker must see as this process does."""
        try:
            import distributed
            from dask import config, utils
        except ImportError as error:
            raise VarprepError("--scheduler needs Dask. Install varprep with its [dask] extra.") from error
        self._name, self._dask = f"--scheduler {files.redact(address)}", distributed
        self._patience = utils.parse_timedelta(config.get("distributed.comm.timeouts.connect"))
        self._probes = [files.join(folder, f"{_PROBE}-{uuid.uuid4().hex}") for folder in shared]
        with contextlib.ExitStack() as stack:
            # Dask logs with tracebacks what is reported here in a line.
            for log in map(logging.getLogger, ("distributed", "distributed.client")):
                stack.callback(log.setLevel, log.level)
                log.setLevel(logging.CRITICAL + 1)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about versions, which are checked below where they matter
                    self._client = stack.enter_context(distributed.Client(address, set_as_default=False))
            except (OSError, ValueError, RuntimeError) as error:
                raise VarprepError(
                    f"{self._name}: no Dask scheduler answers there. Give the address that `dask scheduler` prints."
                ) from error
            for probe in self._probes:
                files.write(probe, b"\n")
                stack.callback(files.remove, probe)
            with self._reaching():
                self._count_workers()
            self._closing = stack.pop_all()

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, holds_gil: bool = False, ahead: int = AHEAD
    ) -> Generator[Result, None, None]:
        key, rest = uuid.uuid4().hex, iter(items)
        parcel = key, dask_worker.versions(), self._probes, pickle.dumps((function, holds_gil))
        running: deque[_SubmittedTask] = deque()
        try:
            with self._reaching():
                self._send(parcel, None)
            while True:
                for item in itertools.islice(rest, max(0, ahead * self.workers - len(running))):
                    with self._reaching():
                        running.append(self._submit(key, pickle.dumps(item, pickle.HIGHEST_PROTOCOL)))
                if not running:
                    return
                with self._reaching():
                    while isinstance(reply := self._wait(running[0]), str):
                        self._send_to_newcomers(parcel, running)
                running.popleft()
                result, error = pickle.loads(reply)
                if error:
                    raise error
                yield result
        finally:
            with contextlib.suppress(WorkerLostError), self._reaching():
                if self._client.status == "running":
                    self._client.cancel([task.future for task in running])
                    self._client.run(_on_worker("dismiss"), key, on_error="ignore")

    def close(self) -> None:
        self._closing.close()

    def _submit(self, key: str, item: bytes) -> _SubmittedTask:
        def run(key: str, item: bytes) -> bytes | str:
            from distributed import get_worker

            try:
                from varprep.runtime.dask_worker import run
            except ImportError:
                return str(get_worker().address)
            return run(key, item) or str(get_worker().address)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a large task, as the plan of a shard of short records is
            return _SubmittedTask(item, self._client.submit(run, key, item, key=f"varprep-{uuid.uuid4().hex}"))

    def _wait(self, task: _SubmittedTask) -> Any:
        while True:
            try:
                return task.future.result(timeout=1)
            except self._dask.TimeoutError:
                self._count_workers()

    def _send(self, parcel: tuple[Any, ...], workers: list[str] | None) -> None:
        """Give these workers the function, or all of them. One that has just died is passed over."""
        answers = self._client.run(_on_worker("admit"), *parcel, workers=workers, on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, ImportError):
                answer = "lacks varprep, or has another version of it. Install the same one on every worker."
            elif isinstance(answer, Exception) and not isinstance(answer, OSError):
                answer = f"can't run varprep's tasks ({answer!r}). Give every worker the same environment."
            if isinstance(answer, str):
                raise WorkerLostError(files.redact(f"{self._name}: the worker {address} {answer}"))

    def _send_to_newcomers(self, parcel: tuple[Any, ...], running: deque[_SubmittedTask]) -> None:
        """Send the function to workers that joined or restarted, and hand out again the tasks that they gave back."""
        answers = [(task, task.future.result()) for task in running if task.future.status == "finished"]
        returned = [(task, answer) for task, answer in answers if isinstance(answer, str)]
        self._send(parcel, sorted({address for _, address in returned}))
        for task, _ in returned:
            task.future = self._submit(parcel[0], task.item).future
        self._count_workers()

    def _count_workers(self) -> None:
        deadline = time.monotonic() + self._patience
        while not (threads := self._threads()):
            if time.monotonic() > deadline:
                raise WorkerLostError(
                    f"{self._name}: the cluster has no workers. Start some with `dask worker`, and run the command "
                    "again."
                )
            time.sleep(0.1)
        self.workers = threads

    def _threads(self) -> int:
        if self._client.status != "running":
            raise CancelledError
        return int(sum(self._client.nthreads().values()))

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except self._dask.KilledWorker as error:
            raise WorkerLostError(
                f"{self._name}: several workers died on one task. If memory ran out, give them more or pass a smaller "
                "--memory, and run the command again."
            ) from error
        except Exception as error:
            is_lost = isinstance(error, OSError | CancelledError) or self._client.status != "running"
            if isinstance(error, VarprepError) or not is_lost:
                raise
            raise WorkerLostError(f"{self._name}: the connection was lost. Run the command again.") from error


def _on_worker(name: str) -> Callable[..., Any]:
    """A function of `resident`, run beside the worker's event loop. Being local, it is pickled without varprep."""

    async def call(*arguments: Any) -> Any:
        import asyncio
        import importlib

        module = await asyncio.to_thread(importlib.import_module, "varprep.runtime.dask_worker")
        return await asyncio.to_thread(getattr(module, name), *arguments)

    return call
