"""The unit of reading: a stretch of whole records that any process can load and parse, and what parsing gives."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Protocol

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.errors import RecordError

if TYPE_CHECKING:
    from varprep.base.arrays import Ints

Record = dict[str, Any]


@frozen
class IdRange:
    """What the reader of a file of token ids must know of their tokenizer."""

    size: int
    eos_id: int
    special_ids: frozenset[int] | None = None
    """With these, the reader also looks for the EOS of another tokenizer."""


@frozen
class BadRecord:
    line: int
    reason: str
    """A few fixed words, such as "broken JSON"."""
    message: str
    """The cause and the remedy, with no file or line."""
    after: int = field(default=0, compare=False)
    """How many good records of the block come before it. Lines can't tell: a JSON array may be all on one."""


@frozen
class ParsedRecords:
    values: Sequence[Record]
    lines: "Ints"
    """Each value's first line, from 1 at the block's own start."""
    bad: list[BadRecord]
    span: int
    """The lines that the block covers. A file's line is the sum of the earlier blocks' spans and a block's line."""
    members: Sequence[tuple[int, int]] = ()
    """For a block that several files share, the span and the number of records of each member."""

    def values_at(self, indexes: "Ints") -> Sequence[Record]:
        take = getattr(self.values, "take", None)  # documents of token ids stay in their arrays
        return take(indexes) if take else [self.values[index] for index in indexes.tolist()]

    def first(self, count: int) -> "ParsedRecords":
        """The first `count` records, good or bad."""
        bad = [record for earlier, record in enumerate(self.bad) if record.after + earlier < count]
        good = count - len(bad)
        return ParsedRecords(self.values[:good], self.lines[:good], bad, self.span)


def one_a_line(values: list[Record]) -> ParsedRecords:
    import numpy as np

    return ParsedRecords(values, np.arange(1, len(values) + 1), [], len(values))


def collect(numbered: Iterable[tuple[int, Record | RecordError]], span: int) -> ParsedRecords:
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
    return ParsedRecords(values, np.array(lines, np.int64), bad, span)


class Loaded(Protocol):
    @property
    def held(self) -> int:
        """The bytes that it holds in memory."""

    @property
    def digest(self) -> str:
        """Of the block's bytes. Datasets store it."""

    @property
    def parsing(self) -> str:
        """All else that decides what `parse` gives. It keys caches, and is never stored."""

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        """Never raises for a bad record. `columns` are those that are needed: a format may leave the others out.

        A value that can't be decoded makes its record bad if it is in one of `columns`. Otherwise it comes as bytes.
        """


class Block(Protocol):
    """A stretch of an input that can be pickled and sent to a worker. It may hold no record."""

    @property
    def size(self) -> int:
        """The stored bytes that it covers."""

    def load(self) -> Loaded:
        """Read the block's bytes, without parsing them."""


@frozen
class BytesBlock(Loaded):
    """A block that carries its bytes. A subclass says how they are parsed."""

    size: int
    data: bytes

    def load(self) -> Loaded:
        return self

    @property
    def held(self) -> int:
        return len(self.data)

    @property
    def digest(self) -> str:
        return digests.of_bytes(self.data)


@frozen
class TextBlock(BytesBlock):
    """UTF-8 bytes, and the module-level function that parses them given `settings` as further arguments."""

    parser: Callable[..., ParsedRecords]
    settings: tuple[Any, ...] = ()

    @property
    def parsing(self) -> str:
        return repr((self.parser.__module__, self.parser.__qualname__, self.settings))

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        return self.parser(self.data, *self.settings)


@frozen
class _FirstRecords:
    size: int
    whole: Loaded
    count: int

    def load(self) -> "_FirstRecords":
        return self

    @property
    def held(self) -> int:
        return self.whole.held

    @property
    def digest(self) -> str:
        return digests.of_values(self.whole.digest, self.count)

    @property
    def parsing(self) -> str:
        return self.whole.parsing

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        return self.whole.parse(columns).first(self.count)


def first_records(block: Block, count: int) -> tuple[Block, int]:
    """A block of at most the first `count` records of `block`, good or bad, and how many it holds."""
    loaded = block.load()
    records = loaded.parse(())
    held = len(records.values) + len(records.bad)
    return (block, held) if held <= count else (_FirstRecords(block.size, loaded, count), count)
