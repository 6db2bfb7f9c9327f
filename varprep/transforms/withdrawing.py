"""Taking pieces out of rows. What is left of a row closes up, and every other row stays as it was."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Bools, Ints
from varprep.curate.sorted_arrays import sorted_unique
from varprep.curate.stored_examples import distinct_pieces
from varprep.errors import VarprepError
from varprep.model.contents import Contents, RowContents, RowSplit, RunContents, Split, split_line
from varprep.model.distinct import each_token_once
from varprep.model.ledger import FILTERED, Count, Ledger
from varprep.model.manifest import TRAIN, RowsManifest, Selection
from varprep.model.prefixes import with_shared
from varprep.options.curating import FilterOptions
from varprep.plan.rows import Rows
from varprep.targets import TARGETS, row_schema
from varprep.transforms import removing

_REMEDY = "Filter the examples instead, and plan again. `--after RUN@STEP` continues a run that has begun."
_NOTICED_SHARE = 0.005


def withdraw(contents: RowContents, kept: Mapping[str, Bools], options: FilterOptions, remedy: str) -> Contents:
    """`kept` has an entry for each piece of each split. `remedy` is for a split that would have none."""
    manifest, splits, removals = contents.manifest, {}, {}
    for name, split in contents.splits.items():
        if not split.stored(kept[name]).any():
            raise removing.emptied_error(options, name, split.ledger.kept.examples, remedy)
        gone = large.where(np.logical_not, kept[name])
        removed = sorted_unique(distinct_pieces(split.pieces.replace(copy=0), gone)[0])
        removals[name] = [removing.Removed(FILTERED, removed)]
        splits[name] = _remaining_split(
            split, kept[name], removed, manifest, is_run=name == TRAIN and bool(manifest.run)
        )
        contents = contents.with_message(split_line(name, _summary(split, splits[name])))
    if manifest.is_weighted or any(phase.selection and phase.selection.is_drawn for phase in manifest.phases):
        contents = contents.with_warning(*_moved_shares(contents.train, splits[TRAIN], manifest))
    contents = removing.write_rejects(contents, removals, options).as_rows()
    if all(stays.all() for stays in kept.values()):
        contents = contents.with_warning("nothing was removed. `varprep find` gives a record's file and line.")
    result = contents.replace(splits=splits).with_rows(dataclasses.replace(manifest.rows, lower_bound=None))
    return _with_run(result.as_run(), contents.train) if manifest.run else result


def _summary(before: RowSplit, after: Split) -> str:
    """It counts what the rows store, which in a run may be each piece several times, or only some of them."""
    had, has = (sum(split.stored_counts().values(), Count()) for split in (before, after))
    line = f"kept {has.examples:,} of {words.counted(had.examples, 'stored piece')}"
    if not (gone := had - has):
        return line
    return f"{line}; removed {gone.examples:,} ({FILTERED}), {words.percent(gone.tokens, had.tokens)} of the tokens"


def _moved_shares(before: RowSplit, after: RowSplit, manifest: RowsManifest) -> list[str]:
    """Rows that were drawn by weight are not drawn again, so a source that loses much falls below its share."""
    sources = range(len(manifest.sources))
    counts = before.stored_counts(), after.stored_counts()
    had, has = (np.array([each.get(number, Count()).tokens for number in sources]) for each in counts)
    fall = had / had.sum() - has / has.sum()
    if fall[worst := int(fall.argmax())] <= _NOTICED_SHARE:
        return []
    shares = [words.percent(int(tokens[worst]), int(tokens.sum())) for tokens in (had, has)]
    return [f"{manifest.sources[worst].name} falls from {shares[0]} to {shares[1]} of the tokens. {_REMEDY}"]


def _remaining_split(split: RowSplit, kept: Bools, removed: Ints, manifest: RowsManifest, *, is_run: bool) -> RowSplit:
    """A run keeps a row that has nothing left, as padding. Other splits lose it."""
    if not len(removed):
        return split
    counts, places = split.rows.sums(kept), large.cumsum(kept, before=True)
    rows = large.arange(len(split)) if is_run else large.where(np.asarray, counts)
    pieces = split.pieces.take(large.where(np.asarray, kept))
    if manifest.run:
        gaps = sorted_unique(large.compute(lambda place, stays: place[~stays], split.pieces.packed_piece, kept))
        pieces = pieces.replace(packed_piece=large.compute(lambda n: n - np.searchsorted(gaps, n), pieces.packed_piece))
    order = large.compute(lambda some: places[some[kept[some]]], split.rows.order)
    result = split.replace(
        pieces=pieces,
        rows=Rows(order, large.cumsum(large.take(counts, rows))),
        widths=large.take(split.cells, rows),
        epochs=None if split.epochs is None else large.take(split.epochs, rows),
        ledger=_ledger(split, kept, manifest, is_run=is_run),
    )
    _check(result, bool(large.total(np.less, result.counts, large.take(split.counts, rows))), manifest, is_run=is_run)
    return with_shared(result, manifest)


def _ledger(split: RowSplit, kept: Bools, manifest: RowsManifest, *, is_run: bool) -> Ledger:
    """What is withdrawn counts once, however often it was stored."""
    entries = large.compute(lambda some: some[~kept[some]], split.rows.order)
    gone = split.pieces.take(large.where(np.logical_not, kept))
    dropped, scheduled = (each_token_once(pieces).counts() for pieces in (gone, split.pieces.take(entries)))
    stored, none = split.pieces.counts(entries), Count()

    def without(ledger: Ledger, lost: Count, held: Count, entries: Count) -> Ledger:
        less = ledger + Ledger(dropped={FILTERED: lost.at_most(ledger.kept)})
        if is_run:
            return less.as_run(ledger.stored - entries, ledger.kept - ledger.unscheduled - held)
        return less.as_blend(ledger.stored - entries, ledger.kept - ledger.copied - held)

    if manifest.format_version < 3 and len(manifest.sources) > 1:  # its sources' ledgers are only estimates
        return without(split.ledger.flat(), *(sum(each.values(), none) for each in (dropped, scheduled, stored)))
    ledgers = split.ledger.by_source(len(manifest.sources))
    for source in dropped:
        ledgers[source] = without(
            ledgers[source], dropped[source], scheduled.get(source, none), stored.get(source, none)
        )
    return split.ledger.replace_sources(ledgers)


def _check(split: RowSplit, has_new_padding: bool, manifest: RowsManifest, *, is_run: bool) -> None:
    """Refuse rows on which a trainer would get no loss, or a wrong one."""
    target = manifest.rows.target
    if TARGETS[target].trains_on_padding and has_new_padding:
        raise VarprepError(f"{target} would train on the padding that replaces what is removed. {_REMEDY}")
    trained = split.rows.sums(split.pieces.trained)
    for phase in manifest.phases if is_run else ():
        idle = np.flatnonzero(trained[phase.rows.start : phase.rows.stop].reshape(-1, phase.batch_size).sum(1) == 0)
        if len(idle):
            step = phase.place_of(phase.first_row + int(idle[0]) * phase.batch_size)[0]
            raise VarprepError(
                f"a micro-batch of step {step:,} would have nothing to train, so its loss would be NaN. {_REMEDY}"
            )
    if not is_run and not trained.all():
        raise VarprepError(f"a row would have nothing to train, so its loss would be NaN. {_REMEDY}")
    can_be_empty = row_schema(manifest).pads and (manifest.rows.packed or manifest.example_kind.has_token_loss)
    if not can_be_empty and not split.counts.all():
        raise VarprepError(
            f"{target} can't train on a row of {manifest.example_kind.noun} that is all padding. {_REMEDY}"
        )


def _with_run(result: RunContents, before: RowSplit) -> RunContents:
    """With the run's epochs counted anew, and a line on the steps that changed."""
    manifest, train, run = result.manifest, result.train, result.manifest.run
    if train.ledger == before.ledger:
        return result
    phases = tuple(dataclasses.replace(phase, selection=_partial(phase.selection)) for phase in run.joined)
    origin = None if run.joined else manifest.phases[0].origin
    run = dataclasses.replace(run, joined=phases, selection=_partial(run.selection), origin=origin)
    if run.has_equal_epochs:
        is_full = (
            large.bincount(train.row_epochs, int(train.row_epochs.max()) + 1, train.counts)
            == train.ledger.kept.examples
        )
        epochs = train.ledger.stored.tokens / train.ledger.kept.tokens
        run = dataclasses.replace(run, epochs=epochs, full_epochs=int(np.count_nonzero(is_full)))
    result = result.with_run(run)
    if not len(changed := large.where(np.not_equal, train.counts, before.counts)):
        return result
    step = manifest.phase_of_row(int(changed[0])).place_of(int(changed[0]))[0]
    return result.with_message(
        f"changed {words.counted(len(changed), 'row')}, the first in step {step:,}; all others stay"
    )


def _partial(selection: Selection | None) -> Selection | None:
    return selection and dataclasses.replace(selection, is_whole=False)
