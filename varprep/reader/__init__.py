"""`varprep.open`: a dataset's rows as NumPy arrays, for a training loop."""

import collections
import dataclasses
import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from varprep.base import files, ranges, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Split
from varprep.model.manifest import MANIFEST, TRAIN, VALIDATION, Manifest, Phase, read_manifest
from varprep.model.tokens import scaled_down
from varprep.options.job import RENDERED
from varprep.pipeline.dataset import DatasetLike, resolve
from varprep.reader import choosing
from varprep.reader.columns import Columns, joined
from varprep.reader.provenance import Provenance
from varprep.reader.sources import MappedRows, PlannedRows, RemoteRows, Source
from varprep.store import mapped, remote_shard
from varprep.store.describe import describe

_FIRST_WINDOW, _LARGEST_WINDOW = 2**16, 2**23  # tokens read together; the first micro-batch comes at once
_WINDOWS_AHEAD = 2


@dataclass(frozen=True)
class _Facts:
    """The state of a reader that is pickled when it is sent to a loader's worker."""

    folder: str | None
    split: str
    manifest: Manifest
    shards: Sequence[mapped.KnownShard] = ()
    versions: Sequence[ranges.Version] = ()
    """Of the shards of rendered rows at a URL."""
    unsaved: Split | None = None
    chosen: Ints | None = None
    """The rows of the split that are read, if not all are."""

    def source(self) -> Source:
        if self.chosen is not None:
            return choosing.ChosenRows(dataclasses.replace(self, chosen=None).source(), self.chosen)
        if (rows := self.unsaved) is not None:
            return PlannedRows(self.manifest, [len(rows)], lambda index: rows, rows.tokens.is_remote)
        assert self.folder is not None
        if self.manifest.layout != RENDERED:
            return PlannedRows.stored(self.folder, self.manifest, self.split)
        if files.is_url(self.folder):
            return RemoteRows(self.folder, self.manifest, self.split, self.versions)
        return MappedRows(self.folder, self.manifest, self.shards)


def open(path: DatasetLike, split: str = TRAIN, *, source: str | int | None = None) -> "Reader":
    """Open one split for reading: of a folder or URL in any layout, or of a stage's result that was never saved.

    With `source`, a name or a number as in `stats`, only that source's validation rows are read.
    """
    if source is None:
        return _open(path, split)
    if split != VALIDATION:
        raise UsageError(f"`source` chooses among validation rows. Pass split={VALIDATION!r} too.")
    whole = _open(path, split)
    number, sources = choosing.source_number(whole._manifest, source), whole._provenance.row_sources()
    if sources is None:
        raise UsageError("these validation rows mix their sources. Pack them with --source-ids.")
    if number not in sources:
        raise UsageError(f"the source {source!r} has no validation rows. Run `split` on it before `mix`.")
    return Reader(dataclasses.replace(whole._facts, chosen=np.flatnonzero(sources == number)), whole._owner)


def _open(path: DatasetLike, split: str) -> "Reader":
    held = resolve(path)
    if not isinstance(held, str):
        manifest = _having(describe(held), split, "this dataset")
        return Reader(_Facts(None, split, manifest, unsaved=held.splits[split]), path)
    if files.is_url(held):
        return _open_url(held, split)
    folder = os.path.realpath(held)
    before = mapped.identity(os.path.join(folder, MANIFEST))
    manifest = _stored_manifest(held, split)
    reader = Reader(_Facts(folder, split, manifest, mapped.known(folder, manifest.splits[split].shards)))
    if mapped.identity(os.path.join(folder, MANIFEST)) != before or os.path.realpath(held) != folder:
        raise mapped.replaced(held)
    return reader


def _open_url(url: str, split: str) -> "Reader":
    manifest = _stored_manifest(url, split)
    if manifest.layout != RENDERED:  # every block of it is checked as it is read
        return Reader(_Facts(url, split, manifest))
    versions = remote_shard.known(url, manifest.splits[split].shards)
    if read_manifest(url) != manifest:
        raise mapped.replaced(files.redact(url))
    return Reader(_Facts(url, split, manifest, versions=versions))


def _stored_manifest(location: str, split: str) -> Manifest:
    """The manifest, if it counts the split's rows alike in every place."""
    name = files.redact(location)
    manifest = _having(read_manifest(location), split, name)
    rows, counts = manifest.splits[split].rows, {"shards": sum(shard.rows for shard in manifest.splits[split].shards)}
    if split == TRAIN and manifest.phases:
        counts["steps"] = manifest.phases[-1].rows.stop
    for place, count in counts.items():
        if count != rows or not count:
            raise VarprepError(
                f"{name}: its manifest is damaged (it gives {split} {words.counted(rows, 'row')}, and its {place} have "
                f"{count:,}). Copy the dataset or build it again."
            )
    return manifest


def _having(manifest: Manifest, split: str, name: str) -> Manifest:
    if split not in manifest.splits:
        raise UsageError(f"{name} has no split {split!r}. Open {words.either(map(repr, manifest.splits))}.")
    return manifest


class Reader:
    """The rows of one split, in stored order. Only `varprep.open` makes one.

    `reader[index]` is a row and `reader[start:stop]` several, as a dict of columns. Integers come as new int64
    arrays: torch's losses take no narrower labels, and the caller may write to them.
    """

    def __init__(self, facts: _Facts, owner: object = None) -> None:
        """An unsaved dataset's tokens last as long as their `owner`."""
        self._facts, self._manifest, self._owner, self._source = facts, facts.manifest, owner, facts.source()
        self._figures = facts.manifest.splits[facts.split]
        held = facts.folder or facts.unsaved
        assert held is not None
        self._provenance = Provenance(held, facts.manifest, facts.split)
        self._has_buckets = bool(facts.manifest.rows and facts.manifest.rows.buckets)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._facts,)

    def __repr__(self) -> str:
        name = repr(files.redact(self._facts.folder)) if self._facts.folder else "an unsaved dataset"
        return f"<varprep reader of {name}, {self._facts.split}: {words.counted(len(self), 'row')}>"

    def __len__(self) -> int:
        return self._figures.rows if self._facts.chosen is None else len(self._facts.chosen)

    @property
    def steps(self) -> int | None:
        """The optimizer steps that `repeat-epochs` planned for this split, if it did."""
        return self._manifest.run.steps if self._manifest.run and self._facts.split == TRAIN else None

    def __getitem__(self, index: SupportsIndex | slice) -> Columns:
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if not rows:
                return {name: values[:0] for name, values in self[0:1].items()}
            spans = [slice(rows.start, rows.stop)] if rows.step == 1 else [slice(row, row + 1) for row in sorted(rows)]
            parts = list(itertools.chain.from_iterable(self._source.read(spans)))
            return joined(parts if rows.step > 0 else parts[::-1], stack=self._has_buckets)
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"there is no row {row:,} among {len(self):,}")
        row %= len(self)
        return {name: values[0] for name, values in next(self._source.read([slice(row, row + 1)]))[0].items()}

    def __iter__(self) -> Iterator[Columns]:
        for columns in self._read_ahead(slice(row, row + 1) for row in range(len(self))):
            yield {name: values[0] for name, values in columns.items()}

    def batches(
        self, rank: int = 0, start_step: int = 0, *, world_size: int | None = None, batch_size: int | None = None
    ) -> Iterator[Columns]:
        """One data-parallel rank's micro-batches in the order of the plan, from the start of a step.

        `world_size` and `batch_size` default to those of each phase, or else to 1. Any others whose product
        divides the step give each step the same rows. Where no steps were planned, a step is one micro-batch a rank.
        """
        return self._read_ahead(rows for _, rows in self._micro_batches(rank, start_step, world_size, batch_size))

    def _micro_batches(
        self, rank: int, start_step: int, world_size: int | None, batch_size: int | None
    ) -> Iterator[tuple[int, slice]]:
        """The step and the rows of each micro-batch of `batches`. Checks its arguments at once, and reads no row."""
        if self.steps:
            return self._planned(rank, _whole("start_step", start_step, 0, self.steps), world_size, batch_size)
        rows, (ranks, size) = len(self), _ranks_and_size(self._manifest.phases[-1:], world_size, batch_size)
        if ranks > 1 and rows % (ranks * size) and self._facts.split == TRAIN:
            raise UsageError(
                f"{rows:,} rows are not a whole number of steps of {ranks * size:,}, so some ranks would wait "
                "for ever. Plan the run with `varprep repeat-epochs`."
            )
        first = _whole("start_step", start_step, 0, -(-rows // (ranks * size))) * ranks * size
        starts = range(first + _whole("rank", rank, 0, ranks - 1) * size, rows, ranks * size)
        return ((start // (ranks * size), slice(start, min(start + size, rows))) for start in starts)

    def _planned(
        self, rank: int, start_step: int, world_size: int | None, batch_size: int | None
    ) -> Iterator[tuple[int, slice]]:
        """The micro-batches of a run. The phases that are over by `start_step` need not suit these ranks."""
        phases = self._manifest.phases
        phases, parts = phases[phases.index(self._manifest.phase_of_step(start_step)) :], []
        if world_size is None and len(planned := sorted({phase.world_size for phase in phases})) > 1:
            raise UsageError(f"this run's phases are for {words.either(map(str, planned))} ranks. Pass world_size.")
        for phase in phases:
            ranks, size = _ranks_and_size([phase], world_size, batch_size)
            if phase.step_rows % (ranks * size):
                whose = f"the step of phase {phase.name}," if phase.name else "this run's step"
                raise UsageError(
                    f"world_size {ranks} x batch_size {size} does not divide {whose} of {phase.step_rows:,} rows. "
                    "Choose values that do, or run `varprep repeat-epochs` again."
                )
            first = phase.row_of(max(start_step, phase.first_step)) + _whole("rank", rank, 0, ranks - 1) * size
            parts.append((phase, phase.step_rows // (ranks * size), size, range(first, phase.rows.stop, ranks * size)))
        return (
            (phase.first_step + number // per_step, slice(row, row + size))
            for phase, per_step, size, starts in parts
            for number, row in enumerate(starts, (starts.start - phase.first_row) // starts.step)
        )

    def _read_ahead(self, spans: Iterable[slice]) -> Iterator[Columns]:
        """The rows of each of these ascending spans. Many are read at once; remote ones in the background."""
        for window in self._fetched(self._windows(spans)):
            for parts in window:
                yield joined(parts, stack=self._has_buckets)

    def _windows(self, spans: Iterable[slice]) -> Iterator[list[slice]]:
        row_tokens = (self._figures.tokens + self._figures.padding) / self._figures.rows
        window, rows, tokens = [], 0, _FIRST_WINDOW
        largest = scaled_down(_LARGEST_WINDOW, self._manifest.channels)
        for span in spans:
            window.append(span)
            rows += span.stop - span.start
            if rows * row_tokens >= tokens:
                yield window
                window, rows, tokens = [], 0, min(4 * tokens, largest)
        if window:
            yield window

    def _fetched(self, windows: Iterator[list[slice]]) -> Iterator[Iterator[list[Columns]]]:
        if not self._source.is_remote:
            yield from map(self._source.read, windows)
            return
        pool = ThreadPoolExecutor(_WINDOWS_AHEAD)
        coming: collections.deque[Future[Iterator[list[Columns]]]] = collections.deque()
        try:
            for window in windows:
                coming.append(pool.submit(self._source.read, window))
                if len(coming) > _WINDOWS_AHEAD:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _ranks_and_size(planned: Sequence[Phase], world_size: int | None, batch_size: int | None) -> tuple[int, int]:
    """Those given, or else those of the phase, if there is one."""
    ranks, size = (planned[0].world_size, planned[0].batch_size) if planned else (1, 1)
    return (
        _whole("world_size", ranks if world_size is None else world_size, 1),
        _whole("batch_size", size if batch_size is None else batch_size, 1),
    )


def _whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    number = operator.index(value) if isinstance(value, SupportsIndex) else least - 1
    if number < least or (most is not None and number > most):
        reach = "up" if most is None else f"to {most:,}"
        raise UsageError(f"{name} takes a whole number from {least} {reach}, not {value!r}.")
    return number
