"""What makes two pieces the same example or the same record. `dedup` and `split` ask only here."""

import numpy as np
import pyarrow as pa

from varprep.base import arrow, hashes, large
from varprep.base.arrays import Ints
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.whole_examples import WholeExamples, identities
from varprep.model.pieces import Pieces


def record_numbers(pieces: Pieces) -> Ints:
    """A number that all examples of one record share, such as those that `--train-on each` makes of a chat."""
    return np.asarray(identities(pieces) - pieces.sibling)


def content_hashes(examples: WholeExamples, scanner: Scanner) -> Ints:
    """The hash of what each example holds now. Only those that were cut are read."""
    firsts = examples.firsts
    cut = large.where(np.not_equal, examples.lengths, firsts.full_length)
    if not len(cut):
        return firsts.hash
    found = large.copy(firsts.hash)
    large.put(found, cut, scanner.each("hashing", _hash_ids, np.uint64, examples, cut))
    return found


def _hash_ids(batch: ScannedTokens) -> Ints:
    return np.asarray(hashes.of_ids(batch.tokens.ids, batch.lengths) + batch.images)


def column_hashes(pieces: Pieces, name: str) -> Ints:
    """The hash of each piece's value in a kept column, or its own hash if it has none."""
    assert pieces.extras is not None
    texts = arrow.fresh(pieces.extras[name]).cast(pa.large_string())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1)
    lengths = np.diff(edges)
    found = hashes.of_spans(np.frombuffer(data or b"", np.uint8), edges[:-1], lengths)
    return np.where(arrow.numbers(texts.is_valid()) & (lengths > 0), found, pieces.hash)
