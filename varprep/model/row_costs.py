"""How much of a row a piece takes."""

import numpy as np

from varprep.base.arrays import Ints, aligned
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces


def alignment(pieces: Pieces, manifest: Manifest) -> Ints | int:
    """The `--align` of each sequence of these pieces, or of all."""
    if manifest.rows and manifest.rows.aligns_differ:
        return np.repeat(pieces.align, len(manifest.examples.sides))
    return manifest.rows.align if manifest.rows else 1


def required_width(pieces: Pieces, manifest: Manifest) -> Ints:
    """The positions that each piece takes in the manifest's rows, with the padding that `--align` puts after it.

    A packed row holds all of a piece's sequences. A padded one has its full width for each.
    """
    rows = manifest.rows
    has_gaps = rows is not None and (rows.align > 1 or rows.aligns_differ)
    if not (has_gaps or manifest.sides_in_row > 1) or not len(pieces):
        return pieces.longest_sequence

    def of(some: Pieces) -> Ints:
        sequences, reduce = some.sequences, np.add if manifest.sides_in_row > 1 else np.maximum
        return np.asarray(sequences.by_example(aligned(sequences.lengths, alignment(some, manifest)), reduce), np.int32)

    return pieces.compute(of)
