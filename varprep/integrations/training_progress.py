"""How far a run was trained, in a form that tells whether another dataset begins with the same steps.

A checkpoint keeps the number of the pieces so far, the sum of their hashes, and the smallest of those hashes. Equal
numbers and sums mean the same steps, whatever the layout and whatever follows. With fewer pieces, the smallest hashes
show whether the rest are still in their rows, as they are after `filter` has withdrawn some. Loss weights are not in
the plan, so they have a checksum of their own.
"""

import base64
import dataclasses
import shlex
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from varprep.base import digests, words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.model.contents import Split
from varprep.store.reader import Reader
from varprep.targets.extra_columns import LOSS_WEIGHTS

_SAMPLE = 1024  # hashes
_HASH = np.dtype("<u8")
_WEIGHT_ROWS = 16  # rows whose weights are held at a time


@frozen
class _PieceSummary:
    """Of the pieces in a split's first `rows` rows."""

    rows: int = 0
    pieces: int = 0
    checksum: int = 0
    sample: Ints = dataclasses.field(default_factory=lambda: np.zeros(0, _HASH))
    weights: int = 0
    """The CRC of the loss weights. 0 without any."""

    @classmethod
    def of_state(cls, state: Mapping[str, Any]) -> "_PieceSummary":
        sample = np.frombuffer(base64.b64decode(state["sample"]), _HASH)
        return cls(state["row"], state["pieces"], int(state["checksum"], 16), sample, state.get("weights", 0))

    def as_state(self) -> dict[str, Any]:
        sample = base64.b64encode(self.sample.astype(_HASH).tobytes()).decode()
        pieces = {"pieces": self.pieces, "checksum": f"{self.checksum:016x}", "sample": sample}
        return {"row": self.rows, **pieces, "weights": self.weights}

    def with_pieces(self, hashes: Ints) -> "_PieceSummary":
        checksum = (self.checksum + int(hashes.sum(dtype=np.uint64))) % 2**64
        sample = np.union1d(self.sample, hashes)[:_SAMPLE]
        return dataclasses.replace(self, pieces=self.pieces + len(hashes), checksum=checksum, sample=sample)

    def is_within(self, other: "_PieceSummary") -> bool:
        """Whether these are the other's pieces, or what is left of them."""
        if self.pieces >= other.pieces:
            return (self.pieces, self.checksum) == (other.pieces, other.checksum)
        comparable = self.sample if len(other.sample) < _SAMPLE else self.sample[self.sample <= other.sample[-1]]
        return bool(np.isin(comparable, other.sample).all())

    def has_weights_of(self, other: "_PieceSummary") -> bool:
        """A withdrawal changes the checksum, so after one it only counts whether there are weights."""
        return (
            self.weights == other.weights if self.pieces == other.pieces else bool(self.weights) == bool(other.weights)
        )


def _hashes(part: Split) -> Ints:
    """A hash of each piece with its row. Checkpoints hold these, so the function must stay as it is."""
    pieces, hashes = part.pieces, np.zeros(len(part.pieces), np.uint64)
    for column in (pieces.hash, part.entry_rows, pieces.offset, pieces.length, pieces.trained):
        hashes = (hashes + column.astype(np.uint64)) * np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> np.uint64(31)
    return hashes


def read_loss_weights(reader: Reader, start: int, stop: int) -> Iterator[NDArray[np.float32]]:
    """The weights of the trained tokens in these rows, in order, a few rows at a time."""
    spans = (slice(row, min(row + _WEIGHT_ROWS, stop)) for row in range(start, stop, _WEIGHT_ROWS))
    for columns in reader._read_ahead(spans):
        weights = np.concatenate(list(columns[LOSS_WEIGHTS]))
        yield weights[weights != 0]


class TrainingProgress:
    """Makes the states that checkpoints keep, and tells whether training may go on from one."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._summary, manifest = reader, _PieceSummary(), reader._manifest
        self._is_weighted = bool(manifest.rows and manifest.rows.loss_weights)
        self._location = reader._store.name if reader._store.location else None
        checksums = [shard.provenance.checksum for shard in manifest.splits[reader._split].shards]
        # Datasets that differ only in their weights have the same provenance.
        self._identity = digests.of_values(checksums, manifest.fingerprint) if checksums else ""

    def state(self, row: int) -> dict[str, Any]:
        """After the rows before this one. It reads only what is new since the last call."""
        state = {"dataset": self._identity, "step": self._step_of(row), **self._up_to(row).as_state()}
        return state | {"location": self._location, "rest": self._flags_for_rest(state["step"])}

    def resume(self, state: Mapping[str, Any]) -> None:
        """Raise `UsageError` unless this dataset begins with the rows that `state` was saved after."""
        if state["row"] > len(self._reader) or self._step_of(state["row"]) != state["step"]:
            raise self.refusal(state)
        if "sample" not in state:  # varprep 0.2 kept only a fingerprint
            if state["dataset"] != self._reader._manifest.fingerprint:
                raise self.refusal(state)
        elif self._identity and state["dataset"] == self._identity:
            self._summary = _PieceSummary.of_state(state)
        elif not (found := self._up_to(state["row"])).is_within(saved := _PieceSummary.of_state(state)):
            raise self.refusal(state)
        elif not found.has_weights_of(saved):
            raise UsageError(
                f"this checkpoint was trained with other loss weights than those of {self._reader._store.name}. "
                f"{self._resume_on_original(state)} To change the weights, load the checkpoint's model and start anew."
            )

    def refusal(self, state: Mapping[str, Any]) -> UsageError:
        name, step, resume = self._reader._store.name, state["step"], self._resume_on_original(state)
        if not (self._reader.steps and step):
            return UsageError(
                f"this checkpoint was trained on other rows than those of {name}. {resume} Or load the checkpoint's "
                "model and start anew."
            )
        trained = shlex.quote(f"{self._original(state) or 'OLD'}@{step}")
        rest = state.get("rest") or self._flags_for_rest(step)
        return UsageError(
            f"{name} doesn't begin with the {words.counted(step, 'step')} that this checkpoint has taken, so resuming "
            f"would train some data twice and some never. {resume} Or go on with new data, whose output of pack or "
            f"pad is ROWS: run `varprep repeat-epochs ROWS --after {trained} {rest} -o rest` and "
            f"`varprep join {trained} rest -o resumed`, and resume on that."
        )

    def _original(self, state: Mapping[str, Any]) -> str | None:
        """Where the dataset of a state was, unless this one has replaced it."""
        return None if state.get("location") == self._location else state.get("location")

    def _resume_on_original(self, state: Mapping[str, Any]) -> str:
        if original := self._original(state):
            return f"Resume on {original}, which it was trained on."
        return "Build the dataset that it was trained on again, in a folder OLD, and resume on that."

    def _flags_for_rest(self, step: int) -> str:
        """The flags of `repeat-epochs` for as many steps as are left after this one, of the same size."""
        if not (steps := self._reader.steps):
            return ""
        phase = self._reader._manifest.phase_of_step(min(step, steps - 1))
        return (
            f"--steps {max(steps - step, 1)} --batch-size {phase.batch_size} --world-size {phase.world_size} "
            f"--grad-accum {phase.grad_accum}"
        )

    def _step_of(self, row: int) -> int:
        """Where no steps were planned it is 0, since their numbers depend on the ranks and the batch size."""
        return self._reader._manifest.phase_of_row(row).place_of(row)[0] if self._reader.steps else 0

    def _up_to(self, row: int) -> _PieceSummary:
        summary = self._summary if self._summary.rows <= row else _PieceSummary()
        start, weights = summary.rows, summary.weights
        for part in self._reader._plan(start, row):
            summary = summary.with_pieces(_hashes(part))
        if self._is_weighted:
            for some in read_loss_weights(self._reader, start, row):
                weights = zlib.crc32(some.tobytes(), weights)
        self._summary = dataclasses.replace(summary, rows=row, weights=weights)
        return self._summary
