"""Hold out a validation split."""

import numpy as np

from varprep.base import words
from varprep.data.contents import Contents, Split
from varprep.data.ledger import Ledger
from varprep.data.manifest import TRAIN, VALIDATION
from varprep.options.stages import SplitOptions
from varprep.plan.holdout import earliest_copies, hold_out
from varprep.plan.siblings import split_keys
from varprep.runtime.resources import Resources
from varprep.stages.joining import join

_EXAMPLE_BITS = 44


def apply(contents: Contents, options: SplitOptions, resources: Resources) -> Contents:
    train, pieces = contents.train, contents.train.pieces
    examples = (pieces.source.astype(np.int64) << _EXAMPLE_BITS) | pieces.example
    leaves = hold_out(split_keys(pieces.hash, examples, pieces.sibling), examples, options.validation, options.seed)
    leaving = np.flatnonzero(leaves)
    # What a blend repeated leaves train with its example, but would weigh on the validation loss once for each copy.
    is_first = earliest_copies(examples[leaving], pieces.copy[leaving])
    held, repeats = leaving[is_first], pieces.count(leaving[~is_first])
    moved = pieces.count(held)
    rest = train.replace(
        pieces=pieces.take(np.flatnonzero(~leaves)), ledger=train.ledger + Ledger(held_out=moved, unused=repeats)
    )
    validation = Split(pieces.take(held), train.tokens, Ledger(received=moved))
    line = (
        f"held out {words.counted(len(np.unique(examples[held])), 'example')} ({words.counted(moved.tokens, 'token')})"
    )
    if earlier := contents.splits.get(VALIDATION):
        validation = join([earlier, validation], contents.manifest)
        line += f", after the {len(earlier):,} that validation had"
    if repeats:
        line += f"; left out the blend's {words.counted(repeats.examples, 'repeat')} of them"
    return contents.replace(splits={TRAIN: rest, VALIDATION: validation}).noting(f"{line}; train keeps {len(rest):,}")
