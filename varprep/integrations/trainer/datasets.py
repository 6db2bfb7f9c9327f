"""A reader's rows, and a dataset's tokenizer, in the types that TRL's trainers insist on."""

import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import transformers

from varprep.base.arrays import IGNORE
from varprep.data.manifest import Manifest
from varprep.dataset import DatasetLike, resolve
from varprep.errors import UsageError
from varprep.formats.load import tokenizer_files
from varprep.formats.targets.carried import LOSS_WEIGHTS
from varprep.reader import Reader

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
    def __init__(self, reader: Reader, step_rows: int | None) -> None:
        self._reader, self._step_rows = reader, step_rows
        self._scale = functools.lru_cache(2)(self._step_scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Read, (self._reader, self._step_rows)

    def __call__(self, batch: Mapping[str, Sequence[int]]) -> dict[str, list[Any]]:
        rows = [self._row(number) for number in batch[_NUMBER]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def all_rows(self) -> Iterator[dict[str, Any]]:
        yield from map(self._row, range(len(self._reader)))

    def _row(self, number: int) -> dict[str, Any]:
        row = self._reader[number]
        if "prompt_ids" in row:  # TRL joins prompt and answer with `+`, which would add arrays up
            return {name: values.tolist() for name, values in row.items()}
        if self._step_rows and LOSS_WEIGHTS in row:
            row[LOSS_WEIGHTS] = row[LOSS_WEIGHTS] * self._scale(number - number % self._step_rows)
        return row

    def _step_scale(self, first: int) -> float:
        """A trainer divides a step's loss by its trained tokens. With this factor, that is by their weights."""
        assert self._step_rows is not None
        step = self._reader[first : first + self._step_rows]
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
