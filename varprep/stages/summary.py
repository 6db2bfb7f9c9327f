"""What the summaries of several stages share."""

import numpy as np

from varprep import words
from varprep.arrays import total
from varprep.store.contents import Contents, Split
from varprep.store.manifest import TRAIN, VALIDATION, Manifest, SplitFacts


def about(split: str, line: str) -> str:
    return line if split == TRAIN else f"{split}: {line}"


def fullness(split: Split, facts: SplitFacts, manifest: Manifest) -> str:
    cells = total(split.cells) * manifest.sides
    return f"{words.percent(cells - facts.padding, cells)} full"


def leaked_examples(contents: Contents) -> int:
    """The validation examples whose ids are also in train."""
    validation = contents.splits.get(VALIDATION)
    return int(np.isin(validation.pieces.hash, contents.train.pieces.hash).sum()) if validation else 0
