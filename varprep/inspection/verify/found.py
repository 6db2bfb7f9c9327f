"""What is kept of the pieces that were read: a few numbers each, and no tokens."""

from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Bools, Ints
from varprep.data.pieces import Pieces, drain
from varprep.inspection.verify.problems import Problem, earliest


@dataclass(frozen=True)
class Found:
    pieces: Pieces
    """For a piece of a split example, `start` is the byte at which its ids begin in its shard's `kept_at`."""
    rows: Ints
    """Counted through all splits, so that the lowest is the first on the disk."""
    ids: Ints
    masks: Ints
    """Like `ids`, a digest of what the shard holds: which tokens are trained, plus their weights and token columns."""

    @classmethod
    def join(cls, parts: list["Found"]) -> "Found":
        """It empties `parts`."""
        columns = [np.concatenate([getattr(part, name) for part in parts]) for name in ("rows", "ids", "masks")]
        return cls(Pieces.join(part.pieces for part in drain(parts)), *columns)

    def take(self, chosen: Ints) -> "Found":
        return Found(self.pieces.take(chosen), self.rows[chosen], self.ids[chosen], self.masks[chosen])

    def problems(self, bad: Bools | Ints, check: str, fault: str) -> list[Problem]:
        """A problem with the first of the bad pieces, if there is one."""
        if (index := earliest(bad, self.rows)) is None:
            return []
        file, line = int(self.pieces.file[index]), int(self.pieces.line[index])
        return [Problem(check, fault, int(self.rows[index]), file=file, line=line)]
