"""A data loader and two collators for torch.

A collator takes a list of rows, from `varprep.open` or `datasets`, or one micro-batch of `Reader.batches`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import varprep
from varprep.base.arrays import IGNORE, ramps
from varprep.errors import UsageError
from varprep.model.manifest import TRAIN
from varprep.pipeline.dataset import DatasetLike
from varprep.store.reader import Reader
from varprep.store.training_progress import Progress
from varprep.targets import TARGETS

Rows = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_ALWAYS_RAGGED = "seq_lengths"
_NOT_PASSED_ON = frozenset({"input_ids", "labels", "position_ids", "attention_mask", _ALWAYS_RAGGED})


def collate(rows: Rows) -> dict[str, Any]:
    """One tensor for each column, with the rows stacked and integers as int64. Nothing is padded and nothing added.

    `seq_lengths` stays a list of tensors, and columns that are null are left out.
    """
    return {
        name: [_tensor(np.asarray(row)) for row in values] if name == _ALWAYS_RAGGED else _stacked(name, values)
        for name, values in _by_column(rows).items()
        if values[0] is not None
    }


def collate_flat(rows: Rows, *, seq_idx: bool = False) -> dict[str, Any]:
    """All rows as one, with the boundaries of their pieces in the form that flash attention takes from transformers.

    A packed row's padding stays, as a piece with nothing trained, so that batches have one shape. Padded rows lose
    theirs. There is no `attention_mask`: with one, pieces would attend to each other. `seq_idx=True` adds each token's
    piece number, by which recurrent and convolutional layers restart. Other columns of tokens are passed on.
    """
    columns = _by_column(rows)
    if "input_ids" not in columns or "kto_tags" in columns or {"label", "attention_mask"} <= columns.keys():
        raise UsageError(
            f"rows with the columns {', '.join(columns)} can't be flattened: that takes the `input_ids` of text or "
            "supervised examples. Use `collate`."
        )
    others = {name: values for name, values in columns.items() if name not in _NOT_PASSED_ON and np.ndim(values[0])}
    cells = {"input_ids": columns["input_ids"], "labels": columns.get("labels", columns["input_ids"]), **others}
    flat = {name: _end_to_end(values) for name, values in cells.items()}
    if "position_ids" in columns:
        flat["position_ids"] = _end_to_end(columns["position_ids"])
    else:
        flat["position_ids"] = ramps(np.array([len(row) for row in columns["input_ids"]]))
        if "attention_mask" in columns:
            real = _end_to_end(columns["attention_mask"]) != 0
            flat = {name: values[real] for name, values in flat.items()}
    is_first = flat["position_ids"] == 0
    flat["labels"][is_first] = IGNORE  # or the end of one piece would be trained to predict the next
    bounds = np.append(np.flatnonzero(is_first), len(is_first)).astype(np.int32)
    cumulative, longest = torch.from_numpy(bounds), int(np.diff(bounds).max())
    batch = {name: _tensor(values[None]) for name, values in flat.items()}
    batch |= {
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
    }
    if seq_idx:
        batch["seq_idx"] = torch.from_numpy(np.cumsum(is_first, dtype=np.int32)[None] - 1)
    return batch


def loader(
    dataset: DatasetLike,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    start_step: int = 0,
    num_workers: int = 0,
    split: str = TRAIN,
    collate_fn: Callable[[Rows], Any] = collate,
    pin_memory: bool = False,
) -> "_Loader":
    """A `DataLoader` of one rank's collated micro-batches, in the order of the plan, from the start of a step.

    `rank` and `world_size` default to those of `torch.distributed`. Without it, a loader given neither has all the
    rows, and one given only `rank` is one of the planned ranks. Its `state_dict` is the same on every rank, and
    `load_state_dict` takes it on any number of ranks. `steps()` gives the same micro-batches a step at a time.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        if rank is None and world_size not in (None, 1, torch.distributed.get_world_size()):
            raise UsageError(f"world_size {world_size} is not torch.distributed's. Pass the data-parallel `rank` too.")
        world_size = torch.distributed.get_world_size() if world_size is None else world_size
        rank = torch.distributed.get_rank() if rank is None and world_size > 1 else rank
    elif rank is None:
        if world_size not in (None, 1):
            raise UsageError(f"world_size is {world_size}, and torch.distributed is not running. Pass `rank` too.")
        world_size = 1
    batches = _MicroBatches(varprep.open(dataset, split), rank or 0, world_size, batch_size, start_step)
    return _Loader(batches, batch_size=None, num_workers=num_workers, collate_fn=collate_fn, pin_memory=pin_memory)


@dataclass(frozen=True)
class Step:
    """One optimizer step, as one rank sees it."""

    number: int
    """Counted from 0, through all phases."""
    batches: list[Any]
    """This rank's micro-batches."""
    trained_tokens: int
    """On all ranks together: what the sum of the step's token losses is divided by."""


class _MicroBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """One rank's micro-batches from a place in the plan: a step, and the first row in it that no rank has had."""

    def __init__(
        self, rows: Reader, rank: int, world_size: int | None, batch_size: int | None, start_step: int
    ) -> None:
        self._micro_batches = functools.partial(rows._micro_batches, world_size=world_size, batch_size=batch_size)
        self._micro_batches(rank, start_step)  # checks the arguments
        self.rows, self._rank = rows, rank
        self.first = self.start = next(self.places((start_step, 0)))

    def _from(self, place: tuple[int, int], rank: int) -> Iterator[tuple[int, slice]]:
        step, row = place
        return itertools.dropwhile(lambda entry: entry[1].start < row, self._micro_batches(rank, step))

    def remaining(self) -> Iterator[tuple[int, slice]]:
        """The step and the rows of each micro-batch that the next pass gives."""
        return self._from(self.start, self._rank)

    def places(self, place: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """The place before each micro-batch, and then the end."""
        # Where no steps were planned, their numbers depend on the ranks and the batch size.
        steps = self.rows.steps or 0
        yield from ((step if steps else 0, rows.start) for step, rows in self._from(place, 0))
        yield steps, len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A loader asks its workers in turn, so each reads ahead along its own share."""
        spans = (rows for _, rows in self.remaining())
        if worker := torch.utils.data.get_worker_info():
            return self.rows._read_ahead(itertools.islice(spans, worker.id, None, worker.num_workers))
        return self.rows._read_ahead(spans)

    @functools.cached_property
    def _length(self) -> int:
        return sum(1 for _ in self._from(self.first, self._rank))

    def __len__(self) -> int:
        return self._length


class _Loader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """It counts the micro-batches that it has handed over, so what its workers read ahead is not lost."""

    _place: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Any]:
        batches, places = super().__iter__(), self.dataset.places(self.dataset.start)
        self._place, self.dataset.start = next(places), self.dataset.first  # a loaded state holds for one pass
        return self._counted(batches, places)

    def _counted(self, batches: Iterator[Any], places: Iterator[tuple[int, int]]) -> Iterator[Any]:
        for batch in batches:
            self._place = next(places)
            yield batch

    def steps(self) -> Iterator[Step]:
        """The micro-batches of each optimizer step together. Steps may differ in size, as in a ramp of batch sizes."""
        rows, first = self.dataset.rows, self.dataset.start[1]
        planned, batches = self.dataset.remaining(), iter(self)
        for number, group in itertools.groupby(planned, key=lambda entry: entry[0]):
            taken = [next(batches) for _ in group]
            if rows.steps:  # a state may have been saved within the step
                first = rows._manifest.phase_of_step(number).row_of(number)
            assert self._place is not None
            yield Step(number, taken, _trained_tokens(rows, first, self._place[1]))
            first = self._place[1]

    @functools.cached_property
    def _progress(self) -> Progress:
        return Progress(self.dataset.rows)

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state((self._place or self.dataset.start)[1])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of this dataset, or of one that had the same rows up to there."""
        self._progress.resume(state)
        place = state["step"], state["row"]
        if next(self.dataset.places(place)) != place:
            raise UsageError(
                f"this loader state was saved at row {place[1]:,}, where no micro-batches of this world size and batch "
                "size begin. Resume with those that saved it, or from a state saved after an optimizer step."
            )
        self.dataset.start = self._place = place


def _trained_tokens(rows: Reader, start: int, stop: int) -> int:
    shape = rows._manifest.rows
    if shape and TARGETS[shape.target].trains_on_padding:  # such rows have no labels, and no boundaries
        return (stop - start) * shape.seq_len
    return sum(part.stored_total(part.pieces.trained) for part in rows._plan(start, stop))


def _by_column(rows: Rows) -> Mapping[str, Any]:
    return rows if isinstance(rows, Mapping) else {name: [row[name] for row in rows] for name in rows[0]}


def _stacked(name: str, values: Any) -> Any:
    try:
        array = np.asarray(values)
    except ValueError:
        widths = sorted({len(row) for row in values})
        raise UsageError(
            f"{name} has rows of {widths[0]:,} to {widths[-1]:,} values, which can't be stacked. Make rows with "
            "`varprep pack` or `varprep pad` and read those in buckets in order, or use `collate_flat`."
        ) from None
    return _tensor(array) if array.dtype.kind in "biuf" else list(values)


def _end_to_end(values: Any) -> NDArray[Any]:
    return np.concatenate([np.asarray(row) for row in values])


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    # `datasets` gives float32 columns as Python's floats, which NumPy takes for float64.
    dtype = {"i": np.int64, "u": np.int64, "f": np.float32 if array.ndim > 1 else None}.get(array.dtype.kind)
    return torch.from_numpy(np.require(array, dtype, "W"))
