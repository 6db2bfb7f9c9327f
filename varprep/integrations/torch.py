"""Collators. Each takes a list of rows, from `varprep.open` or `datasets`, or one micro-batch of `Reader.batches`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from varprep.base.arrays import IGNORE, ramps
from varprep.errors import UsageError

Rows = Sequence[Mapping[str, Any]] | Mapping[str, Any]

_ALWAYS_RAGGED = "seq_lengths"


def collate(rows: Rows) -> dict[str, Any]:
    """One tensor for each column, with the rows stacked and integers as int64. Nothing is padded and nothing added.

    `seq_lengths` stays a list of tensors, and columns that are null are left out.
    """
    return {
        name: [_tensor(np.asarray(row)) for row in values] if name == _ALWAYS_RAGGED else _stacked(name, values)
        for name, values in _by_column(rows).items()
        if values[0] is not None
    }


def collate_flat(rows: Rows) -> dict[str, Any]:
    """All rows as one, with the boundaries of their pieces in the form that flash attention takes from transformers.

    A packed row's padding stays, as a piece with nothing trained, so that batches have one shape. Padded rows lose
    theirs. There is no `attention_mask`: with one, pieces would attend to each other.
    """
    columns = _by_column(rows)
    if "input_ids" not in columns or "kto_tags" in columns or {"label", "attention_mask"} <= columns.keys():
        raise UsageError(
            f"rows with the columns {', '.join(columns)} can't be flattened: that takes the `input_ids` of text or "
            "supervised examples. Use `collate`."
        )
    ids = _end_to_end(columns["input_ids"])
    labels = _end_to_end(columns.get("labels", columns["input_ids"]))
    if "position_ids" in columns:
        positions = _end_to_end(columns["position_ids"])
    else:
        positions = ramps(np.array([len(row) for row in columns["input_ids"]]))
        if "attention_mask" in columns:
            real = _end_to_end(columns["attention_mask"]) != 0
            ids, labels, positions = ids[real], labels[real], positions[real]
    starts = np.flatnonzero(positions == 0)
    labels[starts] = IGNORE  # or the end of one piece would be trained to predict the next
    bounds = np.append(starts, len(ids)).astype(np.int32)
    cumulative, longest = torch.from_numpy(bounds), int(np.diff(bounds).max())
    return {
        "input_ids": _tensor(ids[None]),
        "labels": _tensor(labels[None]),
        "position_ids": _tensor(positions[None]),
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
    }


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


def _end_to_end(values: Any) -> NDArray[np.int64]:
    return np.concatenate([np.asarray(row) for row in values], dtype=np.int64)


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.require(array, np.int64 if array.dtype.kind in "iu" else None, "W"))
