"""A reader's rows as a `datasets.Dataset`, the type that TRL's trainers insist on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from varprep.errors import UsageError
from varprep.store.numpy_rows import Columns
from varprep.store.reader import Reader

_NUMBER = "row"


class LazyDataset(datasets.Dataset):  # type: ignore[misc]
    """It holds only the numbers of a reader's rows, and reads a row when it is asked for."""

    @classmethod
    def of(cls, reader: Reader) -> "LazyDataset":
        numbers = pa.table({_NUMBER: np.arange(len(reader), dtype=np.min_scalar_type(len(reader)))})
        rows: LazyDataset = cls(numbers, fingerprint=datasets.fingerprint.generate_random_fingerprint())
        # `set_transform` would pickle the reader, to make a fingerprint of it.
        rows._format_type, rows._format_kwargs = "custom", {"transform": _RowsByNumber(reader)}
        rows.reader = reader
        return rows

    def map(self, *args: Any, **options: Any) -> Any:
        raise UsageError(
            "this trainer would prepare rows that are ready. "
            "Take DPOTrainer, KTOTrainer and RewardTrainer from varprep.integrations.trl."
        )

    filter = map


class _RowsByNumber:
    """Gives the rows of a micro-batch, by their numbers.

    A rank, or a loader's worker, asks for micro-batches at equal distances. Once it has, the next are read ahead.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._last, self._distance, self._process = range(0), 0, 0
        self._ahead: Iterator[Columns] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _RowsByNumber, (self._reader,)

    def __call__(self, batch: Mapping[str, Sequence[int]]) -> dict[str, list[Any]]:
        numbers = list(batch[_NUMBER])
        span = range(numbers[0], numbers[0] + len(numbers))
        if numbers == list(span):
            columns = {name: list(values) for name, values in self._read(span).items()}
        else:
            rows = [self._reader[number] for number in numbers]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
        if "prompt_ids" in columns:  # TRL joins prompt and answer with `+`, which would add arrays up
            return {name: [value.tolist() for value in values] for name, values in columns.items()}
        return columns

    def _read(self, span: range) -> Columns:
        distance, size = span.start - self._last.start, len(span)
        is_regular = distance == self._distance and size == len(self._last) and distance >= size
        self._last, self._distance = span, distance
        if not is_regular:
            self._ahead = None
            return self._reader[span.start : span.stop]
        if self._ahead is None or self._process != os.getpid():  # a forked worker has none of its parent's threads
            starts = range(span.start, len(self._reader) - size + 1, distance)
            self._ahead = self._reader._read_ahead(slice(start, start + size) for start in starts)
            self._process = os.getpid()
        ahead, self._ahead = self._ahead, None  # after an error, start again
        columns, self._ahead = next(ahead), ahead
        return columns
