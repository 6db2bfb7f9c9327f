"""What `varprep.open` gives: a dataset's rows as NumPy arrays, for a training loop."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, SupportsIndex

import numpy as np

from varprep.base import image_bytes, words
from varprep.base.arrays import Ints
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.model.contents import Split
from varprep.model.images import hex_id
from varprep.model.manifest import TRAIN, Manifest, Phase
from varprep.model.tokens import scaled_down
from varprep.store.numpy_rows import Columns, concatenate_rows
from varprep.store.row_sources import ChosenRows, UsuallyNamedRows, overlaps
from varprep.store.store import Store

_FIRST_WINDOW, _LARGEST_WINDOW = 2**16, 2**23  # tokens read together; the first micro-batch comes at once
_WINDOWS_AHEAD = 2
_PLAN_COLUMNS = ("source", "hash", "offset", "trained")


class Reader:
    """The rows of one split, in stored order. Only `varprep.open` makes one.

    `reader[index]` is a row and `reader[start:stop]` several, as a dict of columns. Integers come as new int64
    arrays: torch's losses take no narrower labels, and the caller may write to them.
    """

    def __init__(
        self, store: Store, split: str, chosen: Ints | None = None, owner: object = None, gets_pixels: bool = False
    ) -> None:
        """Reads only the `chosen` rows, if given. An unsaved dataset's tokens last as long as their `owner`."""
        self._store, self._split, self._chosen, self._owner = store, split, chosen, owner
        self._manifest = manifest = store.manifest
        if split not in manifest.splits:
            raise UsageError(f"{store.name} has no split {split!r}. Open {words.either(map(repr, manifest.splits))}.")
        self._figures, self._has_buckets = manifest.splits[split], bool(manifest.rows and manifest.rows.buckets)
        self._source = store.rendering(split) if chosen is None else ChosenRows(store.rendering(split), chosen)
        self._gets_pixels = gets_pixels
        if gets_pixels:
            self._source = UsuallyNamedRows(self._source)
        self._shard_plan = functools.lru_cache(2)(functools.partial(store.shard_plan, split, columns=_PLAN_COLUMNS))

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._store, self._split, self._chosen, None, self._gets_pixels)

    def __repr__(self) -> str:
        name = repr(self._store.name) if self._store.location else "an unsaved dataset"
        return f"<varprep reader of {name}, {self._split}: {words.counted(len(self), 'row')}>"

    def __len__(self) -> int:
        return self._figures.rows if self._chosen is None else len(self._chosen)

    @property
    def steps(self) -> int | None:
        """The optimizer steps that `repeat-epochs` planned for this split, if it did."""
        return self._manifest.run.steps if self._manifest.run and self._split == TRAIN else None

    def __getitem__(self, index: SupportsIndex | slice) -> Columns:
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if not rows:
                return {name: values[:0] for name, values in self[0:1].items()}
            spans = [slice(rows.start, rows.stop)] if rows.step == 1 else [slice(row, row + 1) for row in sorted(rows)]
            parts = list(itertools.chain.from_iterable(self._source.read(spans)))
            return concatenate_rows(parts if rows.step > 0 else parts[::-1], stack=self._has_buckets)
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

    def image_bytes(self, image_id: SupportsIndex) -> bytes:
        """The original file of one of a row's `image_ids`."""
        return self._store.images.read(operator.index(image_id))

    def image(self, image_id: SupportsIndex) -> Any:
        """The same as a PIL image, upright and in RGB: what the processor is to be given."""
        try:
            return image_bytes.decode(self.image_bytes(image_id))
        except RecordError as error:
            name = self._store.images.describe(operator.index(image_id)).name or hex_id(operator.index(image_id))
            raise VarprepError(f"{self._store.name}: the image {name} {error.message}") from None

    def _for_pixels(self) -> "Reader":
        """For a trainer whose collator makes the pixels of any images: the ids have their usual names."""
        return Reader(self._store, self._split, self._chosen, self._owner, True) if self._manifest.images else self

    def _plan(self, start: int, stop: int) -> Iterator[Split]:
        """The pieces in rows `start` to `stop` of the whole split, a shard at a time. It reads no token."""
        for shard, low, high in overlaps(self._store.shard_starts(self._split), start, stop):
            yield self._shard_plan(shard).part(low, high)

    def _row_sources(self) -> Ints | None:
        """The source of each row of the whole split, or -1 for an empty row. None if some row has several."""
        by_row = np.full(self._figures.rows, -1, np.int32)
        for part in self._plan(0, len(by_row)):
            rows = part.entry_rows
            by_row[rows] = part.pieces.source
            if not np.array_equal(by_row[rows], part.pieces.source):
                return None
        return by_row

    def _of_source(self, source: str | int) -> "Reader":
        """A reader of the rows of one source, which is given by its name or its number."""
        number, sources = _source_number(self._manifest, source), self._row_sources()
        if sources is None:
            raise UsageError("these validation rows mix their sources. Pack them with --source-ids.")
        if number not in sources:
            raise UsageError(f"the source {source!r} has no validation rows. Run `split` on it before `mix`.")
        return Reader(self._store, self._split, np.flatnonzero(sources == number), self._owner, self._gets_pixels)

    def _micro_batches(
        self, rank: int, start_step: int, world_size: int | None, batch_size: int | None
    ) -> Iterator[tuple[int, slice]]:
        """The step and the rows of each micro-batch of `batches`. Checks its arguments at once, and reads no row."""
        if self.steps:
            return self._planned(rank, _integer_within("start_step", start_step, 0, self.steps), world_size, batch_size)
        rows, (ranks, size) = len(self), _ranks_and_size(self._manifest.phases[-1:], world_size, batch_size)
        if ranks > 1 and rows % (ranks * size) and self._split == TRAIN:
            raise UsageError(
                f"{rows:,} rows are not a whole number of steps of {ranks * size:,}, so some ranks would wait "
                "for ever. Plan the run with `varprep repeat-epochs`."
            )
        first = _integer_within("start_step", start_step, 0, -(-rows // (ranks * size))) * ranks * size
        starts = range(first + _integer_within("rank", rank, 0, ranks - 1) * size, rows, ranks * size)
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
            if batch_size is None and not phase.step_rows % ranks:  # the largest that fits, up to the planned one
                size = next(fewer for fewer in range(size, 0, -1) if phase.step_rows // ranks % fewer == 0)
            if phase.step_rows % (ranks * size):
                whose = f"the step of phase {phase.name}," if phase.name else "this run's step"
                raise UsageError(
                    f"world_size {ranks} x batch_size {size} does not divide {whose} of {phase.step_rows:,} rows. "
                    "Choose values that do, or run `varprep repeat-epochs` again."
                )
            first = phase.row_of(max(start_step, phase.first_step)) + _integer_within("rank", rank, 0, ranks - 1) * size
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
                yield concatenate_rows(parts, stack=self._has_buckets)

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
        _integer_within("world_size", ranks if world_size is None else world_size, 1),
        _integer_within("batch_size", size if batch_size is None else batch_size, 1),
    )


def _integer_within(name: str, value: Any, least: int, most: int | None = None) -> int:
    number = operator.index(value) if isinstance(value, SupportsIndex) else least - 1
    if number < least or (most is not None and number > most):
        reach = "up" if most is None else f"to {most:,}"
        raise UsageError(f"{name} takes a whole number from {least} {reach}, not {value!r}.")
    return number


def _source_number(manifest: Manifest, source: str | int) -> int:
    """The place in `Manifest.sources` of a source that is given by that place, or by its name."""
    names = [each.name for each in manifest.sources]
    found = [number for number, name in enumerate(names) if source in (number, name)]
    if not found and str(source).startswith("/"):  # a source that was mixed by its absolute path has only the end of it
        found = [number for number, name in enumerate(names) if str(source).endswith(f"/{name}")]
    if len(found) > 1:
        raise UsageError(f"several sources are named {source!r}. Give its number: {words.either(map(str, found))}.")
    if not found:
        choices = words.either(map(repr, dict.fromkeys(names[:12])))
        raise UsageError(
            f"there is no source {source!r}. Give a number below {len(names)}, or a name such as {choices}."
        )
    return found[0]
