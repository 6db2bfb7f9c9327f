"""How pieces lie in a row. The model sees a piece as one sequence, and a pair as two, each with the prompt."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, run_sums, starts_of
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces


def aligned(lengths: Ints, multiple: Ints | int) -> Ints:
    """Each length, rounded up to a multiple."""
    return lengths if isinstance(multiple, int) and multiple == 1 else lengths + -lengths % multiple


def alignment(pieces: Pieces, manifest: Manifest) -> Ints | int:
    """The `--align` of each sequence of these pieces, or of all."""
    if manifest.rows and manifest.rows.aligns_differ:
        return np.repeat(pieces.align, 2 if manifest.packs_pairs else 1)
    return manifest.rows.align if manifest.rows else 1


def side_lengths(pairs: Pieces) -> Ints:
    """The tokens of each pair's chosen and rejected side, in two columns."""
    return np.stack([pairs.length - pairs.tail, pairs.prompt + pairs.tail], axis=1)


def answer_mask(pieces: Pieces, mask: Bools | None) -> Bools:
    """Which tokens of these pieces of preference data are trained: those that `mask` marks, after the prompt.

    Formats 1 and 2 stored no mask for such data, and so every token of it is marked.
    """
    lengths = np.stack([pieces.prompt, pieces.length - pieces.prompt], axis=1).ravel()
    trained: Bools = np.repeat(np.tile([False, True], len(pieces)), lengths)
    firsts = starts_of(pieces.length)  # nothing predicts the first token of a side
    trained[firsts[pieces.length > 0]] = False
    trained[(firsts + pieces.length - pieces.tail)[(pieces.prompt == 0) & (pieces.tail > 0)]] = False
    return trained if mask is None else trained & mask


def trained_by_side(pieces: Pieces, mask: Bools | None) -> Ints:
    """The trained tokens of each piece's first answer and of its rejected one, in two columns."""
    lengths = np.stack([pieces.length - pieces.tail, pieces.tail], axis=1).ravel()
    return run_sums(answer_mask(pieces, mask), lengths).reshape(-1, 2)


def room(pieces: Pieces, manifest: Manifest) -> Ints:
    """The positions of its row that each piece takes, with the padding that `--align` puts after it."""
    if not manifest.packs_pairs and (
        manifest.rows is None or (manifest.rows.align, manifest.rows.aligns_differ) == (1, False)
    ):
        return pieces.room

    def of(some: Pieces) -> Ints:
        lengths = side_lengths(some).ravel() if manifest.packs_pairs else some.room
        return np.asarray(aligned(lengths, alignment(some, manifest)).reshape(len(some), -1).sum(axis=1), np.int32)

    return large.compute(of, pieces) if len(pieces) else pieces.length


def longest_side(pieces: Pieces, manifest: Manifest, width: int) -> Ints | int:
    """The most tokens that one sequence of each piece may keep, if the piece is to fit in `width`.

    In a packed pair, a side gets half of the row, and whatever the other side leaves of its half.
    """
    if not (manifest.rows and manifest.packs_pairs):
        return width
    multiple = manifest.rows.align
    shorter = aligned(side_lengths(pieces).min(axis=1), multiple)
    return np.asarray(np.maximum(width - shorter, width // (2 * multiple) * multiple))
