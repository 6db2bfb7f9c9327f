"""How far a run was trained, in a form that tells whether another dataset begins with the same steps.

A checkpoint keeps the number of the pieces so far, the sum of their hashes, and the smallest of those hashes. Equal
numbers and sums mean the same steps, whatever the layout and whatever follows. With fewer pieces, the smallest hashes
show whether the rest are still in their rows, as they are after `filter` has withdrawn some.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError
from varprep.model.contents import Split
from varprep.store.reader import Reader

_SAMPLE = 1024  # hashes
_HASH = np.dtype("<u8")


@dataclass(frozen=True)
class _Summary:
    """Of the pieces in a split's first `rows` rows."""

    rows: int = 0
    pieces: int = 0
    checksum: int = 0
    sample: Ints = field(default_factory=lambda: np.zeros(0, _HASH))

    @classmethod
    def of_state(cls, state: Mapping[str, Any]) -> "_Summary":
        sample = np.frombuffer(base64.b64decode(state["sample"]), _HASH)
        return cls(state["row"], state["pieces"], int(state["checksum"], 16), sample)

    def as_state(self) -> dict[str, Any]:
        sample = base64.b64encode(self.sample.astype(_HASH).tobytes()).decode()
        return {"row": self.rows, "pieces": self.pieces, "checksum": f"{self.checksum:016x}", "sample": sample}

    def adding(self, hashes: Ints, rows: int) -> "_Summary":
        checksum = (self.checksum + int(hashes.sum(dtype=np.uint64))) % 2**64
        return _Summary(rows, self.pieces + len(hashes), checksum, np.union1d(self.sample, hashes)[:_SAMPLE])

    def is_within(self, other: "_Summary") -> bool:
        """Whether these are the other's pieces, or what is left of them."""
        if self.pieces >= other.pieces:
            return (self.pieces, self.checksum) == (other.pieces, other.checksum)
        comparable = self.sample if len(other.sample) < _SAMPLE else self.sample[self.sample <= other.sample[-1]]
        return bool(np.isin(comparable, other.sample).all())


def _hashes(part: Split) -> Ints:
    """A hash of each piece with its row. Checkpoints hold these, so the function must stay as it is."""
    pieces, hashes = part.pieces, np.zeros(len(part.pieces), np.uint64)
    for column in (pieces.hash, part.entry_rows, pieces.offset, pieces.length, pieces.trained):
        hashes = (hashes + column.astype(np.uint64)) * np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> np.uint64(31)
    return hashes


class Progress:
    """Makes the states that checkpoints keep, and tells whether training may go on from one."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._summary = reader, _Summary()
        shards = reader._manifest.splits[reader._split].shards
        self._files = digests.of_values([shard.provenance.checksum for shard in shards]) if shards else ""

    def state(self, row: int) -> dict[str, Any]:
        """After the rows before this one. It reads only the provenance that is new since the last call."""
        return {"dataset": self._files, "step": self._step_of(row), **self._up_to(row).as_state()}

    def resume(self, state: Mapping[str, Any]) -> None:
        """Raise `UsageError` unless this dataset begins with the rows that `state` was saved after."""
        if "sample" not in state:  # varprep 0.2 kept only a fingerprint
            is_same = state["dataset"] == self._reader._manifest.fingerprint
        elif self._files and state["dataset"] == self._files:
            self._summary, is_same = _Summary.of_state(state), True
        else:
            is_same = state["row"] <= len(self._reader) and self._up_to(state["row"]).is_within(
                _Summary.of_state(state)
            )
        if not is_same or self._step_of(state["row"]) != state["step"]:
            raise self.refusal(state["step"])

    def refusal(self, step: int) -> UsageError:
        name = self._reader._store.name
        if not (self._reader.steps and step):
            return UsageError(
                f"this checkpoint was trained on other rows than those of {name}. Resume it on the dataset that it was "
                "trained on, or load its weights and start anew."
            )
        return UsageError(
            f"{name} doesn't begin with the {words.counted(step, 'step')} that this checkpoint has taken, so resuming "
            "would train some data twice and some never. Resume on OLD, the run that it was trained on (build that "
            f"again if it was replaced). Or plan the rest with `varprep repeat-epochs ROWS --after OLD@{step} ...`, "
            f"and resume on what `varprep join OLD@{step} REST` makes."
        )

    def _step_of(self, row: int) -> int:
        """Where no steps were planned it is 0, since their numbers depend on the ranks and the batch size."""
        return self._reader._manifest.phase_of_row(row).place_of(row)[0] if self._reader.steps else 0

    def _up_to(self, row: int) -> _Summary:
        summary = self._summary if self._summary.rows <= row else _Summary()
        if summary.rows < row:
            for part in self._reader._plan(summary.rows, row):
                summary = summary.adding(_hashes(part), row)
        self._summary = summary
        return summary
