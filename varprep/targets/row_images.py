"""Which images the rows of a view hold, and where."""

from typing import NamedTuple

import numpy as np

from varprep.base.arrays import Ints, ends_of, span_indexes, starts_of
from varprep.model.pieces import Pieces
from varprep.targets.grid import Grid


class RowImages(NamedTuple):
    counts: Ints
    """How many each row has. The other fields have an entry for each image."""
    ids: Ints
    starts: Ints
    lengths: Ints


def row_images(pieces: Pieces, spans: tuple[Ints, Ints] | None, grid: Grid) -> RowImages:
    """`spans` are those of the pieces' tokens that lie in `grid`, or None if all do."""
    segments = pieces.segments
    images = np.flatnonzero(segments.image)
    places = starts_of(segments.length)[images]
    if spans is not None:
        starts, lengths = spans
        firsts = np.searchsorted(places, starts)
        counts = np.searchsorted(places, starts + lengths) - firsts
        held = span_indexes(firsts, counts)
        images, places = images[held], places[held] + np.repeat(starts_of(lengths) - starts, counts)
    sequences = np.searchsorted(ends_of(grid.lengths), places, side="right")
    cells = places + (grid.starts - starts_of(grid.lengths))[sequences]
    rows = np.searchsorted(ends_of(grid.widths), cells, side="right")
    counts = np.bincount(rows, minlength=len(grid.widths))
    return RowImages(counts, segments.image[images], cells - starts_of(grid.widths)[rows], segments.length[images])
