"""Shows how far long work has come: as a bar on a terminal, and otherwise as a line in the log now and then."""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from varprep.base import words

LOG_INTERVAL = 30.0  # seconds
_RECENT_LINES = 6
"""The time left goes by the pace since so many lines ago, since a resumed run is quick only at first."""

_log = logging.getLogger("varprep")


class _Activity:
    """A stage, or a part of its work that can be counted."""

    def __init__(self, label: str, total: int | None, unit: str | None) -> None:
        self.label, self._total, self._unit = label, total, unit
        self._done, self._started = 0, time.monotonic()
        self._earlier = deque([(self._started, 0)], _RECENT_LINES)

    def advance(self, count: int) -> None:
        self._done += count

    def status(self) -> str:
        now, done, (then, done_then) = time.monotonic(), self._done, self._earlier[0]
        self._earlier.append((now, done))
        so_far = f"{_duration(now - self._started)} so far"
        if not done:
            return so_far
        if not self._total or done > self._total:
            return f"{self._amount(done)}, {so_far}"
        share = f"{words.percent(done, self._total)} of {self._amount(self._total)}"
        if done == done_then:
            return f"{share}, {so_far}"
        return f"{share}, about {_duration((self._total - done) * (now - then) / (done - done_then))} left"

    def _amount(self, count: int) -> str:
        return words.size(count) if self._unit == "B" else words.counted(count, str(self._unit))


class ProgressDisplay:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._activities: list[_Activity] = []
        """From the outermost to the innermost."""
        self._until_line = LOG_INTERVAL
        """Only time in an activity counts, so a stage that waits for its pipe says nothing."""

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Name the work in the log's lines, which then come even while nothing can be counted."""
        with self._logged(_Activity(name, None, None)):
            yield

    @contextlib.contextmanager
    def counting(self, label: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
        """Gives a function that takes the number of units that were just finished."""
        if self._quiet or not sys.stderr.isatty():
            with self._logged(activity := _Activity(label, total, unit)):
                yield activity.advance
            return
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # no thread, which a fork would not take along
        with tqdm(desc=label, total=total, unit=unit, unit_scale=True, leave=False, dynamic_ncols=True) as bar:
            yield bar.update

    @contextlib.contextmanager
    def _logged(self, activity: _Activity) -> Iterator[None]:
        if self._quiet or sys.stderr.isatty() or not _log.isEnabledFor(logging.INFO):
            yield
            return
        with contextlib.ExitStack() as stack:
            self._activities.append(activity)
            stack.callback(self._activities.remove, activity)
            if len(self._activities) == 1:
                ended = threading.Event()
                writer = threading.Thread(target=self._write_lines, args=(ended,), daemon=True)
                writer.start()
                stack.callback(writer.join)
                stack.callback(ended.set)
            yield

    def _write_lines(self, ended: threading.Event) -> None:
        due = time.monotonic() + self._until_line
        while not ended.wait(due - time.monotonic()):
            activities = self._activities.copy()
            _log.info(": ".join([*(activity.label for activity in activities), activities[-1].status()]))
            due = time.monotonic() + LOG_INTERVAL
        self._until_line = due - time.monotonic()


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
