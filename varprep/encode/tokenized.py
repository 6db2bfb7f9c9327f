"""Records that are already ids. They are checked and otherwise taken as they are."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from varprep.arrays import IGNORE, Bools, Ints, ends_of, run_sums, starts_of
from varprep.encode import cautions
from varprep.encode.encoded import Encoded, Tally
from varprep.encode.fields import Record, decoded, required, value_of, wrong_type
from varprep.encode.shapes import Layout
from varprep.errors import RecordError


def encode_tokenized(records: Sequence[Record], layout: Layout, vocab_size: int, tally: Tally) -> Encoded:
    ids, labels, mask, lengths = _read(records, layout, tally)
    ends = ends_of(lengths)

    def refuse(is_wrong: Bools, values: Ints, reason: str, message: str) -> None:
        places = np.flatnonzero(is_wrong)
        owners, firsts = np.unique(np.searchsorted(ends, places, "right"), return_index=True)
        for owner, value in zip(owners.tolist(), values[places[firsts]].tolist(), strict=True):
            tally.bad.setdefault(owner, RecordError(reason, message.format(value)))

    is_real = mask == 1
    refuse(~is_real & (mask != 0), mask, "wrong mask", "attention_mask holds {}, not 0 or 1. Give unpacked examples.")
    refuse(
        is_real & ((ids < 0) | (ids >= vocab_size)),
        ids,
        "id out of range",
        f"the id {{}} is not among the tokenizer's {vocab_size:,}. Name the --tokenizer that made these ids.",
    )
    refuse(
        is_real & (labels != ids) & (labels != IGNORE),
        labels,
        "wrong labels",
        "the label {} is neither -100 nor the id at its place. Give labels that are not shifted.",
    )
    is_good = np.ones(len(records), bool)
    is_good[list(tally.bad)] = False
    if tally.bad or not is_real.all():
        is_real &= np.repeat(is_good, lengths)
        ids, labels, whole, lengths = ids[is_real], labels[is_real], lengths, run_sums(is_real, lengths)
        tally.counts[cautions.PADDING] += int(np.count_nonzero((lengths > 0) & (lengths < whole)))
    tally.empty.extend(np.flatnonzero(is_good & (lengths == 0)).tolist())
    filled = np.flatnonzero(lengths)
    return Encoded(ids, lengths[filled], filled, labels, _last_runs(labels != IGNORE, lengths[filled]))


def _read(records: Sequence[Record], layout: Layout, tally: Tally) -> tuple[Ints, Ints, Ints, Ints]:
    """Ids, labels and attention mask, each end to end, and every record's length: 0 if it is bad."""
    ids, labels, mask, one = array("i"), array("i"), array("i"), array("i", [1])
    lengths = np.zeros(len(records), np.int64)
    for index, record in enumerate(records):
        if index in tally.bad:
            continue
        try:
            layout.check(record)
            own_ids = _integers(required(record, "input_ids"), "input_ids")
            own_labels, own_mask = _beside(record, "labels", own_ids), _beside(record, "attention_mask", own_ids)
        except RecordError as error:
            tally.bad[index] = error
            continue
        ids += own_ids
        labels += own_labels or own_ids
        mask += own_mask or one * len(own_ids)
        lengths[index] = len(own_ids)
    return np.array(ids, np.int32), np.array(labels, np.int32), np.array(mask, np.int32), lengths


def _beside(record: Record, name: str, ids: "array[int]") -> "array[int] | None":
    written = value_of(record, name)
    if written is None or (isinstance(written, str) and not written):
        return None
    values = _integers(written, name)
    if len(values) != len(ids):
        message = f"{name} has {len(values):,} entries and input_ids {len(ids):,}. Give one for each id."
        raise RecordError("unequal lengths", message)
    return values


def _integers(written: Any, name: str) -> "array[int]":
    values = written.tolist() if isinstance(written, np.ndarray) else decoded(written, repr(name))
    if not isinstance(values, list):
        raise wrong_type(repr(name), values, "a list of whole numbers")
    try:
        if name == "attention_mask" or not values or type(values[0]) is not bool:
            return array("i", values)
    except OverflowError:
        raise RecordError("id out of range", f"{name!r} holds a number beyond 32 bits. Mend the record.") from None
    except TypeError:
        pass
    raise wrong_type(f"an entry of {name!r}", next(one for one in values if type(one) is not int), "a whole number")


def _last_runs(is_trained: Bools, lengths: Ints) -> Ints:
    """Where each example's last run of trained tokens starts. 0 if it has none."""
    starts = starts_of(lengths)
    opens = np.concatenate([[0], np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1])
    last: Ints = np.maximum(opens[np.searchsorted(opens, starts + lengths) - 1] - starts, 0)
    return last
