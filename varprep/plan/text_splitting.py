"""Where text is split that is longer than a row."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ends_of, ramps
from varprep.base.frozen import frozen


@frozen
class TextParts:
    """Part `i` is the `length[i]` tokens of example `parent[i]` from `position[i]` on."""

    parent: Ints
    position: Ints
    length: Ints


def split_long(lengths: Ints, width: int, chosen: Bools) -> TextParts:
    """Cut each chosen example into parts of at most `width` tokens. Every token is in exactly one part."""
    counts = np.where(chosen, -(-lengths.astype(np.int64) // width), 1)
    parent, position = np.repeat(np.arange(len(lengths)), counts), ramps(counts) * width
    last = ends_of(counts) - 1
    # A part of one token has nothing to train, so the last cut moves back.
    position[last[(counts > 1) & (lengths % width == 1)]] -= 1
    stop = np.roll(position, -1)
    stop[last] = lengths
    return TextParts(parent, position, stop - position)


def concatenate(lengths: Ints, width: int, *, may_end_early: bool) -> tuple[TextParts, Ints]:
    """Join all examples and cut at every `width` tokens. Also gives the number of parts up to each row's end.

    With `may_end_early`, the last full row gives up a token rather than leave a last row of one.
    """
    ends = large.cumsum(lengths)
    row_ends = large.compute(lambda row: np.minimum(row * width, ends[-1]), large.arange(-(-int(ends[-1]) // width), 1))
    if may_end_early and len(row_ends) > 1 and ends[-1] % width == 1:
        row_ends[-2] -= 1

    def parts_of(chunk: slice) -> tuple[Ints, Ints, Ints, Ints]:
        some, starts = ends[chunk], ends[chunk] - lengths[chunk]
        cuts = row_ends[slice(*np.searchsorted(row_ends, [starts[0], some[-1]], side="right"))]
        parent = np.searchsorted(some, cuts)
        inside = some[parent] != cuts
        stops = np.insert(some, parent[inside], cuts[inside])
        parents = np.insert(np.arange(len(some)), parent[inside], parent[inside])
        sizes = np.diff(stops, prepend=starts[0])
        return parents + chunk.start, stops - sizes - starts[parents], sizes, stops

    *parts, stops = large.concatenate_all(map(parts_of, large.chunks(len(lengths))))
    return TextParts(*parts), large.compute(lambda cuts: stops.searchsorted(np.asarray(cuts)) + 1, row_ends)
