"""The unit of reading: a stretch of whole records that any process can load and parse."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from varprep.base import digests
from varprep.read.records import Records

_Parser = TypeVar("_Parser", bound=Callable[..., Records])


def stored_as(*names: str) -> Callable[[_Parser], _Parser]:
    """Give a parser the names that go into the digests of its blocks.

    Datasets store those digests, and `verify --source` compares them. So the names never change, wherever the parser
    lives, and nor does the `repr` of its settings.
    """

    def named(parser: _Parser) -> _Parser:
        parser.__dict__["stored_as"] = names
        return parser

    return named


class Loaded(Protocol):
    @property
    def digest(self) -> str:
        """Of everything that decides what `parse` gives, and of neither the path nor the position."""

    def parse(self, columns: Collection[str] | None = None) -> Records:
        """Never raises for a bad record. `columns` is a hint: a format may leave the others out."""


class Block(Protocol):
    """A stretch of an input that can be pickled and sent to a worker. It may hold no record."""

    @property
    def size(self) -> int:
        """The stored bytes that it covers."""

    def load(self) -> Loaded:
        """Read the block's bytes, without parsing them."""


@dataclass(frozen=True)
class TextBlock:
    """UTF-8 bytes, and the module-level function that parses them given `settings` as further arguments."""

    size: int
    data: bytes
    parser: Callable[..., Records]
    settings: tuple[Any, ...] = ()

    def load(self) -> "TextBlock":
        return self

    @property
    def digest(self) -> str:
        reading = repr((*self.parser.__dict__["stored_as"], self.settings))
        return digests.of_bytes(reading.encode(), self.data)

    def parse(self, columns: Collection[str] | None = None) -> Records:
        return self.parser(self.data, *self.settings)


@dataclass(frozen=True)
class _FirstRecords:
    size: int
    whole: Loaded
    count: int

    def load(self) -> "_FirstRecords":
        return self

    @property
    def digest(self) -> str:
        return digests.of_values(self.whole.digest, self.count)

    def parse(self, columns: Collection[str] | None = None) -> Records:
        return self.whole.parse(columns).first(self.count)


def first_records(block: Block, count: int) -> tuple[Block, int]:
    """A block of at most the first `count` records of `block`, good or bad, and how many it holds."""
    loaded = block.load()
    records = loaded.parse(())
    held = len(records.values) + len(records.bad)
    return (block, held) if held <= count else (_FirstRecords(block.size, loaded, count), count)
