"""Takes a run, a saved blend or rows of joined text back to the pieces that they were made from."""

import dataclasses

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, run_sums
from varprep.errors import VarprepError
from varprep.model.contents import Contents, RowContents, RowSplit, Split
from varprep.model.distinct import each_token_once
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN
from varprep.model.pieces import Pieces
from varprep.options.stages import RepeatEpochsOptions
from varprep.plan.rows import Rows
from varprep.transforms import packing, row_fitting


def undo_draw(contents: Contents) -> Contents:
    """A saved blend, or a run of one, as the pieces that it was drawn from, as far as it holds them."""
    manifest, train = contents.manifest, contents.train
    if manifest.mixture is None or not (manifest.is_weighted and manifest.mixture.is_drawn):
        return contents
    held = train.pieces.take(train.rows.order) if isinstance(train, RowSplit) else train.pieces
    pieces = each_token_once(held)
    if manifest.rows and manifest.rows.strategy == "concat":
        pieces = _rejoin_texts(pieces)
    if manifest.rows:
        pieces = pieces.take(large.where(np.asarray, pieces.trained))
    pieces = pieces.take(large.argsort(pieces.packed_piece))
    ledger = train.ledger + _ledger_of_extra_windows(pieces) if manifest.has_windows else train.ledger
    pieces = pieces.replace(copy=0, packed_piece=0, packed_row=0)
    stored, kept, sources = held.counts(), pieces.counts(), list(manifest.sources)
    ledgers = ledger.by_source(len(sources))
    for number, source in enumerate(sources):
        count = kept.get(number, Count())
        ledgers[number] = ledgers[number].as_blend(count, count)
        passes = stored[number].tokens / count.tokens if count and not manifest.run else source.passes
        sources[number] = dataclasses.replace(source, passes=passes, epochs=passes)
    contents = contents.with_manifest(
        sources=tuple(sources), mixture=dataclasses.replace(manifest.mixture, is_drawn=False)
    )
    split = Split(pieces, train.tokens, ledger.replace_sources(ledgers))
    return contents.replace(
        splits={**contents.splits, TRAIN: packing.arrange_in_rows(split, contents.manifest, 0, TRAIN)[0]}
    )


def _ledger_of_extra_windows(pieces: Pieces) -> Ledger:
    """A blend may hold several parts of one chat, which are windows from now on. They stand together in `pieces`."""
    is_extra = large.compute(
        lambda earlier, later, plain: (earlier == later) & (plain == 0),
        pieces.packed_piece[:-1],
        pieces.packed_piece[1:],
        pieces.plain[1:],
    )
    return Ledger.of_counts(
        pieces[1:].counts(is_extra), lambda extra: Ledger(extra_pieces=extra.examples, context=Count(extra.examples, 0))
    )


def _rejoin_texts(pieces: Pieces) -> Pieces:
    """Texts that were cut at the ends of rows, whole again where their tokens still lie end to end."""

    def begins(before: Pieces, after: Pieces) -> Bools:
        same = (before.example == after.example) & (before.source == after.source)
        listed = before.listed_segments()
        follows = after.offset == before.last_span()[1]
        follows &= after.start == before.start + before.length + run_sums(listed.skip, listed.counts)
        return np.asarray(~(same & follows))

    firsts = large.where(
        np.asarray, large.concatenate([np.ones(1, bool), large.compute(begins, pieces[:-1], pieces[1:])])
    )
    ends = large.concatenate([firsts[1:], np.array([len(pieces)])])
    lengths = Rows(large.arange(len(pieces)), ends).sums(pieces.length)
    whole = large.each(pieces.take(firsts), lengths)
    return Pieces.join(some.extended(length).replace(trained=length - 1) for some, length in whole)


def without_row_cuts(contents: Contents) -> Contents:
    """Rows of `concat` as the texts that they were cut from, each in a row of its own until it is drawn."""
    train = contents.train
    cut = train.entry_pieces(slice(None))
    whole = _rejoin_texts(cut)
    before, after = cut.counts(), whole.counts()
    change = Ledger.of_sources({n: Ledger(extra_pieces=after[n].examples - before[n].examples) for n in after})
    return contents.replace(splits={**contents.splits, TRAIN: Split(whole, train.tokens, train.ledger + change)})


def before_its_run(contents: Contents, width: int) -> RowContents:
    """The rows that a run was planned from."""
    manifest, train = contents.manifest, contents.train
    stages = tuple(stage for stage in manifest.stages if stage.name != RepeatEpochsOptions.NAME)
    pieces = train.pieces if manifest.is_weighted else train.pieces.take(large.first_of_each(train.pieces.packed_piece))
    if train.ledger.unscheduled.tokens if manifest.is_weighted else len(pieces) != train.ledger.kept.examples:
        held, kept = train.ledger.kept.examples - train.ledger.unscheduled.examples, train.ledger.kept.examples
        keeping = "" if manifest.is_weighted else " With --layout indexed, a run keeps them all."
        raise VarprepError(
            f"this run holds {held:,} of its {kept:,} pieces, so it can't be planned again. "
            f"Give `repeat-epochs` the output of `pack` or `pad`.{keeping}"
        )
    if manifest.is_weighted:
        contents = undo_draw(contents)
    else:
        counts, whole = pieces.counts(), {"repeated": Count(), "unscheduled": Count()}
        # Formats 1 and 2 leave only an estimate of what each source has.
        own = {
            number: dataclasses.replace(each, read=each.read + counts.get(number, Count()) - each.kept, **whole)  # type: ignore[arg-type]
            for number, each in enumerate(train.ledger.by_source(len(manifest.sources)))
        }
        ledger = dataclasses.replace(train.ledger, sources=own, **whole)  # type: ignore[arg-type]
        plan = Rows(large.arange(len(pieces)), large.run_ends(pieces.packed_row))
        restored = row_fitting.in_rows(Split(pieces, train.tokens, ledger), plan, width)
        contents = contents.replace(splits={**contents.splits, TRAIN: restored})
    contents = contents.replace(manifest=contents.manifest.without_run()).with_manifest(stages=stages)
    return contents.as_rows().with_message("the input is a run: planning again from its examples")
