"""`RowSource` gives a reader its rows. Here are those that belong to no layout."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from varprep.base.arrays import Ints, merge_ranges, span_indexes
from varprep.base.large import stretches
from varprep.model.contents import Batch, Split
from varprep.model.manifest import Manifest
from varprep.model.row_schema import with_usual_names
from varprep.model.tokens import scaled_down
from varprep.store.numpy_rows import Columns, NumpyView
from varprep.targets.rendering import render

_GATHER_CELLS = 2**24  # more than a reader asks for at once, so that remote tokens take one round of requests
_BATCH_CELLS = 2**18  # few enough to stay in the processor's cache


class RowSource(Protocol):
    is_remote: bool

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        """The rows of each of these ascending spans, in parts. All that is remote is fetched before it returns."""


def overlaps(starts: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Which of the parts that begin at `starts` hold rows `start` to `stop`, and where those lie within each."""
    while start < stop:
        index = bisect.bisect(starts, start) - 1
        end = min(stop, starts[index + 1])
        yield index, start - starts[index], end - starts[index]
        start = end


def gather_rows(split: Split, rows: Ints, manifest: Manifest) -> Iterator[Batch]:
    """These rows with their tokens, in small batches."""
    gathered, batched = (scaled_down(cells, manifest.channels) for cells in (_GATHER_CELLS, _BATCH_CELLS))
    for low, high in stretches(split.cells[rows], gathered, manifest.row_group):
        chosen = split.take(rows[low:high])
        chosen.tokens.read_ahead(*chosen.pieces.spans())
        yield from chosen.whole().divided(batched, manifest.row_group)


class PlannedRows:
    """Renders rows as they are read. `plan_of` gives each shard's plan, over its tokens."""

    def __init__(
        self, manifest: Manifest, shard_starts: Sequence[int], plan_of: Callable[[int], Split], *, is_remote: bool
    ) -> None:
        self._manifest, self._starts, self._plan_of, self.is_remote = manifest, shard_starts, plan_of, is_remote

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        starts, stops = np.array([span.start for span in spans]), np.array([span.stop for span in spans])
        rows, manifest = self._whole_groups(starts, stops), self._manifest
        bounds = np.searchsorted(rows, self._starts)
        batches: list[Batch] = []
        for shard in np.flatnonzero(np.diff(bounds)).tolist():
            within = rows[bounds[shard] : bounds[shard + 1]] - self._starts[shard]
            batches += gather_rows(self._plan_of(shard), within, manifest)
        view = functools.lru_cache(1)(lambda index: NumpyView(render(batches[index], manifest), manifest.kept_columns))
        batch_starts, places = [0, *itertools.accumulate(map(len, batches))], np.asarray(np.searchsorted(rows, starts))
        return (
            [view(index).rows(low, high) for index, low, high in overlaps(batch_starts, place, place + size)]
            for place, size in zip(places.tolist(), (stops - starts).tolist(), strict=True)
        )

    def _whole_groups(self, starts: Ints, stops: Ints) -> Ints:
        """The rows of these spans, and all that are rendered together with them. Leftovers join the last group."""
        group, count = self._manifest.row_group, self._starts[-1]
        last_group = max(count // group - 1, 0) * group
        ends = np.where(stops > last_group, count, -(-stops // group) * group)
        lows, highs = merge_ranges(np.minimum(starts // group * group, last_group), ends)
        return span_indexes(lows, highs - lows)


class ChosenRows:
    """Some ascending rows of `whole`, numbered from 0."""

    def __init__(self, whole: RowSource, rows: Ints) -> None:
        self._whole, self._rows, self.is_remote = whole, rows, whole.is_remote

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        runs = [_consecutive_runs(self._rows[span]) for span in spans]
        found = self._whole.read(list(itertools.chain.from_iterable(runs)))
        return ([part for parts in itertools.islice(found, len(some)) for part in parts] for some in runs)


class UsuallyNamedRows:
    def __init__(self, rows: RowSource) -> None:
        self._rows, self.is_remote = rows, rows.is_remote

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        return (list(map(with_usual_names, parts)) for parts in self._rows.read(spans))


def _consecutive_runs(rows: Ints) -> list[slice]:
    return [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]
