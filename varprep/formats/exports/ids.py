"""What the formats that hold bare ids share."""

import numpy as np

from varprep.base.arrays import Bools, Ints
from varprep.data.contents import Split
from varprep.data.manifest import Manifest
from varprep.data.pieces import Pieces


def id_bytes(manifest: Manifest) -> int:
    """2 where the largest id, added tokens included, fits in 16 bits, and otherwise 4."""
    return 2 if manifest.tokenizer.vocab_size <= 2**16 else 4


def packed_ids(ids: Ints, manifest: Manifest) -> Ints:
    """Little-endian. No id reaches 2**31, so a reader may take 4 bytes as signed or not."""
    return np.ascontiguousarray(ids, f"<u{id_bytes(manifest)}")


def row_tokens(split: Split) -> Ints:
    """The tokens in each row, without its padding."""
    return split.pieces.length if split.rows is None else split.rows.sums(split.pieces.length)


def row_bytes(split: Split, manifest: Manifest) -> Ints:
    return row_tokens(split).astype(np.int64) * id_bytes(manifest)


def continues(pieces: Pieces) -> Bools:
    """Which pieces go on where the one before them ends, in the same example."""
    follows = pieces.offset[1:] == (pieces.offset + pieces.length - pieces.head)[:-1]
    for column in (pieces.example, pieces.source, pieces.copy):
        follows &= column[1:] == column[:-1]
    return np.append(False, follows)
