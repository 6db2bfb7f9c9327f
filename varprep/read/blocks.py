"""The unit of reading: a stretch of whole records that any process can load and parse."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from varprep.base import digests
from varprep.read.records import Records


class Loaded(Protocol):
    @property
    def digest(self) -> str:
        """Of the block's bytes. Datasets store it."""

    @property
    def parsing(self) -> str:
        """All else that decides what `parse` gives. It keys caches, and is never stored."""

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
        return digests.of_bytes(self.parsing.encode(), self.data)

    @property
    def parsing(self) -> str:
        return repr((self.parser.__module__, self.parser.__qualname__, self.settings))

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

    @property
    def parsing(self) -> str:
        return self.whole.parsing

    def parse(self, columns: Collection[str] | None = None) -> Records:
        return self.whole.parse(columns).first(self.count)


def first_records(block: Block, count: int) -> tuple[Block, int]:
    """A block of at most the first `count` records of `block`, good or bad, and how many it holds."""
    loaded = block.load()
    records = loaded.parse(())
    held = len(records.values) + len(records.bad)
    return (block, held) if held <= count else (_FirstRecords(block.size, loaded, count), count)
