"""What a split's provenance says of its rows, which takes none of their tokens to know."""

import bisect
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from varprep.base import arrow
from varprep.base.arrays import Ints
from varprep.model.contents import Split
from varprep.model.manifest import Manifest
from varprep.store import folder

_COLUMNS = ("source", "hash", "offset", "length", "trained")
_UNSAVED_ROWS = 2**16  # taken from an unsaved split at a time

Entries = dict[str, Ints]
"""For each piece, in stored order: its `row`, and those columns."""


class Provenance:
    def __init__(self, held: str | Split, manifest: Manifest, split: str) -> None:
        """`held` is the dataset's folder or URL, or the split itself if it was never saved."""
        self._held, self._shards = held, manifest.splits[split].shards
        if isinstance(held, Split):
            self._starts = [*range(0, len(held), _UNSAVED_ROWS), len(held)]
        else:
            self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self._part = functools.lru_cache(2)(self._read)

    def entries(self, start: int, stop: int) -> Iterator[Entries]:
        """The pieces in rows `start` to `stop`, a shard at a time."""
        for index in range(bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            part = self._part(index)
            low, high = np.searchsorted(part["row"], [start, stop])
            yield {name: values[low:high] for name, values in part.items()}

    def total(self, column: str, start: int, stop: int) -> int:
        return sum(int(entries[column].sum(dtype=np.int64)) for entries in self.entries(start, stop))

    def row_sources(self) -> Ints | None:
        """The source of each row. None if some row has several."""
        by_row = np.full(self._starts[-1], -1, np.int32)
        for entries in self.entries(0, len(by_row)):
            by_row[entries["row"]] = entries["source"]
            if not np.array_equal(by_row[entries["row"]], entries["source"]):
                return None
        return by_row

    def _read(self, index: int) -> Entries:
        start, stop = self._starts[index : index + 2]
        if isinstance(self._held, Split):
            part = self._held.part(start, stop)
            columns = {name: getattr(part.pieces, name) for name in _COLUMNS}
            return columns | {"row": np.repeat(np.arange(start, stop), part.counts)}
        tables = list(folder.read_batches(self._held, self._shards[index].provenance))
        columns = {
            name: np.concatenate([arrow.numbers(table[name]) for table in tables]) for name in ("row", *_COLUMNS)
        }
        is_piece = columns["length"] > 0  # the others stand for rows that `filter` emptied
        return {name: values[is_piece] for name, values in columns.items()}
