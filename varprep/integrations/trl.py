"""TRL's preference trainers, for rows of tokenized preference data. TRL's own tokenize again, and shuffle."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import datasets
import pyarrow.compute as pc
import torch
import trl
from torch.utils.data import SequentialSampler

from varprep.errors import UsageError
from varprep.integrations.trainer import pairs
from varprep.integrations.trainer.datasets import LazyRows

_PROMPT = "prompt_ids"


class _AsStored:
    """Makes a TRL trainer take its datasets as they are, and refuse settings that would change them unnoticed."""

    _ANSWERS: ClassVar[tuple[str, ...]]
    _LABELS: ClassVar[tuple[str, ...]] = ()
    train_dataset: Any

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if isinstance(dataset, LazyRows):  # `trainer_inputs` has checked it
            return dataset.stored() if getattr(args, "precompute_ref_log_probs", False) else dataset
        # TRL joins prompt and answer with `+`, which would add tensors up.
        dataset, wanted = dataset.with_format(None), (_PROMPT, *self._ANSWERS, *self._LABELS)
        if missing := [name for name in wanted if name not in next(iter(dataset))]:
            raise UsageError(
                f"the {dataset_name} dataset has no {missing[0]}, and this trainer takes {', '.join(wanted)}. "
                "Make it with `varprep pad --target trl`, or pass packed pairs through `trainer_inputs`."
            )
        is_stream = isinstance(dataset, datasets.IterableDataset)
        if is_stream and (args.world_size > 1 or args.dataloader_num_workers > 1):
            raise UsageError(
                "TRL deals a stream's shards to its ranks and loader workers, which breaks the order and the steps. "
                "Open the dataset with `load_from_disk`."
            )
        if args.max_length is None:
            return dataset
        if is_stream:
            return dataset.map(functools.partial(_checked_row, answers=self._ANSWERS, limit=args.max_length))
        table = dataset.with_format("arrow")[:]
        prompts = pc.list_value_length(table[_PROMPT])
        longest = [pc.max(pc.add(prompts, pc.list_value_length(table[name]))).as_py() for name in self._ANSWERS]
        _refuse_cut(max(longest), args.max_length)
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        masks = [name.replace("_ids", "_mask") for name in self._ANSWERS]
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, _PROMPT, *masks]))

    @property
    def data_collator(self) -> Any:
        return self._collator

    @data_collator.setter
    def data_collator(self, collator: Any) -> None:
        self._collator: Any = functools.partial(_with_masks, collator)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return None if isinstance(dataset, datasets.IterableDataset) else SequentialSampler(dataset)


def _with_masks(collate: Callable[[Any], Any], rows: Sequence[Mapping[str, Any]]) -> Any:
    batch = collate(rows)
    masks = {
        "completion_mask": ("chosen_mask", "rejected_mask", "completion_mask"),
        "KL_completion_mask": ("KL_completion_mask",),
    }
    for target, names in masks.items():
        answers = [(row[_PROMPT], row[name]) for name in names for row in rows if name in row]
        for place, (prompt, mask) in enumerate(answers if target in batch else ()):
            batch[target][place, len(prompt) : len(prompt) + len(mask)] = torch.tensor(mask)
    return batch


def _checked_row(row: Mapping[str, Any], answers: Sequence[str], limit: int) -> Mapping[str, Any]:
    _refuse_cut(len(row[_PROMPT]) + max(len(row[name]) for name in answers), limit)
    return row


def _refuse_cut(length: int, limit: int) -> None:
    if length > limit:
        raise UsageError(
            f"max_length={limit} would cut a row of {length:,} tokens. Set it to the --seq-len of `varprep pad`."
        )


class DPOTrainer(_AsStored, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` on tokenized pairs, in stored order. Packed pairs come through `trainer_inputs`."""

    _ANSWERS = ("chosen_ids", "rejected_ids")

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """A step's micro-batches. For packed ones, the count is that of its pairs, on all ranks."""
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and pairs.is_packed(batches[0]):
            count = self.accelerator.reduce(torch.tensor(sum(map(pairs.count, batches)), device=device), "sum")
        return batches, count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not pairs.is_packed(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs:
            raise UsageError("packed pairs give `compute_metrics` no logits. Leave it out, or use `varprep pad`.")
        for scorer in (self.model, self.ref_model):
            if scorer is not None:
                pairs.run_packed(scorer)
        with pairs.uneven_gathering(self.accelerator):
            loss = super().compute_loss(model, pairs.as_padded(inputs))
        if num_items_in_batch is None:
            return loss
        # The trainer averages over micro-batches, and each pair of a step is to count the same.
        micro_batches = self.current_gradient_accumulation_steps * self.accelerator.num_processes
        return loss * (pairs.count(inputs) * micro_batches / num_items_in_batch)


class KTOTrainer(_AsStored, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer` on tokenized unpaired preferences, in stored order."""

    _ANSWERS = ("completion_ids", "KL_completion_ids")
    _LABELS = ("label",)


class RewardTrainer(_AsStored, trl.RewardTrainer):  # type: ignore[misc]
    """`trl.RewardTrainer` on tokenized pairs, in stored order. TRL's own would score the answers with no prompt."""

    _ANSWERS = ("chosen_ids", "rejected_ids")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.data_collator: Any = functools.partial(_with_prompts, self.data_collator)


def _with_prompts(collate: Callable[[list[dict[str, Any]]], Any], rows: Sequence[Mapping[str, Any]]) -> Any:
    return collate([{**row, **{name: row[_PROMPT] + row[name] for name in RewardTrainer._ANSWERS}} for row in rows])
