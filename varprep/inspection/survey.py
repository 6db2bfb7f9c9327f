"""The figures of a split that its manifest lacks, added up a shard at a time."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.frozen import frozen
from varprep.inspection import usage
from varprep.inspection.lengths import Lengths
from varprep.inspection.opened import Opened
from varprep.model import row_costs
from varprep.model.contents import Split
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.segments import Segments
from varprep.model.step_rows import phases_within, steps_within
from varprep.targets import TARGETS


@frozen
class Survey:
    lengths: Lengths
    """The lengths of the stored pieces."""
    examples: Lengths
    """Of the examples before they were cut or split. Each copy in a blend counts, and each epoch does not."""
    cells: int
    first_epoch_rows: int
    step_widths: Counter[int]
    source_trained: Ints
    phase_tokens: Ints
    """The number of tokens, by phase and source."""
    shared_tokens: int
    """Those that `--share-prefixes` has saved."""
    images: int
    """Each counts as often as it is stored in an example or a row."""
    image_tokens: int
    image_ids: Ints
    """Of the distinct images, rising."""
    imbalance: NDArray[np.float64]
    """How uneven the ranks' work is in each step, if there are several ranks."""


_SUMS = [field.name for field in dataclasses.fields(Survey) if field.name not in ("image_ids", "imbalance")]


def survey(opened: Opened, split: str) -> Survey:
    manifest = opened.manifest if split == TRAIN else opened.manifest.without_run()
    whole, imbalance, undecided = None, large.Growing(), [large.Growing() for _ in range(4)]
    image_ids = large.Growing()
    for part, columns in opened.map(split, functools.partial(_of_part, manifest)):
        sums: dict[str, Any] = {name: getattr(whole, name) + getattr(part, name) for name in _SUMS} if whole else {}
        whole = dataclasses.replace(part, **sums)
        imbalance.append(part.imbalance)
        image_ids.append(part.image_ids)
        for growing, column in zip(undecided, columns, strict=True):
            growing.append(column)
    assert whole is not None
    *identity, lengths = (growing.finish() for growing in undecided)
    order = large.argsort(*identity)
    lasts = large.compute(lambda ends: order[ends - 1], large.run_ends(*(large.take(key, order) for key in identity)))
    examples = sum((Lengths.of(lengths[some]) for (some,) in large.each(lasts)), whole.examples)
    distinct = large.unique(image_ids.finish()) if whole.images else whole.image_ids
    return dataclasses.replace(whole, examples=examples, image_ids=distinct, imbalance=imbalance.finish())


def _of_part(manifest: Manifest, part: Split) -> tuple[Survey, list[Ints]]:
    """Also gives the identity and the length of each piece that may share its example with another."""
    pieces, run, sources = part.pieces, manifest.run, len(manifest.sources)
    # Provenance has no uncut length for a pair's sides.
    lengths = (
        pieces.longest_sequence if manifest.rows is None or len(manifest.example_kind.sides) > 1 else pieces.full_length
    )
    is_alone, counts = pieces.length == pieces.full_length, np.ones(len(pieces), bool)
    if run and not run.has_equal_epochs:
        is_alone[:] = False
    elif run:
        counts = np.repeat(part.row_epochs == 0, part.counts)
    copy = pieces.copy if run is None or run.has_equal_epochs else np.zeros_like(pieces.copy)
    undecided = [column[counts & ~is_alone] for column in (pieces.source, copy, pieces.example, lengths)]

    trained = pieces.trained
    if manifest.rows and TARGETS[manifest.rows.target].trains_on_padding:
        trained = pieces.length.copy()
        trained[starts_of(part.counts)[part.counts > 0]] -= 1  # such a trainer knows no boundaries but the row's
    phase_tokens = np.zeros((len(manifest.phases), sources), np.int64)
    for number, _, rows in phases_within(manifest, part.first_row, len(part)):
        held = part.entries(rows.start, rows.stop)
        phase_tokens[number] = np.bincount(pieces.source[held], pieces.length[held], sources)
    widths = Lengths.of(part.cells[steps_within(manifest, part.first_row, len(part))[1]]) if run else None
    segments = pieces.listed_segments() if manifest.images else Segments.whole(np.zeros(0, np.int64))
    is_image = segments.image != 0
    found = Survey(
        Lengths.of(pieces.longest_sequence),
        Lengths.of(lengths[counts & is_alone]),
        total(part.cells),
        total(part.row_epochs == 0),
        Counter(dict(zip(widths.values.tolist(), widths.counts.tolist(), strict=True)) if widths else {}),
        np.bincount(pieces.source, trained, sources).astype(np.int64),
        phase_tokens,
        total(pieces.sequence_tokens - row_costs.filled_cells(pieces, manifest)) if manifest.has_trees else 0,
        total(is_image),
        total(segments.length[is_image]),
        np.unique(segments.image[is_image]),
        usage.imbalance(part, manifest) if any(phase.world_size > 1 for phase in manifest.phases) else np.zeros(0),
    )
    return found, undecided
