"""A split's stored pieces as examples, each once, however many epochs store it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints
from varprep.curate.examples import Examples, identities, is_new
from varprep.data.contents import Split
from varprep.data.manifest import TRAIN, Manifest
from varprep.data.pieces import Pieces


@dataclass(frozen=True)
class Stored:
    examples: Examples
    first_entry: int
    order: Ints | None
    """For each entry of the stored order from `first_entry` on, its place in `examples.pieces`. None: the same."""


def stored_examples(split: Split, name: str, manifest: Manifest) -> Iterator[Stored]:
    """Each phase of a run on its own, since two may cut an example differently."""
    if split.rows is None:
        yield Stored(Examples.of(split.pieces, split.tokens), 0, None)
        return
    for rows in [phase.rows for phase in manifest.phases if name == TRAIN] or [range(len(split))]:
        entries = split.entries(rows.start, rows.stop)
        firsts, order = distinct_pieces(split.pieces, split.rows.order[entries])
        yield Stored(Examples.of(split.pieces.take(firsts), split.tokens), entries.start, order)


def distinct_pieces(pieces: Pieces, order: Ints) -> tuple[Ints, Ints]:
    """An index for each different piece that `order` lists, and `order` as places among those.

    Rendered rows list a piece again for each epoch.
    """
    used = np.flatnonzero(np.bincount(order, minlength=len(pieces)))
    keys = [column[used] for column in (pieces.length, pieces.offset, pieces.copy, identities(pieces))]
    by_key = np.lexsort(keys)
    new = np.any([is_new(key[by_key]) for key in keys], axis=0)
    places = np.empty(len(pieces), np.int64)
    places[used[by_key]] = np.cumsum(new) - 1
    return used[by_key[new]], places[order]
