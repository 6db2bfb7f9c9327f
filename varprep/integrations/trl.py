"""TRL's preference trainers, for the rows of `varprep pad --target trl`. TRL's own always tokenize and shuffle."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import datasets
import pyarrow.compute as pc
import trl
from torch.utils.data import SequentialSampler

from varprep.errors import UsageError

_PROMPT = "prompt_ids"


class _AsStored:
    """Makes a TRL trainer take its datasets as they are, and refuse settings that would change them unnoticed."""

    _ANSWERS: ClassVar[tuple[str, ...]]
    _LABELS: ClassVar[tuple[str, ...]] = ()
    train_dataset: Any

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        # TRL joins prompt and answer with `+`, which would add tensors up.
        dataset, wanted = dataset.with_format(None), (_PROMPT, *self._ANSWERS, *self._LABELS)
        if missing := [name for name in wanted if name not in next(iter(dataset))]:
            raise UsageError(
                f"the {dataset_name} dataset has no {missing[0]}, and this trainer takes {', '.join(wanted)}. "
                "Make it with `varprep pad --target trl`."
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

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return None if isinstance(dataset, datasets.IterableDataset) else SequentialSampler(dataset)


def _checked_row(row: Mapping[str, Any], answers: Sequence[str], limit: int) -> Mapping[str, Any]:
    _refuse_cut(len(row[_PROMPT]) + max(len(row[name]) for name in answers), limit)
    return row


def _refuse_cut(length: int, limit: int) -> None:
    if length > limit:
        raise UsageError(
            f"max_length={limit} would cut a row of {length:,} tokens. Set it to the --seq-len of `varprep pad`."
        )


class DPOTrainer(_AsStored, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` on tokenized pairs, in stored order."""

    _ANSWERS = ("chosen_ids", "rejected_ids")


class KTOTrainer(_AsStored, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer` on tokenized unpaired preferences, in stored order."""

    _ANSWERS = ("completion_ids", "KL_completion_ids")
    _LABELS = ("label",)
