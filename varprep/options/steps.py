"""`RUN`, `RUN@N` and `RUN@A:B`: some steps of a run."""

import os
import re
from dataclasses import field
from typing import Any

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import Kind, path

_RANGE = re.compile(r"(.+)@(?:(\d*):)?(\d*)", re.DOTALL)


@frozen
class StepRange:
    location: str
    start: int = 0
    stop: int | None = None
    """None is the run's end."""
    held: Any = field(default=None, compare=False, repr=False)
    """The run's `Contents`, if it has no folder. `location` is then only its name."""
    may_be_unrelated: bool = False
    """It is an earlier phase of a recipe, which need share no example with the next."""

    def __str__(self) -> str:
        stop = "" if self.stop is None else str(self.stop)
        if self.start:
            return f"{files.redact(self.location)}@{self.start}:{stop}"
        return f"{files.redact(self.location)}@{stop}" if stop else files.redact(self.location)

    def within(self, steps: int) -> range:
        """Those of a run of so many steps."""
        chosen = range(self.start, steps if self.stop is None else self.stop)
        if chosen.stop > steps or chosen.start >= steps:
            raise UsageError(f"{self}: that run has {steps:,} steps. Choose among them.")
        if not chosen:
            raise UsageError(f"{self} holds no step. RUN@N is the first N steps, and RUN@A:B those from A up to B.")
        return chosen


def step_range(value: Any) -> StepRange:
    if isinstance(value, StepRange):
        return value
    held = getattr(value, "_held", None)  # of a `Dataset`
    if held is not None and not isinstance(held, str):
        return StepRange("an unsaved run", held=held)
    text = path("").convert(value)
    match = _RANGE.fullmatch(text) if isinstance(value, str) else None
    if match is None or text.endswith("@"):
        return StepRange(os.fspath(text))
    return StepRange(match[1], int(match[2] or 0), int(match[3]) if match[3] else None)


STEP_RANGE = Kind("RUN[@N]", step_range, is_path=True)
