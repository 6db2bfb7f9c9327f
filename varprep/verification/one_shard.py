"""The task of `verify`: one shard and its provenance, read once from front to back."""

import contextlib
import dataclasses
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from varprep.base import files, hashes
from varprep.base.arrays import Ints, run_sums, starts_of, take_spans, total
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.manifest import TRAIN, Manifest, Shard
from varprep.model.pieces import Pieces
from varprep.store.folder_store import FolderStore
from varprep.store.listed_files import ListedFile
from varprep.targets import TARGETS
from varprep.verification.checked_batch import CheckedBatch
from varprep.verification.columns import HeldTokens, check_columns
from varprep.verification.found import Found, Visits, as_one_epoch
from varprep.verification.problems import Problem, UnreadableError, first
from varprep.verification.provenance_check import read_placement


@frozen
class ShardTask:
    number: int
    split: str
    shard: Shard
    first_row: int
    """The number of the shard's first row within its split."""
    base: int
    """The rows of the splits before its own."""


def tasks_of(manifest: Manifest) -> list[ShardTask]:
    tasks: list[ShardTask] = []
    base = 0
    for name, split in manifest.splits.items():
        row = 0
        for shard in split.shards:
            tasks.append(ShardTask(len(tasks), name, shard, row, base))
            row += shard.rows
        base += row
    return tasks


@dataclass
class ShardResult:
    """What one shard holds. After a problem, the rest is incomplete."""

    problem: Problem | None = None
    counts: Counter[str] = field(default_factory=Counter)
    source_tokens: Counter[int] = field(default_factory=Counter)
    found: list[Found] = field(default_factory=list)
    """The pieces of the first epoch."""
    visits: list[Visits] = field(default_factory=list)
    ids_file: str | None = None
    """The file in which the ids of its split examples can be read again: the shard itself, or a scratch file."""
    findings_file: str | None = None
    """A scratch file that holds `found` and `visits` instead. Workers read shards faster than those are taken in."""

    def take_findings(self) -> None:
        """Read them back from their file, if they are in one."""
        if self.findings_file:
            with files.open_read(self.findings_file) as stream:
                self.found, self.visits = pickle.load(stream)
            files.remove(self.findings_file)


@frozen
class ShardChecker:
    store: FolderStore
    ids_folder: str | None
    """Where the ids of split examples are copied to, if the store can't give them again by their place in a file."""
    findings_folder: str | None
    """Where a large dataset's findings go, as `ShardResult.findings_file`."""

    @property
    def manifest(self) -> Manifest:
        return self.store.manifest

    def __call__(self, task: ShardTask) -> ShardResult:
        opened = {}
        for name, stored in (("the file", task.shard.data), ("its provenance", task.shard.provenance)):
            try:
                opened[name] = ListedFile(self.store.location, stored)
            except files.StoreError:
                raise
            except VarprepError:
                return ShardResult(Problem("files", f"{name} is missing", shard=task.number))
        result = self._read(task, *opened.values())
        for name, file in opened.items():
            if damage := file.fault():
                seen = result.problem or Problem("", "", shard=task.number)
                fault = f"{name} {damage}" + (f", and {seen.fault}" if seen.fault else "")
                return ShardResult(dataclasses.replace(seen, check="checksum", fault=fault))
        if self.findings_folder and not result.problem:
            path = files.join(self.findings_folder, f"{task.number}.found")
            with files.atomic_writer(path) as stream:
                pickle.dump((result.found, result.visits), stream, pickle.HIGHEST_PROTOCOL)
            return dataclasses.replace(result, found=[], visits=[], findings_file=path)
        return result

    def _rendered(
        self, shard: Shard, data: ListedFile, provenance: ListedFile
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        try:
            yield from self.store.as_rendered(shard, _batches(data), _batches(provenance))
        except files.StoreError:
            raise
        except VarprepError as error:
            raise UnreadableError("provenance", str(error).rstrip(".")) from None
        except (ValueError, IndexError):
            raise UnreadableError("shape", "its plan puts more in a row than fits") from None

    def _read(self, task: ShardTask, data: ListedFile, provenance: ListedFile) -> ShardResult:
        result, row, start = ShardResult(ids_file=data.path), task.first_row, task.base + task.first_row
        widths, trained = [], []
        with contextlib.ExitStack() as stack:
            ids_copy = None
            if self.ids_folder:
                result.ids_file = files.join(self.ids_folder, f"{task.number}.ids")
                ids_copy = stack.enter_context(files.atomic_writer(result.ids_file))
            try:
                for record, table in self._rendered(task.shard, data, provenance):
                    placed = read_placement(table, row, len(record), task.split, self.manifest)
                    batch = CheckedBatch(record, placed, self.manifest)
                    held = check_columns(batch)
                    found = _digest_pieces(batch, held, task.base)
                    if problem := _first_problem(batch, found, task.base + row):
                        return ShardResult(_clamp_to_shard(problem, task))
                    _count(result, batch, held)
                    _keep(result, batch, held, found, data.data, ids_copy, is_run=self._is_run(task))
                    widths.append(placed.widths)
                    trained.append(_trained_in_rows(batch))
                    result.counts["trained_tokens"] += total(trained[-1])
                    row += len(record)
            except UnreadableError as error:
                return ShardResult(
                    _clamp_to_shard(Problem(error.check, error.fault, task.base + row + error.row), task)
                )
        if row - task.first_row != task.shard.rows or not widths:
            fault = f"it has {row - task.first_row:,} rows, and the manifest says {task.shard.rows:,}"
            return ShardResult(_clamp_to_shard(Problem("shape", fault, task.base + row), task))
        if self.manifest.rows:
            result.problem = self._check_steps(task, np.concatenate(widths), np.concatenate(trained), start)
        return result

    def _is_run(self, task: ShardTask) -> bool:
        return self.manifest.run is not None and task.split == TRAIN

    def _check_steps(self, task: ShardTask, widths: Ints, trained: Ints, start: int) -> Problem | None:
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


def _batches(file: ListedFile) -> Iterator[pa.RecordBatch]:
    try:
        yield from file.batches(validate=True)
    except VarprepError:
        raise UnreadableError("shape", f"{file.stored.path} is not a whole Arrow stream from here on") from None


def _step_problem(widths: Ints, trained: Ints, start: int, step: int, size: int) -> Problem | None:
    if over := len(widths) % step:
        return Problem("steps", f"the step that begins here has {over:,} of {step:,} rows", start + len(widths) - over)
    if (row := first(widths != np.repeat(widths[::step], step))) is not None:
        return Problem("steps", "it has another width than the first row of its step", start + row)
    if (batch := first(trained.reshape(-1, size).sum(axis=1) == 0)) is not None:
        return Problem("trained", "its micro-batch has no trained token, so the loss is NaN", start + batch * size)
    return None


def _clamp_to_shard(problem: Problem, task: ShardTask) -> Problem:
    """A row beyond those that the manifest gives this shard would be taken for the next shard's."""
    assert problem.row is not None
    if problem.row < task.base + task.first_row + task.shard.rows:
        return problem
    return dataclasses.replace(problem, row=None, shard=task.number)


def _digest_pieces(batch: CheckedBatch, held: HeldTokens, base: int) -> Found:
    """Also notes where a piece's trained tokens are not as many as its provenance says."""
    placed, pieces = batch.placed, batch.placed.pieces
    rows, masks = np.repeat(np.arange(len(placed.counts)), placed.counts), np.zeros(len(pieces), np.uint64)
    trained = pieces.length - 1
    if held.trained is not None and np.count_nonzero(held.trained) != total(trained):
        trained = np.add.reduceat(held.trained, held.starts, dtype=np.int32)
        masks = hashes.of_masks(held.trained, held.starts, pieces.length, trained)
    masks += batch.manifest.example_kind.structure_hashes(pieces)
    masks += hashes.of_values(held.values, held.starts, pieces.length)
    due = np.where(pieces.plain, pieces.length - 1, pieces.trained)
    if (piece := first((trained != due) | (trained != pieces.trained))) is not None:
        said = due[piece] if due[piece] != trained[piece] else pieces.trained[piece]
        batch.note(rows[piece], "labels", f"a piece has {trained[piece]:,} trained tokens, not {said:,}")
    ids = hashes.of_spans(held.ids, held.starts, pieces.length) + pieces.image_hashes()
    return Found(pieces, rows + (base + placed.first_row), ids, masks)


def _first_problem(batch: CheckedBatch, found: Found, start: int) -> Problem | None:
    """The problem in the earliest row. Of several in one row, it is the most specific."""
    pieces = found.pieces
    changed = (pieces.length == pieces.full_length) & (found.ids != pieces.hash)
    problems = [Problem(check, fault, start + row) for row, check, fault in batch.faults]
    problems += found.problems(changed, "tokens", "an example's ids don't match its hash")
    return min(problems, key=lambda problem: problem.row or 0, default=None)


def _trained_in_rows(batch: CheckedBatch) -> Ints:
    shape, placed = batch.manifest.rows, batch.placed
    if shape and TARGETS[shape.target].trains_on_padding:
        return np.asarray(placed.widths - 1)
    return run_sums(placed.pieces.trained, placed.counts)


def _count(result: ShardResult, batch: CheckedBatch, held: HeldTokens) -> None:
    pieces = batch.placed.pieces
    result.counts.update(
        rows=len(batch.record), pieces=len(pieces), tokens=total(pieces.length), padding=held.padding, cells=held.cells
    )
    result.source_tokens.update(dict(enumerate(np.bincount(pieces.source, pieces.length).astype(np.int64).tolist())))


def _identity(pieces: Pieces) -> list[Ints]:
    origin = [pieces.example, pieces.copy, pieces.file, pieces.line, pieces.hash, pieces.full_length]
    return [*origin, pieces.cut_hashes()]


def _keep(
    result: ShardResult,
    batch: CheckedBatch,
    held: HeldTokens,
    found: Found,
    data: pa.Buffer,
    ids_copy: IO[bytes] | None,
    *,
    is_run: bool,
) -> None:
    if not len(starts := held.starts):  # `filter` has left these rows all padding
        return
    if is_run and batch.manifest.run and not batch.manifest.run.has_equal_epochs:
        found = as_one_epoch(found, batch.placed, batch.manifest)
    elif is_run:
        epochs = np.repeat(batch.placed.epochs, batch.placed.counts)
        digests = hashes.of_columns(found.ids, found.masks, *_identity(found.pieces))
        result.visits.append(Visits(found.pieces.packed_piece, epochs, found.rows, digests))
        if not len(chosen := np.flatnonzero(epochs == 0)):
            return
        found, starts = found.take(chosen), starts[chosen]
    pieces = found.pieces.without_roles().replace(trained=0, packed_row=0, packed_piece=0)
    lengths = np.where((pieces.length < pieces.full_length) & (pieces.plain != 0), pieces.length, 0)
    if lengths.any():
        if ids_copy:
            pieces = pieces.replace(start=ids_copy.tell() + 4 * starts_of(lengths))
            ids_copy.write(take_spans(held.ids, starts, lengths).data)
        elif 0 <= (place := held.ids.ctypes.data - data.address) < data.size:
            pieces = pieces.replace(start=place + 4 * starts)
        else:
            raise UnreadableError("shape", "the shard is compressed, and the manifest says that it is not")
    result.found.append(dataclasses.replace(found, pieces=pieces))
