"""How much of a row a piece takes."""

from collections.abc import Callable

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, round_up, run_sums, starts_of
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.model.sequences import Sequences
from varprep.plan.rows import Rows

IMAGE_TOKEN_COST = 2**15
"""An image's patches are about in proportion to its tokens. Those of one token take the encoder about as long as a
token takes the language model, which is 12 times its hidden size in the units of squared length."""


def alignment(pieces: Pieces, manifest: Manifest) -> Ints | int:
    """The `--align` of each sequence of these pieces, or of all."""
    if manifest.rows and manifest.rows.aligns_differ:
        return np.repeat(pieces.align, len(manifest.example_kind.sides))
    return manifest.rows.align if manifest.rows else 1


def required_width(pieces: Pieces, manifest: Manifest) -> Ints:
    """The positions that each piece takes in the manifest's rows, with the padding that `--align` puts after it.

    A packed row holds all of a piece's sequences. A padded one has its full width for each. In a tree it
    takes that many if it comes first.
    """
    if manifest.has_trees and manifest.sides_in_row > 1:
        return large.compute(lambda length, prompt: length + (prompt > 0), pieces.length, pieces.prompt)
    rows = manifest.rows
    has_gaps = rows is not None and (rows.align > 1 or rows.aligns_differ)
    if not (has_gaps or manifest.sides_in_row > 1) or not len(pieces):
        return pieces.longest_sequence

    def of(some: Pieces) -> Ints:
        sequences, reduce = some.sequences, np.add if manifest.sides_in_row > 1 else np.maximum
        return np.asarray(
            sequences.by_example(round_up(sequences.lengths, alignment(some, manifest)), reduce), np.int32
        )

    return pieces.compute(of)


def filled_cells(pieces: Pieces, manifest: Manifest) -> Ints:
    """The cells that hold each piece's tokens, where it stands in its row."""
    if not manifest.has_trees:
        return pieces.sequence_tokens
    return large.compute(np.subtract, required_width(pieces, manifest), pieces.shared)


def tree_sequences(pieces: Pieces) -> Sequences:
    """The sequences of these pieces as trees hold them.

    A pair's second side repeats the prompt's last token, since a label must come right after the cell that predicts it.
    """
    sequences = pieces.sequences
    shared = np.maximum(sequences.shared - 1, 0)
    shared[starts_of(sequences.counts)] = pieces.shared
    return Sequences(sequences.counts, shared, sequences.lengths - shared)


def costs_with_images(pieces: Pieces, widths: Ints) -> Callable[[Rows], Ints]:
    """Gives the cost of each of a few rows: its attention, and the image encoder's work on its patches."""
    image_tokens = pieces.image_tokens

    def costs(rows: Rows) -> Ints:
        each = widths[rows.order].astype(np.int64) ** 2 + IMAGE_TOKEN_COST * image_tokens[rows.order]
        return run_sums(each, rows.counts)

    return costs


def tree_attention(pieces: Pieces) -> Ints:
    """Each piece's attention cost in a tree: the square of a sequence's length, less that of what it shares."""
    sequences = tree_sequences(pieces)
    return sequences.by_example(sequences.lengths.astype(np.int64) ** 2 - sequences.shared.astype(np.int64) ** 2)
