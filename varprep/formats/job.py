"""One call's means: its workers, its memory, its scratch folder and its hold on the output."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from varprep.base import files, machine
from varprep.errors import UsageError, VarprepError
from varprep.options.job import STANDARD_STREAM, JobOptions
from varprep.publish.destination import Destination, FolderDestination
from varprep.runtime import Executor, WorkerLostError
from varprep.runtime.local import LocalExecutor
from varprep.runtime.scratch import Scratch

_WORKER_MEMORY = 200_000_000  # a tokenizer, one block and its ids
_MOST_HELD = 512_000_000
_WORTH_KEEPING = 30  # seconds of work, after which even bad data leaves it for the next try


class Job:
    def __init__(self, options: JobOptions) -> None:
        self.options = options
        self.memory = int(options.memory or machine.memory() // 2)
        self.workers = options.workers or max(1, min(machine.cores(), self.memory // _WORKER_MEMORY))
        self.resumable = True
        """False once a pipe has been read, which no second try could read again."""
        self.temporary: Scratch | None = None
        self.destination: Destination | None = None
        self.memory_for_tokens = 0 if options.scheduler else min(self.memory // 8, _MOST_HELD)
        """The bytes of tokens that may still be kept in memory."""
        self._temp_dir = None if options.temp_dir is None else str(options.temp_dir)
        for flag, place in (("-o", options.output), ("--temp-dir", options.temp_dir)):
            _check_url(flag, str(place or ""))
        if self.to_pipe and sys.stdout.isatty():
            raise UsageError("the output is binary. Pass -o OUT to write a folder, or pipe it into the next stage.")
        if options.output is not None and not self.to_pipe:
            self.destination = _destination(str(options.output), self._temp_dir, options)
        elif options.scheduler and not options.temp_dir:
            raise UsageError("--scheduler needs storage that the workers share. Pass -o OUT or --temp-dir.")

    @property
    def to_pipe(self) -> bool:
        return self.options.output == STANDARD_STREAM

    @cached_property
    def executor(self) -> Executor:
        if not self.options.scheduler:
            return LocalExecutor(self.workers)
        from varprep.runtime.cluster import ClusterExecutor

        shared = [self.scratch, *([self.destination.folder] if self.destination else [])]
        return ClusterExecutor(self.options.scheduler, shared)

    @cached_property
    def scratch(self) -> str:
        if self.destination:
            return self.destination.scratch
        self.temporary = Scratch(self._temp_dir)
        return self.temporary.path

    def protect(self, inputs: Iterable[str]) -> None:
        if self.destination:
            self.destination.protect(inputs)

    @contextlib.contextmanager
    def progress(self, label: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
        """Gives a function that advances a progress bar. There is one only on a terminal."""
        if self.options.quiet or not sys.stderr.isatty():
            yield lambda count: None
            return
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # no thread, which a fork would not take along
        with tqdm(desc=label, total=total, unit=unit, unit_scale=True, leave=False, dynamic_ncols=True) as bar:
            yield bar.update

    def close(self, *, keep_work: bool) -> None:
        try:
            if "executor" in self.__dict__:
                self.executor.close()
        finally:
            if self.destination:
                self.destination.close(keep_work=keep_work and self.resumable)


def _check_url(flag: str, place: str) -> None:
    if not files.is_url(place):
        return
    shown = f"{flag} {files.redact(place)}"
    if place.startswith(("http://", "https://")):
        raise UsageError(f"{shown}: a web address can't be written. Use a path, or s3://, gs:// or hf://.")
    if set("*?[") & set(place):  # fsspec would take them for a pattern when it deletes
        raise UsageError(f"{shown}: a URL that is written can't hold *, ? or [. Choose another name.")
    if flag == "--temp-dir" and place.startswith("hf://"):
        raise UsageError(f"{shown}: the Hub would make a commit of every scratch file. Use a path, or s3:// or gs://.")


def _destination(output: str, temp_dir: str | None, options: JobOptions) -> Destination:
    if not files.is_url(output):
        return FolderDestination(output, overwrite=options.overwrite, temp_dir=temp_dir)
    if options.overwrite:
        raise UsageError(
            f"--overwrite can't replace {files.redact(output)} in one step. Write to a new URL, or delete it first."
        )
    if output.startswith("hf://"):
        from varprep.publish.hub import HubDestination

        return HubDestination(output, temp_dir=temp_dir, on_cluster=bool(options.scheduler))
    from varprep.publish.remote import RemoteDestination

    return RemoteDestination(output, temp_dir=temp_dir, on_cluster=bool(options.scheduler))


@contextlib.contextmanager
def open_job(options: JobOptions) -> Iterator[Job]:
    """Take the output, and on any failure leave it as it was.

    With no output, `job.temporary` holds the result's tokens, and lives as long as the caller keeps it.
    """
    with system_errors(str(options.output or options.temp_dir or "")):
        job, started = Job(options), time.monotonic()
        try:
            yield job
        except BaseException as error:
            bad_data = isinstance(error, VarprepError) and not isinstance(error, WorkerLostError | files.StoreError)
            with contextlib.suppress(OSError, files.StoreError):  # the first failure is the one to report
                job.close(keep_work=not bad_data or time.monotonic() - started > _WORTH_KEEPING)
            if job.temporary:
                job.temporary.close()
            raise
        job.close(keep_work=False)
        if job.temporary and options.output is not None:
            job.temporary.close()


@contextlib.contextmanager
def system_errors(place: str) -> Iterator[None]:
    """Turn what the operating system refuses into one line. `place` stands in where the error names no file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or ("standard output" if place == STANDARD_STREAM else place)
        cause = os.strerror(error.errno) if error.errno else str(error)
        remedy = "Check the path and its permissions."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Nothing was published. Free some space or move -o or --temp-dir, and run the command again."
        raise VarprepError(files.redact(f"{where}{': ' if where else ''}{cause}. {remedy}")) from error
    except MemoryError as error:
        raise VarprepError(
            "memory ran out. Pass a smaller --memory or fewer --workers, or plan a shorter run."
        ) from error
