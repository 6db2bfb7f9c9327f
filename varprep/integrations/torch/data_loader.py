"""A `DataLoader` that follows a dataset's plan, and resumes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import varprep
from varprep.base import words
from varprep.base.arrays import IGNORE
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.integrations.torch.collators import Rows, collate
from varprep.integrations.torch.token_loss import router_factor_of, unwrap_model, weighted_token_loss
from varprep.integrations.training_progress import TrainingProgress, read_loss_weights
from varprep.model.manifest import TRAIN, Manifest, RowsManifest
from varprep.pipeline.dataset import DatasetLike
from varprep.store.reader import Reader
from varprep.targets import TARGETS, advice
from varprep.targets.extra_columns import LOSS_WEIGHTS


def loader(
    dataset: DatasetLike,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    start_step: int = 0,
    num_workers: int = 0,
    split: str = TRAIN,
    model: Any = None,
    collate_fn: Callable[[Rows], Any] | None = None,
    pin_memory: bool = False,
    weighted: bool = False,
    new_tokenizer: bool = False,
) -> "PlannedLoader":
    """A `DataLoader` of one rank's collated micro-batches, in the order of the plan, from the start of a step.

    `rank` and `world_size` default to those of `torch.distributed`. Without it, a loader given neither has all the
    rows, and one given only `rank` is one of the planned ranks. Its `state_dict` is the same on every rank, and
    `load_state_dict` takes it on any number of ranks. `steps()` gives the same micro-batches a step at a time.

    `model`, of transformers and on its device, gets the tests of `trainer_inputs`, whose `new_tokenizer` this is too.
    The batches are then in the format that it needs. Rows that share prefixes or have images need that or a
    `collate_fn`. For others, the default is `collate`.

    Data with loss weights needs `weighted=True`, which says that the loop applies them, as `Step.loss` does.
    """
    reader = varprep.open(dataset, split)
    if _has_weights(reader._manifest) and not weighted:
        raise UsageError(
            f"{reader._store.name} has loss weights, and a model's own loss ignores them. Take each micro-batch's "
            "loss from `step.loss(model, batch)`, or apply them yourself. Then pass weighted=True to `loader`."
        )
    if model is not None and collate_fn is not None:
        raise UsageError("`model` chooses the collator, so pass either that or `collate_fn`.")
    assumes_one_process = False
    if _is_distributed():
        if rank is None and world_size not in (None, 1, torch.distributed.get_world_size()):
            raise UsageError(f"world_size {world_size} is not torch.distributed's. Pass the data-parallel `rank` too.")
        world_size = torch.distributed.get_world_size() if world_size is None else world_size
        rank = torch.distributed.get_rank() if rank is None and world_size > 1 else rank
    elif rank is None:
        if world_size not in (None, 1):
            raise UsageError(f"world_size is {world_size}, and torch.distributed is not running. Pass `rank` too.")
        assumes_one_process, world_size = world_size is None, 1
    batches = _MicroBatches(reader, rank or 0, world_size, batch_size, start_step)
    collate_fn = collate_fn or _default_collator(reader, model, batches.world_size, new_tokenizer)
    made = PlannedLoader(
        batches, batch_size=None, num_workers=num_workers, collate_fn=collate_fn, pin_memory=pin_memory
    )
    made._assumes_one_process = assumes_one_process
    return made


def _default_collator(reader: Reader, model: Any, ranks: int, new_tokenizer: bool) -> Callable[[Rows], Any]:
    manifest = reader._manifest
    if model is None:
        if manifest.has_trees:
            raise UsageError(
                f"the rows of {reader._store.name} share prefixes, and not every model can take their mask. Pass "
                "model=model to `loader`, which tests it. For a model of your own, pass collate_fn=collate_tree."
            )
        if manifest.images:
            raise UsageError(
                f"the rows of {reader._store.name} have images, whose inputs depend on the model. Pass model=model "
                "to `loader`, which tests it and makes the pixels."
            )
        return collate
    has_padded_images = manifest.images and not manifest.is_preference
    if not (
        isinstance(manifest, RowsManifest)
        and (manifest.rows.packed or has_padded_images)
        and advice.takes_one_call(manifest)
    ):
        if manifest.images:
            raise UsageError("`loader` makes pixels for packed rows, or for padded chats. Run `varprep pack` first.")
        raise UsageError("`model` is for rows that were packed for the target hf or trl. Leave it out.")
    from varprep.integrations.images.pixels import Pixels  # these need transformers
    from varprep.integrations.trainer import model_checks
    from varprep.integrations.trainer.dataset_tokenizer import DatasetTokenizer
    from varprep.integrations.trainer.input_formats import ModelCollator

    model, pixels = unwrap_model(model), Pixels.of(reader)
    tokenizer = DatasetTokenizer.of(reader, pixels).tokenizer
    if own := model_checks.check_model(model, None, manifest, tokenizer, new_tokenizer=new_tokenizer):
        model_checks.check_new_tokens_train(model, own, tokenizer)
    collator = ModelCollator(manifest, pixels)
    collator.fit(model, None, ranks)
    return collator


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _has_weights(manifest: Manifest) -> bool:
    return bool(manifest.rows.loss_weights) if manifest.rows else manifest.has_weights


@frozen
class Step:
    """One optimizer step, as one rank sees it."""

    number: int
    """Counted from 0, through all phases."""
    batches: list[Any]
    """This rank's micro-batches."""
    trained_tokens: int
    """On all ranks together."""
    total_weight: float
    """The sum of the rows' `loss_weights` on all ranks together, or else `trained_tokens`."""
    _manifest: Manifest = dataclasses.field(repr=False)

    def loss(self, model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
        """Run a language model of transformers on one of the `batches`, and give its share of the step's mean loss."""
        if not self._manifest.example_kind.has_token_loss:
            raise UsageError(
                f"`step.loss` is the next-token loss, which is not for {self._manifest.example_kind.noun}."
            )
        needed = ["input_ids", "labels"]
        if is_weighted := _has_weights(self._manifest):
            needed.append(LOSS_WEIGHTS)
        if missing := [name for name in needed if name not in batch]:
            raise UsageError(
                f"`step.loss` needs the batch's {missing[0]}. Make rows with `varprep pack` or `varprep pad` for the "
                "target hf or trl, and collate them with `collate`, `collate_flat` or `collate_tree`."
            )
        labels = batch["labels"]
        weights = batch[LOSS_WEIGHTS] if is_weighted else labels != IGNORE
        inputs = {name: value for name, value in batch.items() if name not in ("labels", LOSS_WEIGHTS)}
        outputs = model(**inputs | {"use_cache": False})  # with a cache, transformers looks for no boundaries
        return weighted_token_loss(outputs, labels, weights, self.total_weight, router_factor_of(model))


class _Position(NamedTuple):
    """A point in the plan that is the same for all ranks."""

    step: int
    row: int
    """The first that no rank has had."""


class _MicroBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """One rank's micro-batches. The next pass begins at `start`, which is `first` unless a state was loaded."""

    def __init__(
        self, reader: Reader, rank: int, world_size: int | None, batch_size: int | None, start_step: int
    ) -> None:
        self._micro_batches = functools.partial(reader._micro_batches, world_size=world_size, batch_size=batch_size)
        self._micro_batches(rank, start_step)  # checks the arguments
        self.reader, self._rank = reader, rank
        phases = reader._manifest.phases
        self.world_size = world_size or (phases[-1].world_size if phases else 1)
        self.first = self.start = next(self.positions(_Position(start_step, 0)))

    def _from(self, position: _Position, rank: int) -> Iterator[tuple[int, slice]]:
        in_step = self._micro_batches(rank, position.step)
        return ((step, rows) for step, rows in in_step if rows.start >= position.row)

    def remaining(self) -> Iterator[tuple[int, slice]]:
        """The step and the rows of each micro-batch that the next pass gives."""
        return self._from(self.start, self._rank)

    def positions(self, start: _Position) -> Iterator[_Position]:
        """The position before each micro-batch, and then the end."""
        # Where no steps were planned, their numbers depend on the ranks and the batch size.
        steps = self.reader.steps or 0
        yield from (_Position(step if steps else 0, rows.start) for step, rows in self._from(start, 0))
        yield _Position(steps, len(self.reader))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A loader asks its workers in turn, so each reads ahead along its own share."""
        spans = (rows for _, rows in self.remaining())
        if worker := torch.utils.data.get_worker_info():
            return self.reader._read_ahead(itertools.islice(spans, worker.id, None, worker.num_workers))
        return self.reader._read_ahead(spans)

    @functools.cached_property
    def _length(self) -> int:
        return sum(1 for _ in self._from(self.first, self._rank))

    def __len__(self) -> int:
        return self._length


class PlannedLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """What `loader` gives. Its state counts the micro-batches handed over, not those that its workers read ahead."""

    _position: _Position | None = None
    _assumes_one_process = False
    _to_device: Callable[[Any], Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._assumes_one_process and _is_distributed() and torch.distributed.get_world_size() > 1:
            raise UsageError(
                "this loader was made before torch.distributed began, so every rank would train all the rows. Call "
                "`loader` after `Accelerator()` or `init_process_group`, or pass `rank` and `world_size`."
            )
        batches, positions = super().__iter__(), self.dataset.positions(self.dataset.start)
        self._position = next(positions)
        return self._hand_over(batches, positions)

    def _hand_over(self, batches: Iterator[Any], positions: Iterator[_Position]) -> Iterator[Any]:
        """A loaded state holds until a pass reaches the end, so a look at the first batch doesn't lose it."""
        for batch in batches:
            self._position = next(positions)
            if self._position.row == len(self.dataset.reader):  # a loop may stop here, and ask for no more
                self.dataset.start = self.dataset.first
            yield self._to_device(batch) if self._to_device else batch
        self.dataset.start = self.dataset.first

    @property
    def _is_accelerate_prepared(self) -> bool:
        """So `Accelerator.prepare` gives this loader back. It would otherwise divide one rank's rows among all."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """`prepare` sets this as it returns. Its caller then expects a rank's share of the rows, on the device."""
        import accelerate

        state = accelerate.state.AcceleratorState()
        ranks = state.num_processes
        if state.parallelism_config:
            ranks = state.parallelism_config.data_parallel_size
        if self.dataset.world_size != ranks:
            raise UsageError(
                f"this loader is for {words.counted(self.dataset.world_size, 'rank')}, and accelerate has {ranks} that "
                "train different rows. Call `loader` after `Accelerator()`, with the data-parallel `rank` and "
                "`world_size`. If those are right, leave the loader out of `prepare`."
            )
        self._to_device = functools.partial(accelerate.utils.send_to_device, device=state.device)

    def steps(self) -> Iterator[Step]:
        """The micro-batches of each optimizer step together. Steps may differ in size, as in a ramp of batch sizes."""
        reader, first_row = self.dataset.reader, self.dataset.start.row
        planned, batches = self.dataset.remaining(), iter(self)
        for number, group in itertools.groupby(planned, key=lambda entry: entry[0]):
            taken = [next(batches) for _ in group]
            if reader.steps:  # a state may have been saved within the step
                first_row = reader._manifest.phase_of_step(number).row_of(number)
            assert self._position is not None
            yield Step(number, taken, *_step_totals(reader, first_row, self._position.row), reader._manifest)
            first_row = self._position.row
        next(batches, None)  # ends the pass

    @functools.cached_property
    def _progress(self) -> TrainingProgress:
        return TrainingProgress(self.dataset.reader)

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state((self._position or self.dataset.start).row)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of this dataset, or of one that had the same rows up to there."""
        self._progress.resume(state)
        position = _Position(state["step"], state["row"])
        if next(self.dataset.positions(position)) != position:
            raise UsageError(
                f"this loader state was saved at row {position.row:,}, where no micro-batches of this world size and "
                "batch size begin. Resume with those that saved it, or from a state saved after an optimizer step."
            )
        self.dataset.start = self._position = position


def _step_totals(reader: Reader, start: int, stop: int) -> tuple[int, float]:
    """The trained tokens of these rows, and their weight."""
    shape = reader._manifest.rows
    if shape and TARGETS[shape.target].trains_on_padding:  # such rows have no labels, and no boundaries
        tokens = (stop - start) * shape.seq_len
    else:
        tokens = sum(part.stored_total(part.pieces.trained) for part in reader._plan(start, stop))
    if shape and shape.loss_weights:
        return tokens, sum(float(some.sum(dtype=np.float64)) for some in read_loss_weights(reader, start, stop))
    return tokens, float(tokens)
