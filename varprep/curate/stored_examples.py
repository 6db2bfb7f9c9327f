"""A split's stored pieces as examples, each once, however many epochs store it."""

from collections.abc import Iterator

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.curate.whole_examples import WholeExamples
from varprep.model.contents import RowSplit, Split
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.plan.rows import Rows


@frozen
class StoredExamples:
    examples: WholeExamples
    first_entry: int
    order: Ints | None
    """For each entry of the stored order from `first_entry` on, its place in `examples.pieces`. None: the same."""


def stored_examples(split: Split, name: str, manifest: Manifest) -> Iterator[StoredExamples]:
    """Each phase of a run on its own, since two may cut an example differently."""
    if not isinstance(split, RowSplit):
        yield StoredExamples(WholeExamples.of(split.pieces, split.tokens), 0, None)
        return
    for rows in [phase.rows for phase in manifest.phases if name == TRAIN] or [range(len(split))]:
        entries = split.entries(rows.start, rows.stop)
        firsts, order = distinct_pieces(split.pieces, split.rows.order[entries])
        yield StoredExamples(WholeExamples.of(split.pieces.take(firsts), split.tokens), entries.start, order)


def distinct_pieces(pieces: Pieces, order: Ints) -> tuple[Ints, Ints]:
    """An index for each different piece that `order` lists, and the inverse index, as in `np.unique`.

    Rendered rows list a piece again for each epoch.
    """
    used = large.where(np.asarray, large.bincount(order, len(pieces)))
    columns = pieces.source, pieces.example, pieces.copy, pieces.window_start, pieces.offset, pieces.length
    keys = [large.take(key, used) for key in columns]
    by_key = large.argsort(*keys)
    groups = Rows(large.take(used, by_key), large.run_ends(*(large.take(key, by_key) for key in keys)))
    places = large.zeros(len(pieces))
    large.put(places, groups.order, large.repeat(large.arange(len(groups)), groups.counts))
    firsts = large.concatenate(some.order[some.ends - some.counts] for some in groups.chunks())
    return firsts, large.take(places, order)
