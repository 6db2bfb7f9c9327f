"""The collators. Each takes a list of rows, from `varprep.open` or `datasets`, or one micro-batch of a reader."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from varprep.base.arrays import IGNORE, ramps
from varprep.errors import UsageError
from varprep.integrations.torch.tree_mask import TreeMask
from varprep.model.row_schema import SUBTREE_ENDS, TREE_IDS

Rows = Sequence[Mapping[str, Any]] | Mapping[str, Any]

IMAGE_COLUMNS = ("image_ids", "image_starts", "image_lengths")
"""How the names of those columns end."""
_ALWAYS_RAGGED = "seq_lengths"
_REBUILT_WHEN_FLAT = frozenset({"input_ids", "labels", "position_ids", "attention_mask", _ALWAYS_RAGGED})


def collate(rows: Rows) -> dict[str, Any]:
    """One tensor for each column, with the rows stacked and integers as int64. Nothing is padded and nothing added.

    `seq_lengths` stays a list of tensors, and columns that are null are left out.
    """
    return {
        name: [_tensor(np.asarray(row)) for row in values] if name == _ALWAYS_RAGGED else _stack(name, values)
        for name, values in _by_column(rows).items()
        if values[0] is not None
    }


def collate_tree(rows: Rows) -> dict[str, Any]:
    """Rows of `pack --share-prefixes`, stacked, with their ids as `input_ids` and a `TreeMask` as `attention_mask`.

    Other packed rows get the mask that keeps their pieces apart. No mask parts recurrent layers, and this tests no
    model: `loader(dataset, model=model)` does.
    """
    batch = collate(rows)
    if TREE_IDS.name in batch:
        batch["input_ids"] = batch.pop(TREE_IDS.name)
        batch["attention_mask"] = TreeMask(batch.pop(SUBTREE_ENDS.name), batch["position_ids"])
    elif "position_ids" in batch:
        batch["attention_mask"] = TreeMask.of_packed(batch["position_ids"])
    return batch


def collate_flat(rows: Rows, *, seq_idx: bool = False) -> dict[str, Any]:
    """All rows as one, with the boundaries of their pieces in the form that flash attention takes from transformers.

    A packed row's padding stays, as a piece with nothing trained, so that batches have one shape. Padded rows lose
    theirs. There is no `attention_mask`: with one, pieces would attend to each other. `seq_idx=True` adds each token's
    piece number, by which recurrent and convolutional layers restart. Other columns of tokens are passed on.
    """
    columns = _by_column(rows)
    if SUBTREE_ENDS.name in columns:
        raise UsageError("rows that share prefixes can't be flattened, since they need a mask. Use `collate_tree`.")
    if "input_ids" not in columns or "kto_tags" in columns or {"label", "attention_mask"} <= columns.keys():
        raise UsageError(
            f"rows with the columns {', '.join(columns)} can't be flattened: that takes the `input_ids` of text or "
            "supervised examples. Use `collate`."
        )
    others = {name: values for name, values in columns.items() if name not in _REBUILT_WHEN_FLAT and np.ndim(values[0])}
    cells = {"input_ids": columns["input_ids"], "labels": columns.get("labels", columns["input_ids"]), **others}
    flat = {name: _concatenate(values) for name, values in cells.items()}
    if "position_ids" in columns:
        flat["position_ids"] = _concatenate(columns["position_ids"])
    else:
        flat["position_ids"] = ramps(np.array([len(row) for row in columns["input_ids"]]))
        if "attention_mask" in columns:
            real = _concatenate(columns["attention_mask"]) != 0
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


def _by_column(rows: Rows) -> Mapping[str, Any]:
    columns = rows if isinstance(rows, Mapping) else {name: [row[name] for row in rows] for name in rows[0]}
    if any(name.endswith(IMAGE_COLUMNS[1]) for name in columns):
        raise UsageError(
            "these rows have images, and this collator makes no pixels. Use `trainer_inputs`, or `loader` with "
            "model=model and no collate_fn."
        )
    return columns


def _stack(name: str, values: Any) -> Any:
    try:
        array = np.asarray(values)
    except ValueError:
        widths = sorted({len(row) for row in values})
        raise UsageError(
            f"{name} has rows of {widths[0]:,} to {widths[-1]:,} values, which can't be stacked. Make rows with "
            "`varprep pack` or `varprep pad` and read those in buckets in order, or use `collate_flat`."
        ) from None
    return _tensor(array) if array.dtype.kind in "biuf" else list(values)


def _concatenate(values: Any) -> NDArray[Any]:
    return np.concatenate([np.asarray(row) for row in values])


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    # `datasets` gives float32 columns as Python's floats, which NumPy takes for float64.
    dtype = {"i": np.int64, "u": np.int64, "f": np.float32 if array.ndim > 1 else None}.get(array.dtype.kind)
    return torch.from_numpy(np.require(array, dtype, "W"))
