"""The manifest's figures, taken from the plan."""

import dataclasses

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, total
from varprep.model import row_costs
from varprep.model.contents import Contents, RowSplit, Split
from varprep.model.ledger import Count
from varprep.model.manifest import Manifest, SplitFacts
from varprep.options.job import RENDERED
from varprep.targets import TARGETS


def describe(contents: Contents) -> Manifest:
    """The manifest with every split's counts brought up to date, and with no files yet."""
    manifest = contents.manifest
    if manifest.rows:
        most = max(int(split.counts.max()) for split in contents.splits.values() if len(split))
        manifest = manifest.with_rows(dataclasses.replace(manifest.rows, most_pieces=most))
    tokens = source_tokens(contents.train, len(manifest.sources)).tolist()
    return dataclasses.replace(
        manifest,
        splits={name: split_facts(split, manifest) for name, split in contents.splits.items()},
        sources=tuple(dataclasses.replace(s, tokens=count) for s, count in zip(manifest.sources, tokens, strict=True)),
        other_files=(),
        compression=None,
        layout=RENDERED,
        token_files=(),
        images=manifest.images if any(split.pieces.has_images for split in contents.splits.values()) else None,
        image_files=(),
        unscheduled=(),
    )


def source_tokens(split: Split, sources: int) -> Ints:
    """The tokens that a split stores from each source."""
    pieces = split.pieces
    if sources == 1:
        return np.array([split.stored_total(pieces.length)])
    return large.bincount(split.stored(pieces.source), sources, split.stored(pieces.length))


def split_facts(split: Split, manifest: Manifest) -> SplitFacts:
    stored = Count(
        len(split.rows.order if isinstance(split, RowSplit) else split.pieces), split.stored_total(split.pieces.length)
    )
    if stored != split.ledger.stored:
        raise AssertionError(f"the plan holds {stored}, and the ledger says {split.ledger.stored}")
    trained, padding = split.stored_total(split.pieces.trained), 0
    if manifest.rows and not TARGETS[manifest.rows.target].packs_for_itself:
        padding = manifest.row_sides * total(split.cells) - split.stored_total(
            row_costs.filled_cells(split.pieces, manifest)
        )
        if TARGETS[manifest.rows.target].trains_on_padding:  # such a trainer knows no boundaries either
            trained = len(split) * manifest.rows.seq_len
    ledger = split.ledger.flat() if len(manifest.sources) == 1 else split.ledger
    return SplitFacts(len(split), stored.examples, stored.tokens, trained, padding, ledger)
