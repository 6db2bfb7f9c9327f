"""TRL's preference trainers, for rows of tokenized preference data. TRL's own tokenize again, and shuffle."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import datasets
import pyarrow.compute as pc
import torch
import trl
from torch.utils.data import SequentialSampler

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.integrations import least_versions
from varprep.integrations.trainer import packed_pairs, reference_model
from varprep.integrations.trainer.lazy_dataset import LazyDataset
from varprep.model.row_schema import mask_column

least_versions.require("trl")

_PROMPT = "prompt_ids"
_MASKS = {"completion_mask": ("chosen", "rejected", "completion"), "KL_completion_mask": ("KL_completion",)}
"""Each mask in a batch of TRL's, and the answers whose rows it has, in order."""

Rows = Sequence[Mapping[str, Any]]


class _StoredRowsMixin:
    """Makes a TRL trainer take its datasets as they are, and refuse settings that would change them unnoticed."""

    stored_rows_method: ClassVar[str]
    """DPO, KTO or Reward."""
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
        self._collator = _MaskingCollator(collator)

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
        if isinstance(dataset, LazyDataset):  # `trainer_inputs` has checked it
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
            return dataset.map(functools.partial(_check_row_length, answers=self._ANSWERS, limit=args.max_length))
        table = dataset.with_format("arrow")[:]
        prompts = pc.list_value_length(table[_PROMPT])
        longest = [pc.max(pc.add(prompts, pc.list_value_length(table[name]))).as_py() for name in self._ANSWERS]
        _check_length(max(longest), args.max_length)
        return dataset

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        return None if isinstance(dataset, datasets.IterableDataset) else SequentialSampler(dataset)


@frozen
class _MaskingCollator:
    """TRL's collators mark all of an answer as trained. Rows that varprep 0.2 wrote have no masks, and mean that."""

    inner: Callable[[Rows], Any]

    def __call__(self, rows: Rows) -> Any:
        batch = self.inner(rows)
        for target, answers in _MASKS.items():
            if target not in batch:
                continue
            names = [name for name in map(mask_column, answers) if name in rows[0]]
            for index, (name, row) in enumerate(itertools.product(names, rows)):
                start = len(row[_PROMPT])
                batch[target][index, start : start + len(row[name])] = torch.tensor(row[name])
        return batch


def pair_collator(pad_id: int, args: Any) -> Callable[[Rows], Any]:
    """The one that `DPOTrainer` makes for itself."""
    multiple = args.pad_to_multiple_of if isinstance(args.pad_to_multiple_of, int) else None
    return _MaskingCollator(trl.trainer.dpo_trainer.DataCollatorForPreference(pad_id, pad_to_multiple_of=multiple))


class _ReferenceMixin:
    """Takes the model, as it is now, for the reference. TRL would load that again by its name."""

    ref_model: Any

    def __init__(self, *given: Any, **options: Any) -> None:
        trl_trainer = next(kind for kind in (trl.DPOTrainer, trl.KTOTrainer) if isinstance(self, kind))
        parts = inspect.signature(trl_trainer).bind(*given, **options).arguments
        model, args, is_copy = parts["model"], parts.get("args"), False
        if parts.get("ref_model") is not None:
            reference_model.check(parts["ref_model"], model, parts.get("processing_class"))
        elif is_copy := reference_model.needs_copy(model, args, parts.get("peft_config")):
            parts["ref_model"] = reference_model.copy_of(model)
        super().__init__(**parts)
        if is_copy and args is not None and args.precompute_ref_log_probs:
            self.ref_model = None  # it has given its scores


def _first_appearances(dataset: Any, order: list[int]) -> Iterator[Mapping[str, Any]]:
    given = 0
    for row, place in zip(dataset, order, strict=True):
        if place == given:
            given += 1
            yield row


def _check_row_length(row: Mapping[str, Any], answers: Sequence[str], limit: int) -> Mapping[str, Any]:
    _check_length(len(row[_PROMPT]) + max(len(row[name]) for name in answers), limit)
    return row


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise UsageError(
            f"max_length={limit} would cut a row of {length:,} tokens. Set it to the --seq-len of `varprep pad`."
        )


class DPOTrainer(_StoredRowsMixin, _ReferenceMixin, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` on tokenized pairs, in stored order. Packed pairs come through `trainer_inputs`."""

    stored_rows_method = "DPO"
    _ANSWERS = ("chosen_ids", "rejected_ids")

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not packed_pairs.is_packed(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if return_outputs:
            raise UsageError("packed pairs give `compute_metrics` no logits. Leave it out, or use `varprep pad`.")
        for scorer in (self.model, self.ref_model):
            if scorer is not None:
                packed_pairs.run_packed(scorer)
        with packed_pairs.uneven_gathering(self.accelerator):
            return super().compute_loss(model, packed_pairs.as_padded(inputs))


class KTOTrainer(_StoredRowsMixin, _ReferenceMixin, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer` on tokenized unpaired preferences, in stored order."""

    stored_rows_method = "KTO"
    _ANSWERS = ("completion_ids", "KL_completion_ids")
    _LABELS = ("label",)


class RewardTrainer(_StoredRowsMixin, trl.RewardTrainer):  # type: ignore[misc]
    """`trl.RewardTrainer` on tokenized pairs, in stored order. TRL's own would score the answers with no prompt."""

    stored_rows_method = "Reward"
    _ANSWERS = ("chosen_ids", "rejected_ids")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        added_stops = _added_stop_ids(self.processing_class)
        self.data_collator = functools.partial(_collate_whole_texts, self.data_collator, added_stops)


def _collate_whole_texts(collate: Callable[[Rows], Any], added_stops: set[int], rows: Rows) -> Any:
    """Each side as the text that is scored at inference."""

    def whole(row: Mapping[str, Any], name: str) -> list[int]:
        ids: list[int] = row[_PROMPT] + row[name]
        return ids[:-1] if ids[-1] in added_stops else ids

    return collate([{**row, **{name: whole(row, name) for name in RewardTrainer._ANSWERS}} for row in rows])


def _added_stop_ids(tokenizer: Any) -> set[int]:
    """A template such as GLM's ends a turn only by opening the next, so `tokenize` adds that token to a chat's end."""
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else ""
    if not text.rstrip().endswith("answer"):
        return set()
    markup = text + tokenizer.get_chat_template()
    return {number for token, number in tokenizer.get_added_vocab().items() if token in markup}
