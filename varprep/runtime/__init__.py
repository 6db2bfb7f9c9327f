"""Runs tasks, each one input block or one output shard, on this machine or on a cluster."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol, TypeVar

from varprep.errors import VarprepError

Item = TypeVar("Item")
Result = TypeVar("Result")

AHEAD = 8
"""The tasks handed out for each worker, so that one slow task doesn't idle the others."""


class WorkerLostError(VarprepError):
    """A worker died. What the finished tasks wrote is still good."""


class Executor(Protocol):
    workers: int
    is_cluster: bool
    """Tasks run on other machines: they are pickled, and reach tokens only through files."""

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, holds_gil: bool = False, ahead: int = AHEAD
    ) -> Generator[Result, None, None]:
        """Results in the order of `items`, which are drawn only a little ahead. Closing it stops the work.

        `function` may be large, and goes to each worker once. `holds_gil` asks for processes rather than threads.
        Where items or results are large, `ahead` lowers the tasks that are handed out for each worker.
        """

    def close(self) -> None: ...
