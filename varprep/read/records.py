"""What a block holds once it is parsed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from varprep.errors import RecordError

if TYPE_CHECKING:
    from varprep.base.arrays import Ints

Record = dict[str, Any]


@dataclass(frozen=True)
class BadRecord:
    line: int
    reason: str
    """A few fixed words, such as "broken JSON"."""
    message: str
    """The cause and the remedy, with no file or line."""
    after: int = field(default=0, compare=False)
    """How many good records of the block come before it. Lines can't tell: a JSON array may be all on one."""


@dataclass(frozen=True)
class Records:
    values: list[Record]
    lines: "Ints"
    """Each value's first line, from 1 at the block's own start."""
    bad: list[BadRecord]
    span: int
    """The lines that the block covers. A file's line is the sum of the earlier blocks' spans and a block's line."""

    def first(self, count: int) -> "Records":
        """The first `count` records, good or bad."""
        bad = [record for earlier, record in enumerate(self.bad) if record.after + earlier < count]
        good = count - len(bad)
        return Records(self.values[:good], self.lines[:good], bad, self.span)


def one_a_line(values: list[Record]) -> Records:
    import numpy as np

    return Records(values, np.arange(1, len(values) + 1), [], len(values))


def collect(numbered: Iterable[tuple[int, Record | RecordError]], span: int) -> Records:
    """Sort records, each given with its line, into good and bad."""
    import numpy as np

    values: list[Record] = []
    lines, bad = [], []
    for line, value in numbered:
        if isinstance(value, RecordError):
            bad.append(BadRecord(line, value.reason, value.message, len(values)))
        else:
            values.append(value)
            lines.append(line)
    return Records(values, np.array(lines, np.int64), bad, span)
