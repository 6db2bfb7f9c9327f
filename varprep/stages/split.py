"""Hold out a validation split."""

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Bools, Ints
from varprep.errors import VarprepError
from varprep.model.contents import Contents, Split
from varprep.model.history import held_out_before, trained_before
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION
from varprep.options.stages import SplitOptions
from varprep.plan.holdout import earliest_copies, hold_out
from varprep.plan.siblings import split_keys
from varprep.runtime.resources import Resources
from varprep.transforms.merging import join
from varprep.transforms.planner import continuing

_EXAMPLE_BITS = 44


def apply(contents: Contents, options: SplitOptions, resources: Resources) -> Contents:
    train, pieces = contents.train, contents.train.pieces
    examples = large.compute(lambda some: (some.source.astype(np.int64) << _EXAMPLE_BITS) | some.example, pieces)
    keys = split_keys(pieces.hash, examples, pieces.sibling)
    earlier_remarks = len(contents.remarks)
    contents = continuing.add_history(contents, options.after, resources)
    if contents.manifest.history:
        contents, leaves = _after(contents, keys, examples, options)
    else:
        leaves = hold_out(keys, examples, options.validation, options.seed)
    leaving = large.where(np.asarray, leaves)
    # What a blend repeated leaves train with its example, but would weigh on the validation loss once for each copy.
    is_first = earliest_copies(large.take(examples, leaving), large.take(pieces.copy, leaving))
    held = large.compute(np.extract, is_first, leaving)
    moved, each = pieces.count(held), pieces.counts(held)
    repeats = pieces.counts(large.compute(lambda first, index: index[~first], is_first, leaving))
    change = Ledger.of_counts(each, lambda count: Ledger(held_out=count))
    change += Ledger.of_counts(repeats, lambda count: Ledger(unused=count))
    rest = train.replace(pieces=pieces.take(large.where(np.logical_not, leaves)), ledger=train.ledger + change)
    validation = Split(pieces.take(held), train.tokens, Ledger.of_counts(each, lambda count: Ledger(received=count)))
    count = len(large.unique(large.take(examples, held)))
    line = f"held out {words.counted(count, 'example')} ({words.counted(moved.tokens, 'token')}) for validation"
    if earlier := contents.splits.get(VALIDATION):
        validation = join([earlier, validation], contents.manifest)
        line += f", besides the {len(earlier):,} that it had"
    if repeats:
        line += f"; left out the blend's {words.counted(len(leaving) - len(held), 'repeat')} of them"
    return contents.replace(splits={TRAIN: rest, VALIDATION: validation}).noting(
        f"{line}; train keeps {len(rest):,}", at=earlier_remarks
    )


def _after(contents: Contents, keys: Ints, examples: Ints, options: SplitOptions) -> tuple[Contents, Bools]:
    """Choose the pieces to hold out, given what earlier runs trained and held out."""
    hashes, trained = contents.train.pieces.hash, trained_before(contents).key
    was_held, was_trained = large.isin(hashes, held_out_before(contents)), large.isin(hashes, trained)
    leaves = hold_out(keys, examples, options.validation, options.seed, (was_held, was_trained))
    after = continuing.described(contents.manifest)
    if not leaves.any():
        raise VarprepError(f"{after}, no untrained example is left to hold out. Add data, or drop `split`.")
    if leaves.all():
        raise VarprepError(f"{after}, every example is one that was held out. Add data to train on.")
    kept = len(
        large.unique(large.compute(lambda some, *marks: some[np.logical_and(*marks)], examples, leaves, was_held))
    )
    contents = contents.noting(f"{after}: {words.counted(kept, 'validation example')} stay held out")
    held = len(large.unique(large.compute(np.extract, leaves, examples)))
    if held < options.validation and large.compute(np.logical_or, leaves, was_trained).all():
        contents = contents.warning(f"only {words.counted(held, 'example')} can be held out. The others were trained.")
    return contents, leaves
