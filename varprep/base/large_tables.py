"""What `large` does for arrays, for Arrow tables: kept columns and turns have a row for every example."""

from typing import IO

import numpy as np
import pyarrow as pa

from varprep.base import arrow, large
from varprep.base.arrays import Ints, starts_of


class GrowingTable:
    """A table that is built from front to back. A large one is mapped, and has several batches."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []
        self._size = 0
        self._written: tuple[IO[bytes], pa.RecordBatchStreamWriter] | None = None

    def append(self, part: pa.Table) -> None:
        for chunk in large.chunks(len(part)):
            self._parts.append(part[chunk])
            self._size += self._parts[-1].nbytes
            if not large.fits(self._size):
                self._flush()

    def _flush(self) -> None:
        if self._written is None:
            file = large.scratch_file()
            self._written = file, pa.ipc.new_stream(file, self._parts[0].schema)
        if self._parts:
            self._written[1].write_table(pa.concat_tables(self._parts).combine_chunks())
        self._parts, self._size = [], 0

    def finish(self) -> pa.Table | None:
        """The whole table, or None if nothing was appended."""
        if self._written is None:
            return pa.concat_tables(self._parts).combine_chunks() if self._parts else None
        self._flush()
        file, writer = self._written
        writer.close()
        return pa.ipc.open_stream(pa.py_buffer(large.map_file(file))).read_all()


def take(table: pa.Table, indexes: Ints) -> pa.Table:
    """These rows. Arrow's own `take` would first join all the batches in memory."""
    batches, taken = table.to_batches(), GrowingTable()
    firsts = starts_of(np.array(list(map(len, batches)), np.int64))
    for (some,) in large.each(indexes):
        if len(batches) <= 1 or not len(some):
            taken.append((table if len(some) else table[:0]).take(arrow.flat(some)))
            continue
        order = np.argsort(some)
        wanted = np.split(some[order], np.searchsorted(some[order], firsts[1:]))
        parts = [b.take(arrow.flat(rows - n)) for b, n, rows in zip(batches, firsts, wanted, strict=True) if len(rows)]
        taken.append(pa.Table.from_batches(parts).take(arrow.flat(np.argsort(order))))
    return taken.finish()
