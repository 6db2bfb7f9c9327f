"""The phases of a joined run that repeat what they should have left."""

from collections.abc import Iterator, Sequence

import numpy as np

from varprep.model.contents import RowContents
from varprep.model.grouping import is_among
from varprep.model.manifest import Phase, Source
from varprep.model.passes import passes_of


def unplanned_phases(joined: RowContents) -> Iterator[tuple[Phase, Source]]:
    """Each phase that was not planned after those before it, and repeats a source's tokens while others wait."""
    manifest, train = joined.manifest, joined.train
    doubtful = [phase for number, phase in enumerate(manifest.phases) if not _follows(phase, manifest.phases[:number])]
    if not doubtful:
        return
    uneven = [number for number, passes in enumerate(passes_of(joined, with_skipped=True)) if passes.is_uneven]
    for phase in doubtful if uneven else ():
        entries = train.entries(phase.rows.start, phase.rows.stop)
        own, before = train.rows.order[entries], train.rows.order[: entries.start]
        light = train.pieces.only("hash", "source")
        taken = light.take(own)
        sources = np.intersect1d(np.unique(taken.source[is_among(taken.hash, light.take(before).hash)]), uneven)
        if len(sources):
            yield phase, manifest.sources[sources[0]]


def _follows(phase: Phase, earlier: Sequence[Phase]) -> bool:
    """Whether every earlier phase is of its own run, or was in its history."""

    def is_counted(other: Phase) -> bool:
        steps = range(other.origin_step, other.origin_step + other.steps)
        reached = steps.start
        for start, stop in sorted((start, stop) for origin, start, stop in phase.after if origin == other.origin):
            reached = max(reached, stop) if start <= reached else reached
        return other.origin == phase.origin or reached >= steps.stop

    return all(map(is_counted, earlier))
