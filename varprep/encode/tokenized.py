"""Records that are already ids. They are checked and otherwise taken as they are."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np

from varprep.base.arrays import IGNORE, Bools, Ints, ends_of, run_sums, starts_of, take_spans, total
from varprep.base.frozen import frozen
from varprep.encode.encoded import Encoded, Tally
from varprep.encode.records import counted_warnings
from varprep.encode.records.column_names import BOUNDARIES, EXAMPLE_STARTS, LOSS_MASKS, POSITIONS
from varprep.encode.records.field_values import Record, decode_json_string, fold, required_field, wrong_type
from varprep.encode.records.token_columns import read_token_column
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import RecordError
from varprep.model.channels import Channel
from varprep.model.segments import Segments
from varprep.model.tokens import shape_of

_UNPACK = "the row is already packed, and would be read as one example. Give the examples that it was made from."
_NOT_BRIDGE = {"labels", "attention_mask", *LOSS_MASKS} - {"loss_mask"}


@frozen(eq=False)
class TokenRecords(Sequence[dict[str, Any]]):
    """The documents of a file of token ids, whose reader has checked them. They are encoded with no Python loop.

    To all other code they are records with `input_ids` and maybe a `loss_mask`, which are made when they are asked for.
    """

    ids: Ints
    mask: Bools | None
    starts: Ints
    """Where each document's ids are. They rise."""
    lengths: Ints

    @classmethod
    def of(cls, ids: Ints, lengths: Ints, mask: Bools | None, eos_id: int) -> "TokenRecords":
        """Documents that lie end to end. One that is only an EOS is empty."""
        starts, is_empty = starts_of(lengths), lengths == 1
        is_empty[is_empty] = ids[starts[is_empty]] == eos_id
        return cls(ids, mask, starts, np.where(is_empty, 0, lengths))

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "TokenRecords": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | TokenRecords":
        if isinstance(index, slice):
            return self.take(index)
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        record = {"input_ids": self.ids[span].tolist()}
        return record if self.mask is None else record | {"loss_mask": self.mask[span].view(np.uint8).tolist()}

    def take(self, chosen: Ints | slice) -> "TokenRecords":
        return TokenRecords(self.ids, self.mask, self.starts[chosen], self.lengths[chosen])

    def end_to_end(self, values: Ints) -> Ints:
        """The documents' part of the ids or of the mask. It is a copy only if some tokens are in none of them."""
        return values if total(self.lengths) == len(values) else take_spans(values, self.starts, self.lengths)


def encode_tokenized(
    records: Sequence[Record], rule: ColumnRule, tokenizer: Tokenizer, tally: Tally, columns: Sequence[Channel] = ()
) -> Encoded:
    vocab_size, eos_id = tokenizer.facts["vocab_size"], tokenizer.facts["eos_id"]
    if isinstance(records, TokenRecords) and not columns and not tally.bad:
        return _encode_documents(records, eos_id, tally)
    parts = {column: [np.zeros(shape_of(column, 0), column.dtype)] for column in columns}
    ids, labels, mask, allowed, lengths, later_starts = _read(records, rule, eos_id, tally, parts)
    channels = {column.name: np.concatenate(values) for column, values in parts.items()}
    ends = ends_of(lengths)

    def refuse(is_wrong: Bools, values: Ints, reason: str, message: str) -> None:
        places = np.flatnonzero(is_wrong)
        owners, firsts = np.unique(np.searchsorted(ends, places, "right"), return_index=True)
        for owner, value in zip(owners.tolist(), values[places[firsts]].tolist(), strict=True):
            tally.bad.setdefault(owner, RecordError(reason, message.format(value)))

    is_real = mask == 1
    refuse(mask > 1, mask, "already packed", "attention_mask holds the segment number {}: " + _UNPACK)
    refuse(mask < 0, mask, "wrong mask", "attention_mask holds {}, not 0 or 1. Fix the record.")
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
    labels[~allowed] = IGNORE
    is_good = np.ones(len(records), bool)
    is_good[list(tally.bad)] = False
    if tally.bad or not is_real.all():
        is_real &= np.repeat(is_good, lengths)
        if len(later_starts):
            later_starts = np.cumsum(is_real)[later_starts[is_real[later_starts]]] - 1
        ids, labels, whole, lengths = ids[is_real], labels[is_real], lengths, run_sums(is_real, lengths)
        channels = {name: values[is_real] for name, values in channels.items()}
        tally.counts[counted_warnings.PADDING] += int(np.count_nonzero((lengths > 0) & (lengths < whole)))
    tally.empty.extend(np.flatnonzero(is_good & (lengths == 0)).tolist())
    filled = np.flatnonzero(lengths)
    starts = np.sort(np.append(starts_of(lengths)[filled], later_starts))
    owners = np.searchsorted(ends_of(lengths), starts, "right")
    return _with_labels(ids, labels, np.diff(starts, append=len(ids)), owners, channels)


def _encode_documents(documents: TokenRecords, eos_id: int, tally: Tally) -> Encoded:
    tally.empty.extend(np.flatnonzero(documents.lengths == 0).tolist())
    filled = np.flatnonzero(documents.lengths)
    ids, lengths = documents.end_to_end(documents.ids), documents.lengths[filled]
    if documents.mask is None:
        lasts = ends_of(lengths) - 1
        has_eos = (ids[lasts] == eos_id) | (ids[lasts - (lengths > 1)] == eos_id)  # a chat ends in EOS and a line break
        tally.counts[counted_warnings.NO_EOS] += int(np.count_nonzero(~has_eos))
        return Encoded(ids, lengths, filled)
    ids = ids.astype(np.int32)
    return _with_labels(ids, np.where(documents.end_to_end(documents.mask), ids, IGNORE), lengths, filled, {})


def _with_labels(ids: Ints, labels: Ints, lengths: Ints, records: Ints, channels: dict[str, Ints]) -> Encoded:
    is_trained = labels != IGNORE
    prompt, segments = _last_runs(is_trained, lengths), _runs_as_answers(is_trained, lengths)
    return Encoded(ids, lengths, records, labels, prompt, segments, channels=channels)


def _read(
    records: Sequence[Record], rule: ColumnRule, eos_id: int, tally: Tally, columns: Mapping[Channel, list[Ints]]
) -> tuple[Ints, Ints, Ints, Bools, Ints, Ints]:
    """Ids, labels, attention mask and loss mask, each end to end; every record's length, which is 0 if it is bad; and
    where among the ids a record's second and later examples start.

    Each good record's token columns are appended to `columns`.
    """
    ids, labels, mask, one = array("i"), array("i"), array("i"), array("i", [1])
    allowed, later_starts = bytearray(), list[int]()
    lengths = np.zeros(len(records), np.int64)
    for index, record in enumerate(records):
        if index in tally.bad:
            continue
        try:
            rule.schema.check(record)
            own_ids = _integers(required_field(record, "input_ids"), "input_ids")
            given = {fold(key): value for key, value in record.items() if _is_given(value)}
            own_labels, own_mask = (
                _per_token_values(given, "labels", own_ids),
                _per_token_values(given, "attention_mask", own_ids),
            )
            _refuse_packed(given, own_ids, own_mask)
            rule.check(record)
            own_columns = {column: read_token_column(record, column, len(own_ids)) for column in columns}
            own_allowed = _loss_mask(given, own_ids)
            if EXAMPLE_STARTS in given:
                starts, own_allowed, own_mask = _unpack_bridge_row(given, own_ids, own_allowed, eos_id)
                later_starts += [len(ids) + start for start in starts[1:]]
        except RecordError as error:
            tally.bad[index] = error
            continue
        for column, values in own_columns.items():
            columns[column].append(values)
        ids += own_ids
        allowed += own_allowed
        labels += own_labels or own_ids
        mask += own_mask or one * len(own_ids)
        lengths[index] = len(own_ids)
    return (
        np.array(ids, np.int32),
        np.array(labels, np.int32),
        np.array(mask, np.int32),
        np.frombuffer(allowed, bool),
        lengths,
        np.array(later_starts, np.int64),
    )


def _unpack_bridge_row(
    given: Record, ids: "array[int]", allowed: bytes, eos_id: int
) -> tuple[list[int], bytes, "array[int]"]:
    """For a packed row of Megatron-Bridge or NeMo: where its examples start, its loss mask and an attention mask.

    Its `loss_mask` says whether the next token is trained, and its examples may be padded with EOS that are not.
    """
    starts = list(_integers(given[EXAMPLE_STARTS], EXAMPLE_STARTS))
    spans = list(itertools.pairwise([*starts, len(ids)]))
    if starts[:1] != [0] or any(start >= stop for start, stop in spans) or not given.keys().isdisjoint(_NOT_BRIDGE):
        raise RecordError("already packed", f"{EXAMPLE_STARTS} is not as Megatron-Bridge writes it: {_UNPACK}")
    trained, is_real = bytearray(b"\0" + allowed[:-1]), array("i", [1]) * len(ids)
    for start, stop in spans:
        trained[start] = 0
        while (stop := stop - 1) > start and ids[stop] == eos_id and not trained[stop]:
            is_real[stop] = 0
    return starts, bytes(trained), is_real


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value)


def _loss_mask(given: Record, ids: "array[int]") -> bytes:
    """For each token, 1 if all of the record's masks let it be trained."""
    allowed = b"\1" * len(ids)
    for name in filter(given.__contains__, LOSS_MASKS):
        mask = np.asarray(_per_token_values(given, name, ids))
        if len(wrong := mask[(mask != 0) & (mask != 1)]):
            raise RecordError("wrong mask", f"{name} holds {wrong[0]}, not 0 or 1. Fix the record.")
        allowed = (np.frombuffer(allowed, bool) & (mask == 1)).tobytes()
    return allowed


def _refuse_packed(given: Record, ids: "array[int]", mask: "array[int] | None") -> None:
    for name in filter(given.__contains__, POSITIONS):
        positions = np.asarray(_per_token_values(given, name, ids))
        if (np.diff(positions[np.asarray(mask) != 0] if mask else positions) <= 0).any():
            raise RecordError("already packed", f"{name} start again: {_UNPACK}")
    for name in filter(given.__contains__, BOUNDARIES):
        written = decode_json_string(given[name], repr(name))
        pieces = _integers([written] if type(written) is int else written, name)
        real = len(ids) - (mask.count(0) if mask else 0)
        if [piece for piece in pieces if piece] not in ([], [len(ids)], [real]):
            raise RecordError("already packed", f"{name} divides the ids: {_UNPACK}")


def _per_token_values(given: Record, name: str, ids: "array[int]") -> "array[int] | None":
    if name not in given:
        return None
    values = _integers(given[name], name)
    if len(values) != len(ids):
        message = f"{name} has {len(values):,} entries and input_ids {len(ids):,}. Give one for each id."
        raise RecordError("unequal lengths", message)
    return values


def _integers(written: Any, name: str) -> "array[int]":
    values = written.tolist() if isinstance(written, np.ndarray) else decode_json_string(written, repr(name))
    if not isinstance(values, list):
        raise wrong_type(repr(name), values, "a list of whole numbers")
    is_mask = name == "attention_mask" or name in LOSS_MASKS
    if is_mask and values and type(values[0]) is float and values.count(0) + values.count(1) == len(values):
        values = list(map(int, values))
    try:
        if is_mask or not values or type(values[0]) is not bool:
            return array("i", values)
    except OverflowError:
        raise RecordError("id out of range", f"{name!r} holds a number beyond 32 bits. Fix the record.") from None
    except TypeError:
        pass
    raise wrong_type(f"an entry of {name!r}", next(one for one in values if type(one) is not int), "a whole number")


def _runs_as_answers(is_trained: Bools, lengths: Ints) -> Segments:
    """Each run of trained tokens stands for an answer."""
    firsts, lasts = starts_of(lengths), ends_of(lengths) - 1
    opens, closes = is_trained & ~np.roll(is_trained, 1), is_trained & ~np.roll(is_trained, -1)
    opens[firsts], closes[lasts] = is_trained[firsts], is_trained[lasts]
    counts = run_sums(opens, lengths)
    shift = np.repeat(firsts, counts)
    return Segments.around_answers(lengths, counts, np.flatnonzero(opens) - shift, np.flatnonzero(closes) + 1 - shift)


def _last_runs(is_trained: Bools, lengths: Ints) -> Ints:
    """Where each example's last run of trained tokens starts. 0 if it has none."""
    starts = starts_of(lengths)
    opens = np.concatenate([[0], np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1])
    last: Ints = np.maximum(opens[np.searchsorted(opens, starts + lengths) - 1] - starts, 0)
    return last
