"""Hold out a validation split."""

import numpy as np

from varprep import words
from varprep.ledger import Ledger
from varprep.options.stages import SplitOptions
from varprep.plan.holdout import hold_out
from varprep.stages.joining import join
from varprep.store.contents import Contents, Split
from varprep.store.manifest import TRAIN, VALIDATION

_EXAMPLE_BITS = 44


def apply(contents: Contents, options: SplitOptions) -> Contents:
    train, pieces = contents.train, contents.train.pieces
    examples = (pieces.source.astype(np.int64) << _EXAMPLE_BITS) | pieces.example
    held = hold_out(pieces.hash, examples, options.validation, options.seed)
    moved = pieces.count(held)
    rest = train.replace(pieces=pieces.take(np.flatnonzero(~held)), ledger=train.ledger + Ledger(held_out=moved))
    validation = Split(pieces.take(np.flatnonzero(held)), train.tokens, Ledger(received=moved))
    line = (
        f"held out {words.counted(len(np.unique(examples[held])), 'example')} ({words.counted(moved.tokens, 'token')})"
    )
    if earlier := contents.splits.get(VALIDATION):
        validation = join([earlier, validation], contents.manifest)
        line += f", after the {len(earlier):,} that validation had"
    return contents.replace(splits={TRAIN: rest, VALIDATION: validation}).noting(f"{line}; train keeps {len(rest):,}")
