"""A batch against the columns that its dataset declares: each by its role, and then the views against each other."""

from collections.abc import Mapping, Sequence

import numpy as np

from varprep.base.arrays import Bools, Ints, copy_spans, run_sums, starts_of, take_spans, total
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.model import row_costs
from varprep.model.manifest import RowShape
from varprep.model.row_schema import ALL_SEQUENCES, ColumnRole, RowSchema, TokenView
from varprep.targets import TARGETS, row_schema
from varprep.verification.checked_batch import CellLayout, CheckedBatch
from varprep.verification.problems import UnreadableError, first, require
from varprep.verification.roles import CHECKS, ViewCells
from varprep.verification.row_trees import RowTrees

_ORDER = {role: place for place, role in enumerate(CHECKS)}


@frozen
class HeldTokens:
    """Piece `i` is in `ids` from `starts[i]` on; a pair as prompt, chosen and rejected answer."""

    ids: Ints
    starts: Ints
    trained: Bools | None
    """Beside `ids`, where the columns have labels or masks."""
    values: Sequence[Ints]
    """Beside `ids`, the weights and the token columns."""
    cells: int
    padding: int


def check_columns(batch: CheckedBatch) -> HeldTokens:
    manifest = batch.manifest
    try:
        schema = row_schema(manifest)
    except UsageError as error:
        raise UnreadableError("shape", str(error).rstrip(".")) from None
    if manifest.rows:
        _check_rows(batch, manifest.rows)
    views = {view: _locate(batch, schema, view) for view in dict.fromkeys(column.view for column in schema.columns)}
    for column in sorted(schema.columns, key=lambda column: _ORDER[column.role]):
        CHECKS[column.role](batch, column, views[column.view])
    declared = {column.name for column in schema.columns}
    if extra := [name for name in batch.record.schema.names if name not in declared]:
        batch.note(0, "shape", f"the column {extra[0]} doesn't belong here")

    own = {view: views[view] for view in schema.views if not view.is_borrowed}
    cells_and_padding = _cells_and_padding(batch, schema, own)
    if manifest.has_trees:
        views = own = {ALL_SEQUENCES: _whole_sequences(views[ALL_SEQUENCES])}
    held = HeldTokens(*_join(batch, own), *cells_and_padding)
    for view, columns in schema.views.items():
        _check_repeated_prompt(batch, view, views[view], held, columns[ColumnRole.IDS].name)
        if view.is_borrowed:
            _check_borrowed(batch, view, views[view], held, columns[ColumnRole.IDS].name)
    if manifest.rows and held.trained is not None and not manifest.example_kind.has_token_loss:
        _check_answers(batch, held.trained, held.starts)
    return held


def _check_rows(batch: CheckedBatch, shape: RowShape) -> None:
    placed, allowed = batch.placed, shape.buckets or (shape.width,)
    widths, taken = placed.widths, row_costs.required_width(placed.pieces, batch.manifest) - placed.pieces.shared
    used = run_sums(taken, placed.counts)
    require(
        (widths[:, None] != allowed).all(axis=1),
        "shape",
        lambda i: f"it is {widths[i]:,} wide, not as the manifest says",
    )
    require(used > widths, "shape", lambda i: f"its pieces have {used[i]:,} tokens, and it is {widths[i]:,} wide")
    most = min(shape.most_pieces, shape.max_per_row or shape.most_pieces)
    require(
        placed.counts > most, "shape", lambda i: f"it has {placed.counts[i]:,} pieces, and at most {most:,} are due"
    )
    sequences, sides = placed.pieces.sequences, batch.manifest.example_kind.sides
    if not sequences.are_single:
        rows = np.repeat(batch.rows, len(sides))
        require(sequences.lengths < 1, "labels", lambda i: f"its {sides[i % len(sides)]} side is empty", rows)
    if TARGETS[shape.target].trains_on_padding:
        batch.note(first(used < widths), "padding", "it is not full, and this trainer would train on the padding")


def _locate(batch: CheckedBatch, schema: RowSchema, view: TokenView) -> ViewCells:
    """Where the provenance puts the sequences of a view."""
    placed, shape, sides = batch.placed, batch.manifest.rows, len(batch.manifest.example_kind.sides)
    fixed_width = shape.width if shape and schema.pads and not shape.buckets else None
    per_piece = sides if view.side is None else 1
    pieces = np.repeat(np.arange(len(placed.pieces)), per_piece)
    if view.is_borrowed:
        lengths = _borrowed_lengths(batch, schema, view, fixed_width)
    else:
        lengths = view.lengths(placed.pieces, sides)
    if not (shape and schema.pads):
        return ViewCells(CellLayout.unpadded(lengths), pieces)
    if batch.manifest.has_trees:
        shared = _shared_in_trees(batch, pieces, lengths)
        layout = CellLayout(lengths - shared, placed.counts * per_piece, placed.widths, 1, fixed_width, shared)
        return ViewCells(layout, pieces)
    align = placed.pieces.align[pieces] if shape.aligns_differ else shape.align
    return ViewCells(CellLayout(lengths, placed.counts * per_piece, placed.widths, align, fixed_width), pieces)


def _shared_in_trees(batch: CheckedBatch, pieces: Ints, lengths: Ints) -> Ints:
    """What each sequence shares. It and the one before it in its row both keep a token of their own."""
    table, rows = batch.placed.pieces, batch.rows[pieces]
    is_second_side = np.diff(pieces, prepend=-1) == 0
    shared = np.where(is_second_side, np.maximum(table.prompt[pieces] - 1, 0), table.shared[pieces])
    most = np.where(np.diff(rows, prepend=-1) == 0, np.minimum(lengths, np.roll(lengths, 1)) - 1, 0)
    if not batch.manifest.example_kind.has_token_loss:
        most = np.minimum(most, table.prompt[pieces])
    require((shared < 0) | (shared > most), "provenance", lambda _: "a piece shares tokens that it can't", rows)
    return shared


def _whole_sequences(cells: ViewCells) -> ViewCells:
    """Each sequence of some trees with the tokens that it shares, so that it can be checked like any other."""
    layout, sources = cells.layout, RowTrees(cells.layout).shared_cells()
    shared = np.asarray(layout.shared)
    whole = ViewCells(CellLayout.unpadded(layout.lengths + shared), cells.pieces)

    def unfold(values: Ints, *, only_own: bool = False) -> Ints:
        result = np.zeros((total(whole.layout.lengths), *values.shape[1:]), values.dtype)
        copy_spans(values, layout.starts, layout.lengths, result, whole.layout.starts + shared)
        if not only_own:
            copy_spans(values[sources], starts_of(shared), shared, result, whole.layout.starts)
        return result

    assert cells.trained is not None
    whole.ids, whole.trained = unfold(cells.ids), unfold(cells.trained, only_own=True)
    whole.values = [unfold(values, only_own=values is cells.weights) for values in cells.values]
    return whole


def _borrowed_lengths(batch: CheckedBatch, schema: RowSchema, view: TokenView, fixed_width: int | None) -> Ints:
    """The provenance doesn't name the lending row, so these are taken from the columns."""
    columns, widths = schema.views[view], batch.placed.widths
    if not schema.pads:
        return batch.lists(columns[ColumnRole.IDS], None)[1]
    attention = columns[ColumnRole.ATTENTION]
    whole_rows = CellLayout(widths, batch.placed.counts, widths, fixed_width=fixed_width)
    lengths = run_sums(batch.cells(attention, whole_rows) != 0, widths)
    require(lengths <= batch.placed.pieces.prompt, "boundaries", lambda _: f"{attention.name} covers no completion")
    return lengths


def _join(batch: CheckedBatch, views: Mapping[TokenView, ViewCells]) -> tuple[Ints, Ints, Bools | None, list[Ints]]:
    """The ids, the pieces' starts, the trained tokens and the values. Each token is taken from its first sequence."""
    pieces, sides = batch.placed.pieces, len(batch.manifest.example_kind.sides)
    if list(views) == [ALL_SEQUENCES] and sides == 1:
        cells = views[ALL_SEQUENCES]
        return cells.ids, cells.layout.starts, cells.trained, cells.values
    ids, trained = np.empty(total(pieces.length), np.int32), np.zeros(total(pieces.length), bool)
    for view, cells in views.items():
        assert not cells.values
        own, starts = (column[view.chosen(sides)] for column in (pieces.sequences.own, pieces.sequences.starts))
        lengths = np.minimum(cells.layout.lengths, own)
        # Any view but a prompt ends where its sequence does.
        places = starts + own - lengths if view.has_answer else starts
        tails = cells.layout.starts + cells.layout.lengths - lengths
        copy_spans(cells.ids, tails, lengths, ids, places)
        if cells.trained is not None:
            copy_spans(cells.trained, tails, lengths, trained, places)
    return ids, starts_of(pieces.length), trained, []


def _cells_and_padding(batch: CheckedBatch, schema: RowSchema, views: Mapping[TokenView, ViewCells]) -> tuple[int, int]:
    manifest, placed = batch.manifest, batch.placed
    stored = sum(len(cells.ids) for cells in views.values())
    tokens = sum(total(cells.layout.lengths) for cells in views.values())
    if schema.pads or not manifest.rows or TARGETS[manifest.rows.target].packs_for_itself:
        return stored, stored - tokens
    if manifest.format_version < 3:  # these don't count the padding that the trainer adds
        return stored, 0
    padded = manifest.row_sides * total(placed.widths)
    return padded, padded - total(placed.pieces.sequence_tokens)


def _differ(left: Ints, left_starts: Ints, right: Ints, right_starts: Ints, lengths: Ints) -> Bools:
    unequal = take_spans(left, left_starts, lengths) != take_spans(right, right_starts, lengths)
    return np.asarray(run_sums(unequal, lengths) > 0) if unequal.any() else np.zeros(len(lengths), bool)


def _check_repeated_prompt(batch: CheckedBatch, view: TokenView, cells: ViewCells, held: HeldTokens, name: str) -> None:
    """A rejected side, or a row with a borrowed answer, begins with the prompt of its piece."""
    pieces, sides = batch.placed.pieces, len(batch.manifest.example_kind.sides)
    if view.has_prompt and (view.is_borrowed or (sides > 1 and view.side != 0)):
        lengths = pieces.prompt if view.is_borrowed else pieces.sequences.shared[view.chosen(sides)]
        differs = _differ(cells.ids, cells.layout.starts, held.ids, held.starts[cells.pieces], lengths)
        batch.note_first(differs, batch.rows[cells.pieces], "tokens", f"{name} has another prompt than its example")


def _check_answers(batch: CheckedBatch, trained: Bools, starts: Ints) -> None:
    """For a loss that judges whole answers. Padding is never trained, so it may count as part of the one before it."""
    sequences = batch.placed.pieces.sequences
    shifts = np.repeat(starts - starts_of(batch.placed.pieces.length), sequences.counts)
    is_filled, has_trained = sequences.own > 0, np.zeros(len(sequences.own), bool)
    has_trained[is_filled] = np.logical_or.reduceat(trained, (sequences.starts + shifts)[is_filled])
    rows = np.repeat(batch.rows, sequences.counts)
    batch.note_first(~has_trained, rows, "trained", "an answer has no trained token, so the loss is NaN")


def _check_borrowed(batch: CheckedBatch, view: TokenView, cells: ViewCells, held: HeldTokens, name: str) -> None:
    """The answer is a neighbour's, as far as it fits: that of the row before, or of its micro-batch's last."""
    placed, pieces, run, group = batch.placed, batch.placed.pieces, batch.manifest.run, batch.manifest.row_group
    prompts = pieces.prompt if view.has_prompt else 0
    starts, lengths = cells.layout.starts + prompts, cells.layout.lengths - prompts
    rows, size = np.arange(len(pieces)), run.batch_size if run else 1
    last = np.minimum(rows + size - 1 - (placed.first_row + rows) % size, len(rows) - 1)
    last_of_group = np.where(rows + 2 * group > len(rows), len(rows) - 1, rows + group - 1)
    wrong = np.ones(len(rows), bool)
    assert cells.trained is not None and held.trained is not None
    for lender in (rows - 1, np.where(last > rows, last, rows - 1), np.where(rows % group, rows - 1, last_of_group)):
        fits = lengths == np.minimum((pieces.length - pieces.prompt)[lender], placed.widths - pieces.prompt)
        lent, compared = (held.starts + pieces.prompt)[lender], lengths * fits
        differs = _differ(cells.ids, starts, held.ids, lent, compared)
        # A first token is untrained where it has no prompt before it.
        differs |= _differ(cells.trained, starts + 1, held.trained, lent + 1, np.maximum(compared - 1, 0))
        wrong &= ~fits | differs
    batch.note(first(wrong), "tokens", f"{name} doesn't hold the completion of a neighbouring row")
