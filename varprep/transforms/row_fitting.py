"""What `pack` and `pad` share: the checks on a width and a target, and the summary."""

import numpy as np

from varprep.base import words
from varprep.base.arrays import run_lengths, run_sums
from varprep.encode.tokenizer.finding import MODEL, read_settings
from varprep.encode.tokenizer.model import carries_state
from varprep.errors import UsageError
from varprep.model.contents import TOKENIZER_FOLDER, Contents, RowSplit, Split, split_line
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, Manifest, RowShape
from varprep.model.mixture import left_out
from varprep.model.pieces import Pieces
from varprep.options.stages import RowOptions
from varprep.plan.rows import Rows
from varprep.store.describe import split_facts
from varprep.targets import TARGETS, advice, row_schema
from varprep.targets.target import require_multiple
from varprep.transforms import overflow
from varprep.transforms.source_summary import fullness, sharing_lines


def shape(
    manifest: Manifest,
    options: RowOptions,
    strategy: str | None,
    max_per_row: int | None = None,
    align: int = 1,
    share_prefixes: bool = False,
) -> RowShape:
    """The rows that these options ask for. Raises `UsageError` if they don't suit the data or the target."""
    overflow.check(manifest, options.overflow)
    seq_len, ranks = options.seq_len, options.sequence_parallel
    width = TARGETS[options.target].row_width(seq_len)
    weights = options.loss_weights or ("token" if manifest.has_weights else None)
    rows = RowShape(
        options.target,
        seq_len,
        width,
        strategy,
        max_per_row,
        ranks,
        align=align,
        loss_weights=weights,
        source_ids=options.source_ids,
        share_prefixes=share_prefixes,
    )
    shaped = manifest.with_rows(rows)
    row_schema(shaped)
    require_multiple(shaped, align, f"--align {align} rounds every piece up")
    if seq_len % ranks:
        nearest = words.either(str(n) for n in (seq_len - seq_len % ranks, seq_len - seq_len % ranks + ranks) if n)
        raise UsageError(f"--seq-len {seq_len} does not divide among --sequence-parallel {ranks} ranks. Use {nearest}.")
    return rows


def fit(contents: Contents, options: RowOptions, rows: RowShape) -> tuple[Contents, dict[str, Ledger]]:
    """Examples that fit these rows, which the result declares, and what each split's ledger gained."""
    for_text, rule = "split", options.overflow
    if rows.strategy == "concat" and rule in (None, "split"):
        for_text, rule = "keep", None
    limit = overflow.Limit(rows.width, rule, f"--seq-len {options.seq_len}", for_text)
    return overflow.fit(_without_weight_0(contents).with_rows(rows), limit)


def _without_weight_0(contents: Contents) -> Contents:
    """A source that is not trained needn't fit, and loses nothing."""
    manifest, train = contents.manifest, contents.train
    if not (manifest.mixture and (idle := left_out(manifest.mixture.portions, len(manifest.sources)))):
        return contents
    is_idle = np.isin(train.pieces.source, idle)
    change = Ledger.of_counts(train.pieces.counts(is_idle), lambda count: Ledger(unused=count))
    rest = train.replace(pieces=train.pieces.filter(~is_idle), ledger=train.ledger + change)
    return contents.replace(splits={**contents.splits, TRAIN: rest})


def in_rows(split: Split, rows: Rows, width: int) -> RowSplit:
    plain = split.replace(pieces=split.pieces.with_extras(None).without_roles())
    return plain.in_rows(rows, np.broadcast_to(np.int32(width), len(rows)))


def with_example_totals(pieces: Pieces, *, only_whole: bool = False) -> Pieces:
    """Each piece notes the trained tokens of its whole example, which may be in several pieces.

    With `only_whole`, a window, or a text that lacks some of its tokens here, keeps the number that it has.
    """
    totals = (pieces.example_trained if only_whole else pieces.trained).copy()
    split_at = np.flatnonzero(pieces.is_one_of_several)
    parts = pieces.only("source", "example", "copy", "trained", "full_length").take(split_at)
    for indexes, group in parts.group_by(parts.source, parts.example, parts.copy):
        own, counts = split_at[indexes], run_lengths(group.source, group.example, group.copy)
        lengths, trained = (np.repeat(run_sums(column, counts), counts) for column in (group.length, group.trained))
        totals[own] = np.where(only_whole & ((lengths < group.full_length) | group.is_window), totals[own], trained)
    return pieces.replace(example_trained=np.maximum(totals, 1, out=totals))


def finish(given: Contents, made: Contents, rows: RowShape, changes: dict[str, Ledger], quality: str = "") -> Contents:
    """`made` with its shape declared and its summary. `quality` is said of the train split."""
    made = made.with_rows(rows).with_manifest(kept_columns={})
    if rows.loss_weights == "example":
        made = made.replace(splits={n: s.replace(pieces=with_example_totals(s.pieces)) for n, s in made.splits.items()})
    for name, split in made.splits.items():
        verb, examples = "packed" if rows.packed else "padded", words.counted(len(given.splits[name]), "example")
        if name == TRAIN and made.manifest.is_weighted:
            line = f"fitted {examples} to rows of {rows.width:,} tokens, which are {verb} as they are drawn by weight"
        else:
            full = fullness(split, split_facts(split, made.manifest), made.manifest) + (
                quality if name == TRAIN else ""
            )
            line = f"{verb} {examples} into {words.counted(len(split), 'row')} of {rows.width:,} tokens ({full})"
        made = made.with_message(split_line(name, line))
        if name == TRAIN and not made.manifest.is_weighted:
            made = made.with_message(*sharing_lines(split, made.manifest))
        if lost := overflow.losses(changes[name]):
            made = made.with_message(split_line(name, lost))
    if rows.loss_weights:
        divisor = " over its example's trained tokens" if rows.loss_weights == "example" else ""
        made = made.with_message(f"loss_weights holds each token's weight{divisor}")
    if kept := given.manifest.kept_columns:
        made = made.with_message(f"left out the --keep columns, which rows can't hold: {', '.join(kept)}")
    tokenizer = made.manifest.tokenizer
    if tokenizer.model_max_length and rows.seq_len > tokenizer.model_max_length:
        made = made.with_warning(
            f"--seq-len {rows.seq_len} exceeds the {tokenizer.model_max_length:,} tokens that {tokenizer.name} is made "
            "for. Lower it, unless your model has a longer context."
        )
    model = read_settings(made.attachments, TOKENIZER_FOLDER + MODEL, tokenizer.name)
    if rows.share_prefixes and carries_state(model):
        made = made.with_warning(
            f"{tokenizer.name} has recurrent, convolutional or linear-attention layers, which no mask can keep to one "
            "branch of a row. Drop --share-prefixes, unless you train another model."
        )
    elif rows.packed and rows.max_per_row != 1 and carries_state(model):
        made = made.with_warning(
            f"{tokenizer.name} has recurrent, convolutional or linear-attention layers. In a packed row these carry "
            "one example into the next, unless the trainer resets them: `trainer_inputs` and `check_trainer` test "
            f"that. `varprep pad --seq-len {rows.seq_len}` is always safe."
        )
    if advice.is_for_another_architecture(made.manifest):
        made = made.with_warning(
            f"{tokenizer.name} is an {tokenizer.architecture} model, and these rows are for a decoder-only one."
        )
    return made
