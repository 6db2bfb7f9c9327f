"""The columns that each target must have, and the pieces that they hold."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Bools, Ints, copy_spans, run_sums, starts_of, take_spans, total
from varprep.model import row_costs
from varprep.model.manifest import RowShape
from varprep.verification import cells
from varprep.verification.carried import check_carried
from varprep.verification.cells import LIST, Sheet, Spans
from varprep.verification.problems import UnreadableError, first, require


@dataclass(frozen=True)
class Seen:
    """Piece `i` of a batch is in `ids` from `starts[i]` on; a pair as prompt, chosen and rejected answer."""

    ids: Ints
    starts: Ints
    trained: Bools | None = None
    """Beside `ids`, where the columns have labels or masks."""
    cells: int = 0
    padding: int = 0
    spans: Spans | None = None
    """Where its sequences lie, if they are in one column."""
    values: Sequence[Ints] = ()
    """Beside `ids`, the weights and the token columns."""


@dataclass(frozen=True)
class Rules:
    """A target's checks for each kind of data. None is a kind that its trainer doesn't take."""

    packed: Callable[[Sheet], Seen] | None = None
    padded: Callable[[Sheet], Seen] | None = None
    pairs: Callable[[Sheet], Seen] | None = None
    unpaired: Callable[[Sheet], Seen] | None = None
    packed_pairs: Callable[[Sheet], Seen] | None = None
    carries: bool = False
    """Its rows may have loss weights, source ids and token columns."""
    shifts: bool = False
    """The trainer takes one token more than `seq_len`, and trains on all but the first."""


def check_columns(sheet: Sheet) -> Seen:
    manifest, shape = sheet.manifest, sheet.manifest.rows
    if shape is None:
        seen = _parts(sheet) if manifest.is_preference else _examples(sheet)
        for name, kind in manifest.kept_columns.items():
            sheet.column(name, pa.type_for_alias(kind), nullable=True)
    else:
        _check_rows(sheet, shape)
        form = manifest.kind if manifest.is_preference else "packed" if shape.packed else "padded"
        form = "packed_pairs" if manifest.sides_in_row > 1 else form
        check: Callable[[Sheet], Seen] | None = getattr(RULES[shape.target], form)
        if check is None:
            raise UnreadableError("shape", f"{shape.target} can't train on {form.replace('_', ' ')} data")
        seen = check(sheet)
    if seen.spans and (shape is None or RULES[shape.target].carries):
        seen = dataclasses.replace(seen, values=check_carried(sheet, seen.spans, seen.trained))
    if extra := [name for name in sheet.record.schema.names if name not in sheet.asked]:
        sheet.note(0, "shape", f"the column {extra[0]} doesn't belong here")
    return seen


def _check_rows(sheet: Sheet, shape: RowShape) -> None:
    placed, allowed = sheet.placed, shape.buckets or (shape.width,)
    widths, used = placed.widths, run_sums(row_costs.required_width(placed.pieces, sheet.manifest), placed.counts)
    require(~np.isin(widths, allowed), "shape", lambda i: f"it is {widths[i]:,} wide, not as the manifest says")
    require(used > widths, "shape", lambda i: f"its pieces have {used[i]:,} tokens, and it is {widths[i]:,} wide")
    most = min(shape.most_pieces, shape.max_per_row or shape.most_pieces)
    require(
        placed.counts > most, "shape", lambda i: f"it has {placed.counts[i]:,} pieces, and at most {most:,} are due"
    )


def _row_type(sheet: Sheet) -> pa.DataType:
    shape = sheet.manifest.rows
    assert shape is not None
    return LIST if shape.buckets else pa.list_(pa.int32(), shape.width)


def _in_rows(sheet: Sheet, lengths: Ints) -> Spans:
    """Sequences of these lengths, of which a packed pair has two."""
    shape, placed = sheet.manifest.rows, sheet.placed
    assert shape is not None
    sides = 2 if sheet.manifest.sides_in_row > 1 else 1
    align = np.repeat(placed.pieces.align, sides) if shape.aligns_differ else shape.align
    return Spans(lengths, placed.counts * sides, placed.widths, align)


def _ragged(lengths: Ints) -> Spans:
    return Spans(lengths, np.ones(len(lengths), np.int64), lengths)


def _seen(ids: Ints, spans: Spans, trained: Bools | None) -> Seen:
    return Seen(ids, spans.starts, trained, len(ids), len(ids) - total(spans.lengths), spans)


def _examples(sheet: Sheet) -> Seen:
    spans = _ragged(sheet.placed.pieces.length)
    ids = cells.check_ids(sheet, "input_ids", spans, LIST)
    wrong = arrow.numbers(sheet.column("length", pa.int32())) != spans.lengths
    sheet.note(first(wrong), "shape", "length is not the length of input_ids")
    trained = cells.check_labels(sheet, "labels", ids, spans, LIST, in_rows=False) if sheet.manifest.has_mask else None
    return _seen(ids, spans, trained)


def _sequences(
    ids: str = "input_ids", *, positions: str | None = None, attention: bool = False, pads: bool = True
) -> Callable[[Sheet], Seen]:
    def check(sheet: Sheet) -> Seen:
        lengths = sheet.placed.pieces.length
        spans, kind = (_in_rows(sheet, lengths), _row_type(sheet)) if pads else (_ragged(lengths), LIST)
        values = cells.check_ids(sheet, ids, spans, kind)
        trained = cells.check_labels(sheet, "labels", values, spans, kind)
        if positions:
            cells.check_positions(sheet, positions, spans, kind)
        if attention:
            cells.check_attention(sheet, "attention_mask", spans, kind)
        return _seen(values, spans, trained)

    return check


_packed, _padded = _sequences(positions="position_ids"), _sequences(attention=True)


def _trl_packed(sheet: Sheet) -> Seen:
    cells.check_lengths(sheet, "seq_lengths", _in_rows(sheet, sheet.placed.pieces.length), None)
    return _packed(sheet)


def _torchtune_packed(sheet: Sheet) -> Seen:
    assert sheet.manifest.rows is not None
    entries = sheet.manifest.rows.most_pieces + 1
    cells.check_lengths(sheet, "seq_lens", _in_rows(sheet, sheet.placed.pieces.length), entries)
    return _sequences("tokens", positions="input_pos")(sheet)


def _windows(sheet: Sheet) -> Seen:
    if sheet.manifest.kind != "text":
        raise UnreadableError("labels", "this target has no labels, so prompts would be trained")
    spans = _in_rows(sheet, sheet.placed.pieces.length)
    sheet.note(first(spans.padding > 0), "padding", "it is not full, and this trainer would train on the padding")
    return _seen(cells.check_ids(sheet, "input_ids", spans, _row_type(sheet)), spans, None)


def _answered(sheet: Sheet, prefix: str, lengths: Ints, *, attention: bool = True) -> Seen:
    """Padded rows of a prompt and an answer."""
    spans, kind = _in_rows(sheet, lengths), _row_type(sheet)
    ids = cells.check_ids(sheet, f"{prefix}input_ids", spans, kind)
    trained = cells.check_labels(sheet, f"{prefix}labels", ids, spans, kind)
    cells.check_prompt(sheet, f"{prefix}labels", trained, spans, sheet.placed.pieces.prompt)
    if attention:
        cells.check_attention(sheet, f"{prefix}attention_mask", spans, kind)
    return _seen(ids, spans, trained)


def _differ(left: Ints, left_starts: Ints, right: Ints, right_starts: Ints, lengths: Ints) -> Bools:
    unequal = take_spans(left, left_starts, lengths) != take_spans(right, right_starts, lengths)
    return np.asarray(run_sums(unequal, lengths) > 0) if unequal.any() else np.zeros(len(lengths), bool)


def _joined(parts: list[tuple[Ints, Ints, Ints]]) -> tuple[Ints, Ints]:
    """Each row's span of every part, end to end, and where each row begins."""
    lengths = np.sum([part[2] for part in parts], axis=0)
    ids, starts = np.empty(total(lengths), parts[0][0].dtype), starts_of(lengths)
    places = starts
    for values, part_starts, part_lengths in parts:
        copy_spans(values, part_starts, part_lengths, ids, places)
        places = places + part_lengths
    return ids, starts


def _require_both_sides(sheet: Sheet) -> None:
    pieces = sheet.placed.pieces
    require(
        pieces.prompt + pieces.sequences.own[1::2] < 1, "labels", lambda _: "its rejected side is empty", sheet.rows
    )
    require(pieces.sequences.own[0::2] < 1, "labels", lambda _: "its chosen side is empty", sheet.rows)


def _packed_pairs(sheet: Sheet, listed: str | None = None) -> Seen:
    """Each pair is two sequences: the prompt with the chosen answer, then the prompt with the rejected one."""
    _require_both_sides(sheet)
    pieces, kind = sheet.placed.pieces, _row_type(sheet)
    spans = _in_rows(
        sheet, np.stack([pieces.sequences.own[0::2], pieces.prompt + pieces.sequences.own[1::2]], axis=1).ravel()
    )
    values = cells.check_ids(sheet, "input_ids", spans, kind)
    trained = cells.check_labels(sheet, "labels", values, spans, kind)
    cells.check_prompt(sheet, "labels", trained, spans, np.repeat(pieces.prompt, 2))
    cells.check_positions(sheet, "position_ids", spans, kind)
    if listed:
        cells.check_lengths(sheet, listed, spans, None)
    chosen, rejected = spans.starts[0::2], spans.starts[1::2]
    if (pair := first(_differ(values, chosen, values, rejected, pieces.prompt))) is not None:
        sheet.note(sheet.rows[pair], "tokens", "the two sides of a pair have different prompts")
    left, right = (chosen, spans.lengths[0::2]), (rejected + pieces.prompt, pieces.sequences.own[1::2])
    ids, starts = _joined([(values, *left), (values, *right)])
    mask = _joined([(trained, *left), (trained, *right)])[0]
    return Seen(ids, starts, mask, len(values), len(values) - total(spans.lengths), spans)


def _pairs(sheet: Sheet, *, attention: bool = True) -> Seen:
    _require_both_sides(sheet)
    pieces = sheet.placed.pieces
    chosen = _answered(sheet, "chosen_", pieces.sequences.own[0::2], attention=attention)
    rejected = _answered(sheet, "rejected_", pieces.prompt + pieces.sequences.own[1::2], attention=attention)
    unlike = _differ(chosen.ids, chosen.starts, rejected.ids, rejected.starts, pieces.prompt)
    sheet.note(first(unlike), "tokens", "its two sides have different prompts")
    left, right = (
        (chosen.starts, pieces.sequences.own[0::2]),
        (rejected.starts + pieces.prompt, pieces.sequences.own[1::2]),
    )
    ids, starts = _joined([(chosen.ids, *left), (rejected.ids, *right)])
    assert chosen.trained is not None and rejected.trained is not None
    mask = _joined([(chosen.trained, *left), (rejected.trained, *right)])[0]
    return Seen(ids, starts, mask, chosen.cells + rejected.cells, chosen.padding + rejected.padding)


def _unpaired(sheet: Sheet, verdicts: str = "label") -> Seen:
    cells.check_verdicts(sheet, verdicts)
    return _answered(sheet, "", sheet.placed.pieces.length)


def _parts(sheet: Sheet) -> Seen:
    """The prompt, and each answer with its mask, in ragged columns of their own."""
    pieces, prompts = sheet.placed.pieces, sheet.placed.pieces.prompt
    if sheet.manifest.examples.has_label:
        cells.check_verdicts(sheet, "label")
    parts = [(cells.check_ids(sheet, "prompt_ids", _ragged(prompts), LIST), starts_of(prompts), prompts)]
    masks = [(np.zeros(total(prompts), bool), starts_of(prompts), prompts)]
    answers = pieces.sequences.lengths.reshape(len(pieces), -1).T - prompts
    for name, lengths in zip(sheet.manifest.examples.sides, answers, strict=False):
        spans = _ragged(lengths)
        parts.append((cells.check_ids(sheet, f"{name}_ids", spans, LIST), spans.starts, lengths))
        mask = cells.check_mask(sheet, f"{name}_mask", spans)
        mask[spans.starts[(prompts == 0) & (lengths > 0)]] = False  # nothing predicts a first token
        masks.append((mask, spans.starts, lengths))
    ids, starts = _joined(parts)
    return Seen(ids, starts, _joined(masks)[0], len(ids))


def _check_borrowed(sheet: Sheet, name: str, borrowed: Seen, lengths: Ints, seen: Seen) -> None:
    """KTO's second completion is a neighbour's, as far as it fits: the row's before, or its micro-batch's last."""
    placed, pieces, run = sheet.placed, sheet.placed.pieces, sheet.manifest.run
    rows, size = np.arange(len(pieces)), run.batch_size if run else 1
    last = np.minimum(rows + size - 1 - (placed.first_row + rows) % size, len(rows) - 1)
    wrong = np.ones(len(rows), bool)
    group = sheet.manifest.row_group
    last_of_group = np.where(rows + 2 * group > len(rows), len(rows) - 1, rows + group - 1)
    assert borrowed.trained is not None and seen.trained is not None
    for other in (rows - 1, np.where(last > rows, last, rows - 1), np.where(rows % group, rows - 1, last_of_group)):
        fits = lengths == np.minimum((pieces.length - pieces.prompt)[other], placed.widths - pieces.prompt)
        starts, compared = (seen.starts + pieces.prompt)[other], lengths * fits
        differs = _differ(borrowed.ids, borrowed.starts, seen.ids, starts, compared)
        # A first token is untrained where it has no prompt before it.
        differs |= _differ(borrowed.trained, borrowed.starts + 1, seen.trained, starts + 1, np.maximum(compared - 1, 0))
        wrong &= ~fits | differs
    sheet.note(first(wrong), "tokens", f"{name} doesn't hold the completion of a neighbouring row")


def _trl_unpaired(sheet: Sheet) -> Seen:
    seen, name = _parts(sheet), "KL_completion_ids"
    values, lengths = arrow.lists(sheet.column(name, LIST))
    mask = cells.check_mask(sheet, "KL_completion_mask", _ragged(lengths))
    _check_borrowed(sheet, name, Seen(values, starts_of(lengths), mask), lengths, seen)
    return seen


def _check_no_media(sheet: Sheet) -> None:
    for name in ("images", "videos", "audios"):
        sheet.column(name, pa.null(), nullable=True)


def _factory_pairs(sheet: Sheet) -> Seen:
    _check_no_media(sheet)
    return _pairs(sheet)


def _factory_unpaired(sheet: Sheet) -> Seen:
    _check_no_media(sheet)
    seen, placed, prompts = _unpaired(sheet, "kto_tags"), sheet.placed, sheet.placed.pieces.prompt
    lengths = run_sums(sheet.cells("kl_attention_mask", _ragged(placed.widths), _row_type(sheet)) != 0, placed.widths)
    require(lengths <= prompts, "boundaries", lambda _: "kl_attention_mask covers no completion")
    other = _answered(sheet, "kl_", lengths)
    unlike = _differ(other.ids, other.starts, seen.ids, seen.starts, prompts)
    sheet.note(first(unlike), "tokens", "kl_input_ids has another prompt than input_ids")
    _check_borrowed(
        sheet, "kl_input_ids", Seen(other.ids, other.starts + prompts, other.trained), lengths - prompts, seen
    )
    return seen


RULES = {
    "hf": Rules(_packed, _padded, _pairs, _unpaired, _packed_pairs, carries=True),
    "trl": Rules(
        _trl_packed, _padded, _parts, _trl_unpaired, lambda sheet: _packed_pairs(sheet, "seq_lengths"), carries=True
    ),
    "llama-factory": Rules(
        _sequences(positions="position_ids", attention=True), _padded, _factory_pairs, _factory_unpaired
    ),
    "torchtune": Rules(_torchtune_packed, _sequences("tokens"), lambda sheet: _pairs(sheet, attention=False)),
    "easycontext": Rules(_windows, shifts=True),
    "nanotron": Rules(_windows, shifts=True),
    "axolotl": Rules(padded=_sequences(attention=True, pads=False)),
}
