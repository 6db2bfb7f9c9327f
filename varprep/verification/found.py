"""What is kept of the pieces that were read: a few numbers each, and no tokens."""

import dataclasses

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Bools, Ints
from varprep.base.frozen import frozen
from varprep.model.contents import PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.pieces import GrowingPieces, Pieces
from varprep.model.step_rows import phase_numbers
from varprep.verification.problems import Problem, earliest


@frozen
class Found:
    pieces: Pieces
    """For a piece of a split example, `start` is the byte at which its ids begin in its shard's `ids_file`."""
    rows: Ints
    """Counted through all splits, so that the lowest is the first on the disk."""
    ids: Ints
    masks: Ints
    """Like `ids`, a digest of what the shard holds: which tokens are trained, plus their weights and token columns."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Ints) -> "Found":
        return Found(self.pieces.take(chosen), self.rows[chosen], self.ids[chosen], self.masks[chosen])

    def problems(self, bad: Bools | Ints, check: str, fault: str) -> list[Problem]:
        """A problem with the first of the bad pieces, if there is one."""
        if (index := earliest(bad, self.rows)) is None:
            return []
        file, line = int(self.pieces.file[index]), int(self.pieces.line[index])
        return [Problem(check, fault, int(self.rows[index]), file=file, line=line)]


class GrowingFound:
    """The findings of one shard after another. Their large columns go to scratch files as they come."""

    def __init__(self) -> None:
        self._pieces, self._columns = GrowingPieces(), {name: large.Growing() for name in ("rows", "ids", "masks")}

    def append(self, found: Found) -> None:
        self._pieces.append(found.pieces)
        for name, column in self._columns.items():
            column.append(getattr(found, name))

    def finish(self) -> Found:
        return Found(self._pieces.finish(), *(column.finish() for column in self._columns.values()))


@frozen
class Visits:
    """For a run: each stored piece's number within an epoch, and a digest of all else about it."""

    pieces: Ints
    epochs: Ints
    rows: Ints
    digests: Ints


def as_one_epoch(found: Found, placed: PlacedPieces, manifest: Manifest) -> Found:
    """For a run whose epochs differ. What each epoch of each phase holds of an example counts as a copy of it.

    In a phase that was drawn by shares, the passes are the copies.
    """
    phases = phase_numbers(manifest, found.rows)
    is_drawn = np.array([bool(phase.selection and phase.selection.is_drawn) for phase in manifest.phases])
    epochs = np.where(is_drawn[phases], 0, np.repeat(placed.epochs, placed.counts))
    copies = hashes.of_columns(phases, epochs, found.pieces.copy) >> np.uint64(33)
    return dataclasses.replace(found, pieces=found.pieces.replace(copy=copies))
