"""The executor, scratch folder and memory budget that one command runs with."""

import tempfile
from collections.abc import Sequence
from functools import cached_property

from varprep.base import files, machine
from varprep.options.job import JobOptions
from varprep.runtime import Executor
from varprep.runtime.local import LocalExecutor
from varprep.runtime.progress import ProgressDisplay
from varprep.runtime.scratch import Scratch

_WORKER_MEMORY = 200_000_000  # a tokenizer, one block and its ids
_MOST_TOKEN_MEMORY = 512_000_000


class MemoryBudget:
    """The bytes of tokens that may still be kept in memory. The rest goes to scratch files."""

    def __init__(self, size: int) -> None:
        self.left = size

    def reserve(self, size: int) -> bool:
        """Take `size` bytes, if that many are left."""
        if size > self.left:
            return False
        self.left -= size
        return True


class Resources:
    def __init__(self, options: JobOptions, scratch: str | None = None, shared: Sequence[str] = ()) -> None:
        """Without `scratch`, a temporary folder is made when one is needed. Workers must also reach `shared`."""
        self._options, self._scratch, self._shared = options, scratch, shared
        self.output = options.output
        self.memory = int(options.memory or machine.memory() // 2)
        self.workers = options.workers or max(1, min(machine.cores(), self.memory // _WORKER_MEMORY))
        self.local = LocalExecutor(self.workers, self.memory)
        """For work on arrays that only this process holds."""
        self.token_memory = MemoryBudget(0 if options.scheduler else min(self.memory // 8, _MOST_TOKEN_MEMORY))
        self.temporary: Scratch | None = None
        display = ProgressDisplay(quiet=options.quiet)
        self.stage, self.progress = display.stage, display.counting

    @cached_property
    def executor(self) -> Executor:
        if not self._options.scheduler:
            return self.local
        from varprep.runtime.cluster import ClusterExecutor

        return ClusterExecutor(self._options.scheduler, [self.scratch, *self._shared])

    @cached_property
    def scratch(self) -> str:
        if self._scratch:
            return self._scratch
        self.temporary = Scratch(str(self._options.temp_dir or ""))
        return self.temporary.path

    def local_scratch(self) -> str:
        """Where large arrays are mapped from. An object store can't be mapped."""
        is_remote = files.is_url(self._scratch or str(self._options.temp_dir or ""))
        return tempfile.gettempdir() if is_remote else self.scratch

    def stop_workers(self) -> None:
        if "executor" in self.__dict__:
            self.executor.close()

    def delete_temporary(self) -> None:
        if self.temporary:
            self.temporary.close()
