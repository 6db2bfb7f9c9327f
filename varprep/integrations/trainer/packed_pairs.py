"""Shows packed pairs to TRL's DPO loss as the padded rows that it expects, while the model runs on the packed ones."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from varprep.base.arrays import IGNORE
from varprep.errors import VarprepError

_PACKED, _CELLS = "packed_rows", "pair_cells"


def is_packed(batch: Mapping[str, Any]) -> bool:
    return "labels" in batch


def _side_spans(batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each side starts in the flattened batch, and its length. All chosen sides come first, as in TRL.

    A side that shares a prefix starts after that. All its labels are in the rest, which is all that the loss reads.
    """
    labels = batch["labels"].flatten()
    positions = batch["position_ids"].flatten()[: len(labels)]  # of several sets of positions, the first
    is_first = positions != positions.roll(1) + 1
    trained = (labels != IGNORE).nonzero().flatten()
    segments, counts = (is_first.cumsum(0) - 1)[trained].unique_consecutive(return_counts=True)
    if len(segments) % 2:
        raise VarprepError("a packed row holds an answer with no trained token. Use `varprep pad --target trl`.")
    starts = is_first.nonzero().flatten()[segments]
    lengths = trained[counts.cumsum(0) - 1] + 1 - starts
    return starts.view(-1, 2).T.flatten(), lengths.view(-1, 2).T.flatten()


def count(batch: Mapping[str, Any]) -> int:
    return len(_side_spans(batch)[0]) // 2


def as_padded(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch that TRL's collator would make of these pairs. It also carries the packed rows, for `run_packed`."""
    starts, lengths = _side_spans(batch)
    if is_empty := not len(starts):  # `filter` has emptied its rows. TRL needs a pair, whose share of the step is 0.
        starts, lengths = starts.new_zeros(2), lengths.new_full((2,), 2)
    offsets = torch.arange(int(lengths.max()), device=starts.device)
    is_token = offsets < lengths[:, None]
    # Padding points at the very first token, which is never trained.
    cells = torch.where(is_token, starts[:, None] + offsets, 0)
    return {
        "input_ids": batch["input_ids"].flatten()[cells],
        "attention_mask": is_token.long(),
        "completion_mask": (cells if is_empty else batch["labels"].flatten()[cells] != IGNORE).long(),
        _PACKED: batch,
        _CELLS: cells,
    }


def run_packed(model: Any) -> None:
    """Make a model answer a batch of `as_padded` from the packed rows. Other calls of it stay as they are."""
    if _swap_in_packed_rows not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_swap_in_packed_rows, with_kwargs=True)
        model.register_forward_hook(_pad_outputs, with_kwargs=True)


def _swap_in_packed_rows(model: Any, positional: Any, inputs: dict[str, Any]) -> Any:
    if _PACKED not in inputs:
        return None
    others = {name: value for name, value in inputs.items() if name not in (_PACKED, "attention_mask")}
    return positional, others | inputs[_PACKED]


def _pad_outputs(model: Any, positional: Any, inputs: dict[str, Any], outputs: Any) -> None:
    if _CELLS not in inputs:
        return
    rows, width = inputs["input_ids"].shape
    for name, values in outputs.items():
        if torch.is_tensor(values) and values.shape == (rows, width - 1):  # a value for each token but the first
            outputs[name] = torch.cat([values.new_zeros(rows, 1), values], dim=1).flatten()[inputs[_CELLS][:, 1:]]


@contextlib.contextmanager
def uneven_gathering(accelerator: Any) -> Iterator[None]:
    """TRL gathers a figure for each example, which fails if the ranks have different numbers of them."""
    gather = accelerator.gather

    def gather_any_length(values: torch.Tensor) -> torch.Tensor:
        if not values.ndim:
            return gather(values)
        lengths = gather(torch.tensor(len(values), device=values.device)).reshape(-1).tolist()
        padded = gather(accelerator.pad_across_processes(values.detach())).split(max(lengths))
        return torch.cat([part[:length] for part, length in zip(padded, lengths, strict=True)])

    accelerator.gather = gather_any_length
    try:
        yield
    finally:
        accelerator.gather = gather
