"""What the formats that hold unpadded token ids share."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, starts_of
from varprep.model.contents import Batch, Split
from varprep.model.manifest import Manifest


def id_bytes(manifest: Manifest) -> int:
    """2 where the largest id, added tokens included, fits in 16 bits, and otherwise 4."""
    return 2 if manifest.tokenizer.vocab_size <= 2**16 else 4


def stored_ids(batch: Batch, manifest: Manifest) -> Ints:
    """Little-endian. No id reaches 2**31, so a reader may take 4 bytes as signed or not."""
    return np.ascontiguousarray(batch.ids, f"<u{id_bytes(manifest)}")


def trained(batch: Batch) -> Bools:
    """Which tokens are trained. A piece's first never is: the token before it belongs to another piece."""
    mask = np.ones(len(batch.ids), bool) if batch.mask is None else batch.mask.copy()
    mask[starts_of(batch.pieces.length)] = False
    return mask


def row_tokens(split: Split) -> Ints:
    """The tokens in each row, without its padding."""
    return split.pieces.length if split.rows is None else split.rows.sums(split.pieces.length)


def row_bytes(split: Split, manifest: Manifest) -> Ints:
    return large.compute(lambda some: some.astype(np.int64) * id_bytes(manifest), row_tokens(split))
