"""A reader's rows, and a dataset's tokenizer, in the types that TRL's trainers insist on."""

import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import transformers

from varprep.base.arrays import IGNORE
from varprep.errors import UsageError
from varprep.model.manifest import Manifest
from varprep.pipeline.dataset import DatasetLike, resolve
from varprep.reader import Reader
from varprep.reader.columns import Columns
from varprep.store.load import tokenizer_files
from varprep.targets.carried import LOSS_WEIGHTS

_NUMBER = "row"


class LazyRows(datasets.Dataset):  # type: ignore[misc]
    """A `datasets.Dataset` that holds only the numbers of a reader's rows, and reads a row when it is asked for."""

    @classmethod
    def of(cls, reader: Reader, step_rows: int | None = None) -> "LazyRows":
        """Given the rows of a step, loss weights are scaled so that each step's trained tokens have a mean of 1."""
        numbers = pa.table({_NUMBER: np.arange(len(reader), dtype=np.min_scalar_type(len(reader)))})
        rows: LazyRows = cls(numbers, fingerprint=datasets.fingerprint.generate_random_fingerprint())
        # `set_transform` would pickle the reader, to make a fingerprint of it.
        rows._format_type, rows._format_kwargs = "custom", {"transform": _Read(reader, step_rows)}
        return rows

    def stored(self) -> datasets.Dataset:
        """A copy in the cache of `datasets`, to which TRL can add columns. All ranks of a machine share it."""
        return datasets.Dataset.from_generator(self._format_kwargs["transform"].all_rows)

    def map(self, *args: Any, **options: Any) -> Any:
        raise UsageError(
            "this trainer would prepare rows that are ready. "
            "Take DPOTrainer, KTOTrainer and RewardTrainer from varprep.integrations.trl."
        )

    filter = map


class _Read:
    """Gives the rows of a micro-batch, by their numbers.

    A rank, or a loader's worker, asks for micro-batches at equal distances. Once it has, the next are read ahead.
    """

    def __init__(self, reader: Reader, step_rows: int | None) -> None:
        self._reader, self._step_rows = reader, step_rows
        self._scale = functools.lru_cache(2)(self._step_scale)
        self._last, self._distance, self._process = range(0), 0, 0
        self._ahead: Iterator[Columns] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Read, (self._reader, self._step_rows)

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
        if self._step_rows and LOSS_WEIGHTS in columns:
            for number, weights in zip(numbers, columns[LOSS_WEIGHTS], strict=True):
                weights *= self._scale(number // self._step_rows)
        return columns

    def _read(self, span: range) -> Columns:
        distance, size = span.start - self._last.start, len(span)
        is_regular = distance == self._distance and distance >= size == len(self._last)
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

    def all_rows(self) -> Iterator[dict[str, Any]]:
        for row in self._reader:
            yield {name: values.tolist() for name, values in row.items()}

    def _step_scale(self, number: int) -> float:
        """A trainer divides a step's loss by its trained tokens. With this factor, that is by their weights."""
        assert self._step_rows is not None
        step = self._reader[number * self._step_rows : (number + 1) * self._step_rows]
        trained, weight = np.count_nonzero(step["labels"] != IGNORE), step[LOSS_WEIGHTS].sum(dtype=np.float64)
        return float(trained / weight) if weight else 0.0


def tokenizer_of(dataset: DatasetLike, manifest: Manifest) -> Any:
    """The tokenizer that the dataset was made with, padding as its rows do."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in tokenizer_files(resolve(dataset), manifest).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.pad_token_id = manifest.tokenizer.pad_id
    return tokenizer
