"""TRL's preference trainers, for rows of tokenized preference data. TRL's own tokenize again, and shuffle."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import datasets
import pyarrow.compute as pc
import torch
import trl
from torch.utils.data import SequentialSampler

from varprep.base import digests
from varprep.errors import UsageError
from varprep.integrations import versions
from varprep.integrations.trainer import pairs
from varprep.integrations.trainer.datasets import LazyRows
from varprep.model.row_schema import mask_column

versions.require("trl")

_PROMPT = "prompt_ids"
_MASKS = {"completion_mask": ("chosen", "rejected", "completion"), "KL_completion_mask": ("KL_completion",)}
"""Each mask in a batch of TRL's, and the answers whose rows it has, in order."""

Rows = Sequence[Mapping[str, Any]]


class _AsStored:
    """Makes a TRL trainer take its datasets as they are, and refuse settings that would change them unnoticed."""

    _ANSWERS: ClassVar[tuple[str, ...]]
    _LABELS: ClassVar[tuple[str, ...]] = ()
    train_dataset: Any
    processing_class: Any
    _signature_columns: list[str]

    @property
    def data_collator(self) -> Callable[[Rows], Any]:
        """TRL makes its collator and may use it before `__init__` returns, so it is adjusted as it is set."""
        return self._collator

    @data_collator.setter
    def data_collator(self, collator: Callable[[Rows], Any]) -> None:
        self._collator = functools.partial(_with_masks, collator)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        masks = [mask_column(name.removesuffix("_ids")) for name in self._ANSWERS]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, _PROMPT, *masks]))

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """A run holds each pair once in every epoch, and the reference model scores it only once."""
        places: dict[str, int] = {}
        keys = [digests.of_values(row) for row in dataset]
        order = [places.setdefault(key, len(places)) for key in keys]
        # The fingerprint names its folder in the cache of `datasets`, which all ranks of a machine then share.
        distinct = datasets.Dataset.from_generator(
            functools.partial(_first_appearances, dataset, order), fingerprint=digests.of_values(list(places))
        )
        scored = super()._precompute_ref_logps(distinct, name, batch_size)  # type: ignore[misc]
        scored = scored.select(order, keep_in_memory=True)
        scored.reader = getattr(dataset, "reader", None)
        return scored

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if isinstance(dataset, LazyRows):  # `trainer_inputs` has checked it
            return dataset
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

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return None if isinstance(dataset, datasets.IterableDataset) else SequentialSampler(dataset)


def _with_masks(collate: Callable[[Rows], Any], rows: Rows) -> Any:
    """TRL's collators mark all of an answer as trained. Rows that varprep 0.2 wrote have no masks, and mean that."""
    batch = collate(rows)
    for target, answers in _MASKS.items():
        masks = [(len(row[_PROMPT]), row[name]) for name in map(mask_column, answers) for row in rows if name in row]
        for place, (start, mask) in enumerate(masks):
            if target in batch:
                batch[target][place, start : start + len(mask)] = torch.tensor(mask)
    return batch


def _first_appearances(dataset: Any, order: list[int]) -> Iterator[Mapping[str, Any]]:
    given = 0
    for row, place in zip(dataset, order, strict=True):
        if place == given:
            given += 1
            yield row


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
            return super().compute_loss(model, pairs.as_padded(inputs))


class KTOTrainer(_AsStored, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer` on tokenized unpaired preferences, in stored order."""

    _ANSWERS = ("completion_ids", "KL_completion_ids")
    _LABELS = ("label",)


class RewardTrainer(_AsStored, trl.RewardTrainer):  # type: ignore[misc]
    """`trl.RewardTrainer` on tokenized pairs, in stored order. TRL's own would score the answers with no prompt."""

    _ANSWERS = ("chosen_ids", "rejected_ids")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        unwritten = _unwritten_stops(self.processing_class)
        self.data_collator = functools.partial(_whole_texts, self.data_collator, unwritten)


def _whole_texts(collate: Callable[[Rows], Any], unwritten_stops: set[int], rows: Rows) -> Any:
    """Each side as the text that is scored at inference."""

    def whole(row: Mapping[str, Any], name: str) -> list[int]:
        ids: list[int] = row[_PROMPT] + row[name]
        return ids[:-1] if ids[-1] in unwritten_stops else ids

    return collate([{**row, **{name: whole(row, name) for name in RewardTrainer._ANSWERS}} for row in rows])


def _unwritten_stops(tokenizer: Any) -> set[int]:
    """A template such as GLM's ends a turn only by opening the next, so `tokenize` adds that token to a chat's end."""
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else ""
    if not text.rstrip().endswith("answer"):
        return set()
    markup = text + tokenizer.get_chat_template()
    return {number for token, number in tokenizer.get_added_vocab().items() if token in markup}
