"""Wall time and peak anonymous memory of a shell command and all its processes, as rows of a table. Linux only."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path


class CommandFailed(Exception):
    """It ends a section, and the others still run."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    largest_mb: float
    """The most that one process held."""
    total_mb: float
    """The most that all held at once. Pages that forked workers share count for each."""
    output: str


def _family(pid):
    with contextlib.suppress(OSError):
        yield pid
        for task in os.listdir(f"/proc/{pid}/task"):
            for child in Path(f"/proc/{pid}/task/{task}/children").read_text().split():
                yield from _family(child)


def _anonymous_mb(pid):
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6
    return 0


def measure(command, folder, environment):
    """Run `command` in `folder`, after what earlier commands wrote has reached the disk.

    If it prints a line `untimed SECONDS`, those are taken off its time.
    """
    os.sync()
    samples, done = [[0]], threading.Event()

    def watch():
        while not done.wait(0.05):
            samples.append([_anonymous_mb(pid) for pid in _family(process.pid)] or [0])

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command], cwd=folder, env=environment, stdout=output, stderr=errors
        )
        watcher = threading.Thread(target=watch)
        watcher.start()
        process.wait()
        seconds = time.perf_counter() - start
        done.set()
        watcher.join()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise CommandFailed(f"{command}\nfailed:\n{errors.read()[-3000:]}")
        printed = output.read()
        seconds -= sum(map(float, re.findall(r"^untimed (\S+)$", printed, re.MULTILINE)))
        return Measured(seconds, max(map(max, samples)), max(map(sum, samples)), printed)


def median(results):
    return Measured(
        statistics.median(result.seconds for result in results),
        max(result.largest_mb for result in results),
        max(result.total_mb for result in results),
        results[-1].output,
    )


def clear(*paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def times_header():
    header("program", "time", "largest process", "all processes")
