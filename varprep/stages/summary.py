"""What the summaries of several stages share."""

import numpy as np

from varprep.base import words
from varprep.base.arrays import total
from varprep.data.contents import Contents, Split
from varprep.data.manifest import VALIDATION, Manifest, SplitFacts


def fullness(split: Split, facts: SplitFacts, manifest: Manifest) -> str:
    cells = total(split.cells) * manifest.row_sides
    return f"{words.percent(cells - facts.padding, cells)} full"


def leaked_examples(contents: Contents) -> int:
    """The validation examples whose ids are also in train."""
    validation = contents.splits.get(VALIDATION)
    return int(np.isin(validation.pieces.hash, contents.train.pieces.hash).sum()) if validation else 0
