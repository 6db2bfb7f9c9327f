"""The task of `verify`: one shard and its provenance, read once from front to back."""

import contextlib
import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash

from varprep.base import files, hashes
from varprep.base.arrays import Ints, run_sums, starts_of, take_spans, total
from varprep.model.manifest import TRAIN, Manifest, Shard, StoredFile
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens
from varprep.verification import planned, waiting
from varprep.verification.cells import Sheet
from varprep.verification.columns import RULES, Seen, check_columns
from varprep.verification.found import Found, Visits, as_one_epoch
from varprep.verification.placement import read_placement
from varprep.verification.problems import Problem, UnreadableError, first


@dataclass(frozen=True)
class Task:
    number: int
    split: str
    shard: Shard
    first_row: int
    """The number of the shard's first row within its split."""
    base: int
    """The rows of the splits before its own."""


def tasks_of(manifest: Manifest) -> list[Task]:
    tasks: list[Task] = []
    base = 0
    for name, split in manifest.splits.items():
        row = 0
        for shard in split.shards:
            tasks.append(Task(len(tasks), name, shard, row, base))
            row += shard.rows
        base += row
    return tasks


@dataclass
class Reading:
    """What one shard holds. After a problem, the rest is incomplete."""

    problem: Problem | None = None
    counts: Counter[str] = field(default_factory=Counter)
    source_tokens: Counter[int] = field(default_factory=Counter)
    found: list[Found] = field(default_factory=list)
    """The pieces of the first epoch."""
    visits: list[Visits] = field(default_factory=list)
    kept_at: str | None = None
    """The file in which the ids of its split examples can be read again: the shard itself, or a scratch file."""
    waits_at: str | None = None
    """A scratch file that holds `found` and `visits` instead."""


class _Stored:
    """A listed file, hashed as its batches are read, while they are in the processor's cache."""

    def __init__(self, folder: str, stored: StoredFile) -> None:
        self.stored, self.path = stored, files.join(folder, stored.path)
        if files.is_url(self.path):
            self.data = pa.py_buffer(files.read(self.path))
        elif os.path.isfile(self.path):
            with pa.memory_map(self.path) as mapped:
                self.data = mapped.read_buffer()
        else:
            raise FileNotFoundError
        self._hasher, self._hashed = xxhash.xxh3_128(), 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        reader = pa.BufferReader(self.data)
        try:
            for record in pa.ipc.open_stream(reader):
                self._hash_to(reader.tell())
                record.validate(full=True)
                record.schema.names  # noqa: B018 (a name that isn't UTF-8 fails only here)
                yield record
        except (OSError, ValueError, pa.ArrowException):
            raise UnreadableError("shape", f"{self.stored.path} is not a whole Arrow stream from here on") from None

    def damage(self) -> str | None:
        if self.data.size != self.stored.size:
            return f"has {self.data.size:,} bytes, not {self.stored.size:,}"
        self._hash_to(self.data.size)
        return None if self._hasher.hexdigest() == self.stored.checksum else "does not match its checksum"

    def _hash_to(self, stop: int) -> None:
        self._hasher.update(self.data.slice(self._hashed, stop - self._hashed))
        self._hashed = stop


@dataclass(frozen=True)
class ShardReader:
    folder: str
    manifest: Manifest
    scratch: str | None
    """A folder for copies of shards that can't be memory-mapped."""
    tokens: Tokens | None
    """The token store of an indexed or linked dataset."""
    waiting_folder: str | None

    def __call__(self, task: Task) -> Reading:
        opened, whose = [], ("the file", "its provenance")
        for name, stored in zip(whose, (task.shard.data, task.shard.provenance), strict=True):
            try:
                opened.append(_Stored(self.folder, stored))
            except FileNotFoundError:
                return Reading(Problem("files", f"{name} is missing", shard=task.number))
        reading = self._read(task, *opened)
        for name, file in zip(whose, opened, strict=True):
            if damage := file.damage():
                seen = reading.problem or Problem("", "", shard=task.number)
                fault = f"{name} {damage}" + (f", and {seen.fault}" if seen.fault else "")
                return Reading(dataclasses.replace(seen, check="checksum", fault=fault))
        if self.waiting_folder and not reading.problem:
            path = files.join(self.waiting_folder, f"{task.number}.found")
            waiting.write(path, reading.found, reading.visits)
            return dataclasses.replace(reading, found=[], visits=[], waits_at=path)
        return reading

    def _read(self, task: Task, data: _Stored, provenance: _Stored) -> Reading:
        reading, row, start = Reading(kept_at=data.path), task.first_row, task.base + task.first_row
        widths, trained = [], []
        with contextlib.ExitStack() as stack:
            spool = None
            if self.scratch:
                reading.kept_at = files.join(self.scratch, f"{task.number}.ids")
                spool = stack.enter_context(files.creating(reading.kept_at))
            try:
                pairs: Iterator[Any] = itertools.zip_longest(data.batches(), provenance.batches())
                if self.tokens is not None:
                    pairs = planned.batches(self.folder, self.manifest, task.shard, self.tokens, provenance.batches())
                for record, table in pairs:
                    if record is None or table is None:
                        raise UnreadableError("provenance", "the shard and its provenance end at different rows")
                    placed = read_placement(table, row, len(record), task.split, self.manifest)
                    sheet = Sheet(record, placed, self.manifest)
                    seen = check_columns(sheet)
                    found = _digested(sheet, seen, task.base)
                    if problem := _first_problem(sheet, found, task.base + row):
                        return Reading(_within(problem, task))
                    _count(reading, sheet, seen)
                    _keep(reading, sheet, seen, found, data.data, spool, is_run=self._is_run(task))
                    widths.append(placed.widths)
                    trained.append(_trained_in_rows(sheet))
                    reading.counts["trained_tokens"] += total(trained[-1])
                    row += len(record)
            except UnreadableError as error:
                return Reading(_within(Problem(error.check, error.fault, task.base + row + error.row), task))
        if row - task.first_row != task.shard.rows or not widths:
            fault = f"it has {row - task.first_row:,} rows, and the manifest says {task.shard.rows:,}"
            return Reading(_within(Problem("shape", fault, task.base + row), task))
        if self.manifest.rows:
            reading.problem = self._check_steps(task, np.concatenate(widths), np.concatenate(trained), start)
        return reading

    def _is_run(self, task: Task) -> bool:
        return self.manifest.run is not None and task.split == TRAIN

    def _check_steps(self, task: Task, widths: Ints, trained: Ints, start: int) -> Problem | None:
        """Outside a run any row may be a micro-batch of its own."""
        if not self._is_run(task):
            return _step_problem(widths, trained, start, 1, 1)
        phases = self.manifest.phases
        edges = np.clip([*(phase.first_row for phase in phases), start + len(widths)], start, start + len(widths))
        for phase, low, high in zip(phases, edges.tolist(), edges[1:].tolist(), strict=False):
            rows = slice(low - start, high - start)
            if problem := _step_problem(widths[rows], trained[rows], low, phase.step_rows, phase.batch_size):
                return problem
            if (row := first(~np.isin(widths[rows], phase.widths))) is not None:
                return Problem("steps", "it has a width that its phase does not", low + row)
        return None


def _step_problem(widths: Ints, trained: Ints, start: int, step: int, size: int) -> Problem | None:
    if over := len(widths) % step:
        return Problem("steps", f"the step that begins here has {over:,} of {step:,} rows", start + len(widths) - over)
    if (row := first(widths != np.repeat(widths[::step], step))) is not None:
        return Problem("steps", "it has another width than the first row of its step", start + row)
    if (batch := first(trained.reshape(-1, size).sum(axis=1) == 0)) is not None:
        return Problem("trained", "its micro-batch has no trained token, so the loss is NaN", start + batch * size)
    return None


def _within(problem: Problem, task: Task) -> Problem:
    """A row beyond those that the manifest gives this shard would be taken for the next shard's."""
    assert problem.row is not None
    if problem.row < task.base + task.first_row + task.shard.rows:
        return problem
    return dataclasses.replace(problem, row=None, shard=task.number)


def _digested(sheet: Sheet, seen: Seen, base: int) -> Found:
    """Also notes where a piece's trained tokens are not as many as its provenance says."""
    placed, pieces = sheet.placed, sheet.placed.pieces
    rows, masks = np.repeat(np.arange(len(placed.counts)), placed.counts), np.zeros(len(pieces), np.uint64)
    trained = pieces.length - 1
    if seen.trained is not None and np.count_nonzero(seen.trained) != total(trained):
        trained = np.add.reduceat(seen.trained, seen.starts, dtype=np.int32)
        masks = hashes.of_masks(seen.trained, seen.starts, pieces.length, trained)
    if sheet.manifest.is_preference:
        assert seen.trained is not None
        masks += hashes.of_columns(pieces.prompt, pieces.fork_hashes(), pieces.label)
        sequences = pieces.sequences
        by_side = run_sums(take_spans(seen.trained, seen.starts, pieces.length), sequences.own)
        lacking = sequences.by_example(by_side, np.minimum) == 0
        if sheet.manifest.rows and lacking.any():
            sheet.note(rows[lacking][0], "trained", "an answer has no trained token, so the loss is NaN")
    masks += hashes.of_values(seen.values, seen.starts, pieces.length)
    due = np.where(pieces.plain, pieces.length - 1, pieces.trained)
    if (piece := first((trained != due) | (trained != pieces.trained))) is not None:
        said = due[piece] if due[piece] != trained[piece] else pieces.trained[piece]
        sheet.note(rows[piece], "labels", f"a piece has {trained[piece]:,} trained tokens, not {said:,}")
    return Found(pieces, rows + (base + placed.first_row), hashes.of_spans(seen.ids, seen.starts, pieces.length), masks)


def _first_problem(sheet: Sheet, found: Found, start: int) -> Problem | None:
    """The problem in the earliest row. Of several in one row, it is the most specific."""
    pieces = found.pieces
    changed = (pieces.length == pieces.full_length) & (found.ids != pieces.hash)
    problems = [Problem(check, fault, start + row) for row, check, fault in sheet.faults]
    problems += found.problems(changed, "tokens", "an example's ids don't match its hash")
    return min(problems, key=lambda problem: problem.row or 0, default=None)


def _trained_in_rows(sheet: Sheet) -> Ints:
    shape, placed = sheet.manifest.rows, sheet.placed
    if shape and RULES[shape.target].shifts:
        return np.asarray(placed.widths - 1)
    return run_sums(placed.pieces.trained, placed.counts)


def _count(reading: Reading, sheet: Sheet, seen: Seen) -> None:
    pieces = sheet.placed.pieces
    cells, padding, manifest = seen.cells, seen.padding, sheet.manifest
    # A trainer that pads preference data fills the width. Formats 1 and 2 don't count that.
    if manifest.rows and manifest.is_preference and manifest.sides_in_row == 1 and manifest.format_version >= 3:
        cells = manifest.row_sides * total(sheet.placed.widths)
        padding = cells - total(pieces.sequence_tokens)
    reading.counts.update(
        rows=len(sheet.record), pieces=len(pieces), tokens=total(pieces.length), padding=padding, cells=cells
    )
    reading.source_tokens.update(dict(enumerate(np.bincount(pieces.source, pieces.length).astype(np.int64).tolist())))


def _identity(pieces: Pieces) -> list[Ints]:
    origin = [pieces.example, pieces.copy, pieces.file, pieces.line, pieces.hash, pieces.full_length]
    return [*origin, pieces.cut_hashes()]


def _keep(
    reading: Reading, sheet: Sheet, seen: Seen, found: Found, data: pa.Buffer, spool: IO[bytes] | None, *, is_run: bool
) -> None:
    if not len(starts := seen.starts):  # `filter` has left these rows all padding
        return
    if is_run and sheet.manifest.run and not sheet.manifest.run.has_equal_epochs:
        found = as_one_epoch(found, sheet.placed, sheet.manifest)
    elif is_run:
        epochs = np.repeat(sheet.placed.epochs, sheet.placed.counts)
        digests = hashes.of_columns(found.ids, found.masks, *_identity(found.pieces))
        reading.visits.append(Visits(found.pieces.packed_piece, epochs, found.rows, digests))
        if not len(chosen := np.flatnonzero(epochs == 0)):
            return
        found, starts = found.take(chosen), starts[chosen]
    pieces = found.pieces.without_roles().replace(trained=0, packed_row=0, packed_piece=0)
    lengths = pieces.length * ((pieces.length < pieces.full_length) & (pieces.plain != 0))
    if lengths.any():
        if spool:
            pieces = pieces.replace(start=spool.tell() + 4 * starts_of(lengths))
            spool.write(take_spans(seen.ids, starts, lengths).data)
        elif 0 <= (place := seen.ids.ctypes.data - data.address) < data.size:
            pieces = pieces.replace(start=place + 4 * starts)
        else:
            raise UnreadableError("shape", "the shard is compressed, and the manifest says that it is not")
    reading.found.append(dataclasses.replace(found, pieces=pieces))
