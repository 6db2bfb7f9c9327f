"""The columns that `--token-column` names: a number, or a list of K numbers, for each token of a record."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from varprep.base.arrays import Ints
from varprep.encode.records.field_values import (
    Record,
    decode_json_string,
    fold,
    key_for,
    list_names,
    required_field,
    wrong_type,
)
from varprep.encode.records.kept_columns import OWN_COLUMNS
from varprep.errors import RecordError, UsageError
from varprep.model.channels import IDS, MASK, Channel

_RESERVED = OWN_COLUMNS | {IDS, MASK, "loss_weights", "source_ids", "seq_lengths", "label", "shift_labels"}
_WANTED = "a list with a number, or a list of numbers, for each token"


def token_channels(names: Sequence[str], sample: Sequence[Record], kind: str) -> tuple[Channel, ...]:
    """Each column's channel: int32 if the sample has only whole numbers and float32 if not, at its usual width."""
    if names and kind != "tokenized":
        raise UsageError(
            "--token-column is for records that have `input_ids`, since its values line up with those. "
            "Tokenize first, then add the column to the examples."
        )
    channels = []
    for name in dict.fromkeys(names):
        if fold(name) in _RESERVED:
            raise UsageError(f"--token-column {name}: varprep uses that name itself. Rename the column in the input.")
        if not any(key_for(name, record) for record in sample):
            raise UsageError(f"--token-column {name}: no such column. The first record has {list_names(sample[0])}.")
        sizes, has_fractions = Counter[int | None](), False
        for record in sample:
            with contextlib.suppress(RecordError):  # it is reported with its line, when it is encoded
                if len(values := _numbers(record, name)):
                    sizes[values.shape[1] if values.ndim > 1 else None] += 1
                    has_fractions |= values.dtype.kind == "f"
        channels.append(
            Channel(name, "float32" if has_fractions else "int32", max(sizes, key=sizes.__getitem__, default=None))
        )
    return tuple(channels)


def read_token_column(record: Record, channel: Channel, tokens: int) -> Ints:
    """The record's values for its `tokens` ids, in the channel's type."""
    name, values = repr(channel.name), _numbers(record, channel.name)
    if len(values) != tokens:
        message = f"{name} has {len(values):,} entries and input_ids {tokens:,}. Give one for each id."
        raise RecordError("unequal lengths", message)
    due = (channel.size,) if channel.size else ()
    if not tokens:
        return np.zeros((0, *due), channel.dtype)
    if values.shape[1:] != due:
        found, usual = (f"a list of {shape[0]:,}" if shape else "one number" for shape in (values.shape[1:], due))
        raise RecordError(
            "wrong width", f"{name} has {found} for each token, and other records {usual}. Use one width."
        )
    with np.errstate(all="ignore"):
        stored = values.astype(channel.dtype)
    is_float = channel.dtype == "float32"
    if (wrong := ~np.isfinite(stored) if is_float else stored != values).any():
        remedy = "Use finite numbers that fit float32."
        if not is_float:
            remedy = "The first records have only whole numbers, so it is int32. Write those as 1.0 to make it float32."
        raise RecordError("wrong value", f"{name} holds {values[wrong][0]}. {remedy}")
    return stored


def _numbers(record: Record, name: str) -> Ints:
    written = decode_json_string(required_field(record, name), repr(name))
    if not isinstance(written, list | np.ndarray):
        raise wrong_type(repr(name), written, _WANTED)
    try:
        values = np.asarray(written)
    except ValueError:
        raise RecordError("wrong width", f"the entries of {name!r} differ in width. Give each token as many.") from None
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise RecordError("wrong type", f"{name!r} is not {_WANTED}. Fix or remove the record.")
    return values
