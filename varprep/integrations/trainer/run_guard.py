"""Checks on a run as it is trained: that its steps are the planned ones, and that a checkpoint fits it."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

from varprep.base import words
from varprep.errors import VarprepError
from varprep.integrations.images.pixels import Pixels
from varprep.integrations.trainer import arguments, hooks, trainer_checks
from varprep.integrations.training_progress import TrainingProgress
from varprep.store.reader import Reader

_KEY = "varprep"
"""Under `stateful_callbacks` in a checkpoint's trainer_state.json."""
_LOG = logging.getLogger("varprep")


def add(trainer: Any, reader: Reader) -> None:
    if not any(isinstance(callback, _RunGuard) for callback in trainer.callback_handler.callbacks):
        guard = _RunGuard(trainer, reader)
        trainer.add_callback(guard)
        hooks.wrap(trainer, "train", guard.train)
        hooks.wrap(trainer, "get_batch_samples", guard.get_batch_samples)


class _RunGuard(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, reader: Reader) -> None:
        self._trainer, self._reader, self._progress = trainer, reader, TrainingProgress(reader)
        self._step_rows = arguments.step_rows(reader._manifest) if reader.steps else None
        self._has_checked_step = False

    def train(
        self, original: Callable[..., Any], resume_from_checkpoint: Any = None, *given: Any, **options: Any
    ) -> Any:
        """A checkpoint is refused before its weights are loaded, so the model is still the one that was given."""
        if self._step_rows:
            trainer_checks.check_steps(self._trainer, self._reader)
        folder, output = resume_from_checkpoint, self._trainer.args.output_dir
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(output) if Path(output).is_dir() else None
        if folder and (path := Path(folder, TRAINER_STATE_NAME)).exists():
            state = json.loads(path.read_text())
            if saved := (state.get("stateful_callbacks") or {}).get(_KEY):
                self._check_checkpoint(state["global_step"], saved)
        return original(resume_from_checkpoint, *given, **options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """A subclass may have chosen a checkpoint of its own."""
        self._has_checked_step = False
        if not state.global_step:
            return
        if saved := state.stateful_callbacks.get(_KEY):
            self._check_checkpoint(state.global_step, saved)
        else:
            _LOG.warning("this checkpoint doesn't say what it was trained on. It must have been this same dataset.")

    def _check_checkpoint(self, step: int, saved: Mapping[str, Any]) -> None:
        if saved["row"] != self._rows_reached(step):
            raise self._progress.refusal(saved)
        self._progress.resume(saved)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.should_save:
            state.stateful_callbacks[_KEY] = self._progress.state(self._rows_reached(state.global_step))

    def _rows_reached(self, step: int) -> int:
        """Rows that are no run may be shuffled, so there every step depends on all of them."""
        return step * self._step_rows if self._step_rows else len(self._reader)

    def get_batch_samples(self, original: Callable[..., Any], *given: Any) -> Any:
        batches, count = original(*given)
        if not self._has_checked_step and self._step_rows and hasattr(self._trainer.train_dataset, "__len__"):
            self._check_step(batches, self._step_rows)
        self._has_checked_step = True
        return batches, count

    def _check_step(self, batches: list[Mapping[str, Any]], step_rows: int) -> None:
        """All ranks together must hold the tokens of the step's rows, each row as often as every other.

        Counting tokens works however the trainer deals rows out, copies them or cuts them apart.
        """
        trainer, args = self._trainer, self._trainer.args
        loader, first = trainer.get_test_dataloader(trainer.train_dataset), trainer.state.global_step * step_rows
        share = range(first + args.process_index, first + step_rows, args.world_size)
        planned = self._token_counts(loader.collate_fn([loader.dataset[row]]) for row in share)
        found = self._token_counts(batches)
        copies = max(1, int(found.sum()) // max(1, int(planned.sum())))
        if not torch.equal(found, copies * planned):
            raise VarprepError(
                f"the ranks together did not get the {words.counted(step_rows, 'row')} of step "
                f"{trainer.state.global_step:,}. The trainer counts {hooks.data_parallel_ranks(trainer)} of its "
                f"{args.world_size} processes as data-parallel, and deals out rows in another way. Train with no "
                "sampler of your own and no other kind of parallelism, or use varprep.integrations.torch.loader."
            )

    def _token_counts(self, batches: Iterable[Mapping[str, Any]]) -> torch.Tensor:
        """How often each id occurs in these batches on all ranks. Padding depends on the batch, so it doesn't count."""
        trainer, facts = self._trainer, self._reader._manifest.tokenizer
        counts = torch.zeros(facts.vocab_size, dtype=torch.int64)
        for batch in batches:
            counts += torch.bincount(batch["input_ids"].flatten().cpu(), minlength=len(counts))[: len(counts)]
        for padding in (facts.pad_id, getattr(trainer.processing_class, "pad_token_id", None)):
            if padding is not None and padding < len(counts):
                counts[padding] = 0
        if images := self._reader._manifest.images:  # a batch without one gets a dummy image
            counts[Pixels(self._reader, images).dummy.ids] = 0
        return trainer.accelerator.reduce(counts.to(trainer.args.device), "sum")
