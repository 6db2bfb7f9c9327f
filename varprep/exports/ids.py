"""What the formats that hold unpadded token ids share."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.model.contents import Batch, Split
from varprep.model.manifest import Manifest


def id_bytes(manifest: Manifest) -> int:
    """2 where the largest id, added tokens included, fits in 16 bits, and otherwise 4."""
    return 2 if manifest.tokenizer.vocab_size <= 2**16 else 4


def stored_ids(batch: Batch, manifest: Manifest) -> Ints:
    """Little-endian. No id reaches 2**31, so a reader may take 4 bytes as signed or not."""
    return np.ascontiguousarray(batch.ids, f"<u{id_bytes(manifest)}")


def row_tokens(split: Split) -> Ints:
    """The tokens in each row, without its padding."""
    return split.row_sums(split.pieces.length)


def row_bytes(split: Split, manifest: Manifest) -> Ints:
    return large.compute(lambda some: some.astype(np.int64) * id_bytes(manifest), row_tokens(split))
