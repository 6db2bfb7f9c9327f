"""What `run` says: every stage's messages if they are few, and otherwise about a screen of them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents
from varprep.model.ledger import Ledger
from varprep.transforms.source_summary import loss_lines

_SCREEN, _FEWEST_WARNINGS, _MOST_STAGE_LINES = 25, 3, 3


@contextlib.contextmanager
def errors_about(name: str) -> Iterator[None]:
    """An error in this block says which input or phase it is about."""
    try:
        yield
    except VarprepError as error:
        kind = UsageError if isinstance(error, UsageError) else VarprepError
        raise kind(_with_name(name, str(error))) from error


def _with_name(name: str | None, line: str) -> str:
    return line if name is None or line.startswith((f"{name} ", f"{name}:")) else f"{name}: {line.strip()}"


@frozen
class LogLine:
    section: str
    """"inputs", "stages", "phases", "result" or "output"."""
    subject: str | None
    level: int
    line: str

    @property
    def text(self) -> str:
        return _with_name(self.subject, self.line)


@dataclass
class BuildLog:
    messages: list[LogLine] = field(default_factory=list)

    def take(self, contents: Contents, section: str, subject: str | None = None) -> Contents:
        """Move a dataset's summary here."""
        self.messages += [LogLine(section, subject, level, line) for level, line in contents.messages]
        return contents.replace(messages=())

    def summary(self, result: Contents, inputs: int) -> tuple[tuple[int, str], ...]:
        """What was lost comes last."""
        losses = [(logging.INFO, line) for line in loss_lines(result)]
        shown = [m for m in self.messages if m.section != "phases" or m.level > logging.INFO]
        if len(shown) + len(losses) <= _SCREEN or (inputs == 1 and len(result.manifest.sources) == 1):
            return (*((message.level, message.text) for message in shown), *losses)

        def said(section: str) -> list[str]:
            return [m.text for m in shown if m.section == section and m.level == logging.INFO]

        ledger = Ledger.sum([split.ledger.flat() for split in result.splits.values()])
        sources = words.counted(len(result.manifest.sources), "source")
        read = (
            f"read {words.counted(ledger.records, 'record')} of {sources}: "
            f"{words.counted(ledger.read.examples, 'example')} of {words.counted(ledger.read.tokens, 'token')}"
        )
        stages = [line for line in said("stages") if not line.startswith((" ", "mixed ", "joined "))]
        before, after = [read, *stages[:_MOST_STAGE_LINES], *said("result")], said("output")
        warnings = _warnings(shown, max(_SCREEN - len(before) - len(after) - len(losses), _FEWEST_WARNINGS))
        return (
            *((logging.INFO, line) for line in before),
            *((logging.WARNING, line) for line in warnings),
            *((logging.INFO, line) for line in after),
            *losses,
        )


def _warnings(messages: list[LogLine], most: int) -> list[str]:
    """Equal warnings about several inputs or phases are one. Those about the whole run come first."""
    subjects: dict[str, list[str]] = {}
    for message in sorted(messages, key=lambda message: message.section != "result"):
        if message.level > logging.INFO:
            subjects.setdefault(message.line, []).extend(filter(None, [message.subject]))
    lines = [_with_name(words.some(names) if names else None, line) for line, names in subjects.items()]
    if len(lines) > most:
        lines[most - 1 :] = [
            f"there are {len(lines) - most + 1:,} more warnings. Build it with --json to see them all."
        ]
    return lines
