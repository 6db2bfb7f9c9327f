"""Taking pieces out of rows. What is left of a row closes up, and every other row stays as it was."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import Bools, Ints
from varprep.curate.sorting import sorted_unique
from varprep.curate.stored import distinct_pieces
from varprep.data import history
from varprep.data.contents import Contents, Split, about
from varprep.data.ledger import FILTERED, Count, Ledger
from varprep.data.manifest import TRAIN, Manifest
from varprep.errors import VarprepError
from varprep.formats.targets import TARGETS, rendering_of
from varprep.options.curating import FilterOptions
from varprep.plan.rows import Rows
from varprep.stages import removing

_REMEDY = "Filter the examples instead, and plan again. `--after RUN@STEP` continues a run that has begun."


def withdraw(contents: Contents, kept: Mapping[str, Bools], options: FilterOptions, remedy: str) -> Contents:
    """`kept` has an entry for each piece of each split. `remedy` is for a split that would have none."""
    manifest, splits, removals = contents.manifest, {}, {}
    assert manifest.rows is not None
    for name, split in contents.splits.items():
        assert split.rows is not None
        if not split.stored(kept[name]).any():
            raise removing.emptied(options, name, split.ledger.kept.examples, remedy)
        removed = sorted_unique(distinct_pieces(split.pieces, large.where(np.logical_not, kept[name]))[0])
        removals[name] = [removing.Removed(FILTERED, removed)]
        splits[name] = _without(split, kept[name], removed, manifest, is_run=name == TRAIN and bool(manifest.run))
        change = Ledger(dropped={FILTERED: split.pieces.count(removed)} if len(removed) else {})
        contents = contents.noting(about(name, removing.summary(split, change)))
    contents = removing.write_rejects(contents, removals, options)
    if all(stays.all() for stays in kept.values()):
        contents = contents.warning("nothing was removed. `varprep find` gives a record's file and line.")
    result = contents.replace(splits=splits).declaring(rows=dataclasses.replace(manifest.rows, lower_bound=None))
    return _with_run(result, contents.train, options.where) if manifest.run else result


def _without(split: Split, kept: Bools, removed: Ints, manifest: Manifest, *, is_run: bool) -> Split:
    """A run keeps a row that has nothing left, as padding. Other splits lose it."""
    assert split.rows is not None
    if not len(removed):
        return split
    counts, places = split.rows.sums(kept), large.cumsum(kept, before=True)
    rows = large.arange(len(split)) if is_run else large.where(np.asarray, counts)
    pieces = split.pieces.take(large.where(np.asarray, kept))
    if manifest.run:
        gaps = sorted_unique(large.copy(large.take(split.pieces.packed_piece, removed)))
        pieces = pieces.replace(packed_piece=large.compute(lambda n: n - np.searchsorted(gaps, n), pieces.packed_piece))
    order = large.compute(lambda some: places[some[kept[some]]], split.rows.order)
    result = split.replace(
        pieces=pieces,
        rows=Rows(order, large.cumsum(large.take(counts, rows))),
        widths=large.take(split.cells, rows),
        epochs=None if split.epochs is None else large.take(split.epochs, rows),
        ledger=_ledger(split, kept, removed),
    )
    _check(result, bool(large.total(np.less, result.counts, large.take(split.counts, rows))), manifest, is_run=is_run)
    return result


def _ledger(split: Split, kept: Bools, removed: Ints) -> Ledger:
    assert split.rows is not None
    ledger, entries = split.ledger, large.compute(lambda some: some[~kept[some]], split.rows.order)
    dropped, scheduled = split.pieces.count(removed), split.pieces.count(distinct_pieces(split.pieces, entries)[0])
    repeated = ledger.repeated - (split.pieces.count(entries) - scheduled)
    unscheduled = ledger.unscheduled - (dropped - scheduled)
    # The ledger of a joined run has only the difference of these two.
    short = Count(max(0, -repeated.examples, -unscheduled.examples), max(0, -repeated.tokens, -unscheduled.tokens))
    ledger = dataclasses.replace(ledger, repeated=repeated + short, unscheduled=unscheduled + short)
    return ledger + Ledger(dropped={FILTERED: dropped})


def _check(split: Split, has_new_padding: bool, manifest: Manifest, *, is_run: bool) -> None:
    """Refuse rows on which a trainer would get no loss, or a wrong one."""
    assert split.rows is not None and manifest.rows is not None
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
    can_be_empty = rendering_of(manifest).pads and (manifest.rows.packed or not manifest.is_preference)
    if not can_be_empty and not split.counts.all():
        raise VarprepError(f"{target} can't train on a row of {manifest.examples.noun} that is all padding. {_REMEDY}")


def _with_run(result: Contents, before: Split, where: str) -> Contents:
    """With the run's epochs counted anew, and a line on the steps that changed."""
    manifest, train, run = result.manifest, result.train, result.manifest.run
    assert run is not None and train.epochs is not None
    if train.ledger == before.ledger:
        return result
    if run.joined:  # a history must not take these steps for the same ones before the filter
        phases = tuple(dataclasses.replace(p, origin=digests.of_values(p.origin, where)) for p in run.joined)
        run = dataclasses.replace(run, joined=phases)
    else:
        run = dataclasses.replace(run, epochs=train.ledger.stored.tokens / train.ledger.kept.tokens)
    if run.has_equal_epochs:
        is_full = large.bincount(train.epochs, int(train.epochs.max()) + 1, train.counts) == train.ledger.kept.examples
        run = dataclasses.replace(run, full_epochs=int(np.count_nonzero(is_full)))
    # The run no longer shows that it took the least-trained tokens.
    result = history.with_files(result.declaring(run=run, pools=()), {})
    if not len(changed := large.where(np.not_equal, train.counts, before.counts)):
        return result
    step = manifest.phase_of_row(int(changed[0])).place_of(int(changed[0]))[0]
    return result.noting(f"changed {words.counted(len(changed), 'row')}, the first in step {step:,}; all others stay")
