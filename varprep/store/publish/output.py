"""Where a command's result goes. An output is taken before the work starts, and left as it was on any failure."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable, Iterator

from varprep.base import files, large
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.options.job import STANDARD_STREAM, JobOptions
from varprep.runtime import WorkerLostError
from varprep.runtime.resources import Resources
from varprep.store.publish.destination import Destination, FolderDestination

_WORTH_KEEPING = 30  # seconds of work, after which even bad data leaves it for the next try


@frozen
class Output:
    options: JobOptions
    destination: Destination | None
    """The folder or store to write. None for a pipe, and for a result that stays in memory."""

    @property
    def is_pipe(self) -> bool:
        return self.options.output == STANDARD_STREAM

    def protect(self, inputs: Iterable[str]) -> None:
        """Refuse an output that would replace one of these paths, or lie inside an input dataset."""
        if self.destination:
            self.destination.protect(inputs)


@contextlib.contextmanager
def job_resources(options: JobOptions, *, resumable: bool = True) -> Iterator[tuple[Resources, Output]]:
    """What a command works with, and where it writes. Work on a stream is not `resumable`: it can't be read again.

    With no output, `Resources.temporary` holds the result's tokens, and lives as long as the caller keeps it.
    """
    with system_errors(str(options.output or options.temp_dir or "")):
        destination, started = _take(options), time.monotonic()
        resources = Resources(options, destination.scratch, [destination.folder]) if destination else Resources(options)

        def close(*, keep_work: bool) -> None:
            try:
                resources.stop_workers()
            finally:
                if destination:
                    destination.close(keep_work=keep_work and resumable)

        try:
            with large.stored_in(resources.local_scratch, resources.memory):
                yield resources, Output(options, destination)
        except BaseException as error:
            bad_data = isinstance(error, VarprepError) and not isinstance(error, WorkerLostError | files.StoreError)
            with contextlib.suppress(OSError, files.StoreError):  # the first failure is the one to report
                close(keep_work=not bad_data or time.monotonic() - started > _WORTH_KEEPING)
            resources.delete_temporary()
            raise
        close(keep_work=False)
        if options.output is not None:
            resources.delete_temporary()


@contextlib.contextmanager
def read_only_resources(options: JobOptions) -> Iterator[Resources]:
    """For a command that writes no dataset, and so leaves nothing in scratch space."""
    with job_resources(options) as (resources, _), resources.stage("inspecting"):
        yield resources
    resources.delete_temporary()


def _take(options: JobOptions) -> Destination | None:
    for flag, place in (("-o", options.output), ("--temp-dir", options.temp_dir)):
        _check_url(flag, str(place or ""))
    if options.output not in (None, STANDARD_STREAM):
        return _destination(str(options.output), None if options.temp_dir is None else str(options.temp_dir), options)
    if options.output and sys.stdout.isatty():
        raise UsageError("the output is binary. Pass -o OUT to write a folder, or pipe it into the next stage.")
    if options.scheduler and not options.temp_dir:
        raise UsageError("--scheduler needs storage that the workers share. Pass -o OUT or --temp-dir.")
    return None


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
        from varprep.store.publish.hub_destination import HubDestination

        return HubDestination(output, temp_dir=temp_dir, on_cluster=bool(options.scheduler))
    from varprep.store.publish.remote_destination import RemoteDestination

    return RemoteDestination(output, temp_dir=temp_dir, on_cluster=bool(options.scheduler))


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
