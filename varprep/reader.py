"""`varprep.open`: a dataset's rows as NumPy arrays, for a training loop."""

import bisect
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from varprep.base import arrow, files, words
from varprep.base.arrays import ends_of
from varprep.data.manifest import MANIFEST, TRAIN, Manifest, RunShape, read_manifest
from varprep.errors import UsageError
from varprep.formats import mapped
from varprep.options.declare import PathLike

Columns = dict[str, Any]
_Column = Callable[[int, int], Any]
"""Gives new copies of some consecutive rows of one Arrow batch: an array, or a list with an entry for each row."""

_MOST_VIEWED, _MOST_DECOMPRESSED = 4096, 8  # Arrow batches; each of the second kind takes several megabytes


@dataclass(frozen=True)
class _Facts:
    """All that a reader is. It is what gets pickled."""

    folder: str
    split: str
    shards: Sequence[mapped.KnownShard]
    manifest: Manifest
    run: RunShape | None
    kept_columns: frozenset[str]
    has_buckets: bool
    is_compressed: bool


def open(path: PathLike, split: str = TRAIN) -> "Reader":
    """Open one split of a dataset's folder for reading. Its shards are mapped into memory as they are needed."""
    name = os.fspath(path)
    if files.is_url(name):
        raise UsageError(f"{files.redact(name)} can't be mapped into memory. Copy it to a local folder, and open that.")
    folder = os.path.realpath(name)
    before = mapped.identity(os.path.join(folder, MANIFEST))
    manifest = read_manifest(name)
    if split not in manifest.splits:
        raise UsageError(f"{name} has no split {split!r}. Open {words.either(map(repr, manifest.splits))}.")
    shards = mapped.known(folder, manifest.splits[split].shards)
    if mapped.identity(os.path.join(folder, MANIFEST)) != before or os.path.realpath(name) != folder:
        raise mapped.replaced(name)
    has_buckets, kept = bool(manifest.rows and manifest.rows.buckets), frozenset(manifest.kept_columns)
    is_compressed = manifest.compression is not None
    return Reader(_Facts(folder, split, shards, manifest, manifest.run, kept, has_buckets, is_compressed))


class Reader:
    """The rows of one split, in stored order. Only `varprep.open` makes one.

    `reader[index]` is a row and `reader[start:stop]` several, as a dict of columns. Integers come as new int64
    arrays: torch's losses take no narrower labels, and the caller may write to them.
    """

    def __init__(self, facts: _Facts) -> None:
        self._facts, self._manifest = facts, facts.manifest
        self._starts = list(itertools.accumulate((shard.rows for shard in facts.shards), initial=0))
        self._shard = mapped.mapper(facts.folder, facts.shards)
        cached = functools.lru_cache(_MOST_DECOMPRESSED if facts.is_compressed else _MOST_VIEWED)
        self._columns = cached(lambda shard, index: _columns(shard.batch(index), facts.kept_columns))

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._facts,)

    def __repr__(self) -> str:
        return f"<varprep reader of {self._facts.folder!r}, {self._facts.split}: {words.counted(len(self), 'row')}>"

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def steps(self) -> int | None:
        """The optimizer steps that `repeat-epochs` planned for this split, if it did."""
        return self._facts.run.steps if self._facts.run and self._facts.split == TRAIN else None

    def __getitem__(self, index: SupportsIndex | slice) -> Columns:
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if not rows:
                return {name: values[:0] for name, values in self._read(0, 1).items()}
            if rows.step == 1:
                return self._read(rows.start, rows.stop)
            return self._joined([part for row in rows for part in self._parts(row, row + 1)])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"there is no row {row:,} among {len(self):,}")
        row %= len(self)
        return {name: values[0] for name, values in self._parts(row, row + 1)[0].items()}

    def __iter__(self) -> Iterator[Columns]:
        return map(self.__getitem__, range(len(self)))

    def batches(
        self, rank: int = 0, start_step: int = 0, *, world_size: int | None = None, batch_size: int | None = None
    ) -> Iterator[Columns]:
        """One data-parallel rank's micro-batches in the order of the plan, from the start of a step.

        `world_size` and `batch_size` default to those of `repeat-epochs`, or else to 1. Any others whose product
        divides the step give each step the same rows. Where no steps were planned, a step is one micro-batch a rank.
        """
        return (self[rows] for _, rows in self._micro_batches(rank, start_step, world_size, batch_size))

    def _micro_batches(
        self, rank: int, start_step: int, world_size: int | None, batch_size: int | None
    ) -> Iterator[tuple[int, slice]]:
        """The step and the rows of each micro-batch of `batches`. Checks its arguments at once, and reads no row."""
        run, rows = self._facts.run, len(self)
        ranks = _whole("world_size", (run.world_size if run else 1) if world_size is None else world_size, 1)
        size = _whole("batch_size", (run.batch_size if run else 1) if batch_size is None else batch_size, 1)
        step_rows = rows // self.steps if self.steps else ranks * size
        if step_rows % (ranks * size):
            raise UsageError(
                f"world_size {ranks} x batch_size {size} does not divide this run's step of {step_rows:,} rows. "
                "Choose a layout that does, or run `varprep repeat-epochs` again."
            )
        if ranks > 1 and rows % step_rows and self._facts.split == TRAIN:
            raise UsageError(
                f"{rows:,} rows are no whole number of steps of {step_rows:,}, so some ranks would wait for ever. "
                "Plan the run with `varprep repeat-epochs`."
            )
        first = _whole("start_step", start_step, 0, -(-rows // step_rows)) * step_rows
        starts = range(first + _whole("rank", rank, 0, ranks - 1) * size, rows, ranks * size)
        return ((start // step_rows, slice(start, min(start + size, rows))) for start in starts)

    def _read(self, start: int, stop: int) -> Columns:
        return self._joined(self._parts(start, stop))

    def _parts(self, start: int, stop: int) -> list[Columns]:
        """Rows `start` to `stop`, in one part for each Arrow batch that holds some."""
        parts = []
        while start < stop:
            number = bisect.bisect(self._starts, start) - 1
            shard, row = self._shard(number), start - self._starts[number]
            shard.check()
            index = bisect.bisect(shard.starts, row) - 1
            low, count = row - shard.starts[index], min(stop - start, shard.starts[index + 1] - row)
            parts.append({name: column(low, low + count) for name, column in self._columns(shard, index).items()})
            start += count
        return parts

    def _joined(self, parts: list[Columns]) -> Columns:
        columns = parts[0]
        if len(parts) > 1:
            columns = {name: _concatenated([part[name] for part in parts]) for name in columns}
        return {name: _stacked(values) for name, values in columns.items()} if self._facts.has_buckets else columns


def _whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    number = operator.index(value) if isinstance(value, SupportsIndex) else least - 1
    if number < least or (most is not None and number > most):
        reach = "up" if most is None else f"to {most:,}"
        raise UsageError(f"{name} takes a whole number from {least} {reach}, not {value!r}.")
    return number


def _concatenated(parts: list[Any]) -> Any:
    return list(itertools.chain.from_iterable(parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def _stacked(values: Any) -> Any:
    """Rows in buckets are stored ragged, but those of one step have one width."""
    return np.array(values) if isinstance(values, list) and len(set(map(len, values))) == 1 else values


def _columns(record: pa.RecordBatch, kept: frozenset[str]) -> dict[str, _Column]:
    """Columns that a trainer only wants to find empty are left out, since no collator stacks None."""
    return {
        name: _as_python(column) if name in kept else _as_arrays(column)
        for name, column in zip(record.schema.names, record.columns, strict=True)
        if name in kept or not pa.types.is_null(column.type)
    }


def _as_python(column: pa.Array) -> _Column:
    return lambda start, stop: column[start:stop].to_pylist()


def _as_arrays(column: pa.Array) -> _Column:
    if pa.types.is_list(column.type):
        values, lengths = arrow.lists(column)
        bounds = np.append(0, ends_of(lengths))
        return lambda start, stop: [
            values[low:high].astype(np.int64) for low, high in itertools.pairwise(bounds[start : stop + 1].tolist())
        ]
    is_wide = pa.types.is_fixed_size_list(column.type)
    cells = arrow.lists(column)[0].reshape(len(column), -1) if is_wide else arrow.numbers(column)
    dtype = np.dtype(bool if cells.dtype == bool else np.int64)
    return lambda start, stop: cells[start:stop].astype(dtype)
