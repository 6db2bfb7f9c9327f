"""Reading examples' tokens as tasks. Each task leaves an array in scratch space, so a stopped run can resume."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from varprep.base import digests, files, hashes, large
from varprep.base.arrays import Ints, ends_of, span_indexes, starts_of, total
from varprep.base.frozen import frozen
from varprep.base.large import stretches
from varprep.curate.whole_examples import ExampleSpans, WholeExamples
from varprep.model import checked
from varprep.model.tokens import TokenArrays, Tokens
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources
from varprep.version import __version__

TASK_TOKENS = 2**21
_BATCH_TOKENS = 2**16
"""What is worked on at once, so that its arrays stay in the processor's cache."""


@frozen
class ScannedTokens:
    """Some examples' tokens, end to end."""

    tokens: TokenArrays
    roles: Ints
    """The stored `Role` of each token."""
    lengths: Ints
    first: int
    """The index of the batch's first example among the examples of its task."""
    forks: Ints
    """The tokens at which an example's next branch begins, such as the rejected answer of a pair."""
    image_starts: Ints
    image_ids: Ints

    def image_hashes(self, starts: Ints, stops: Ints) -> Ints:
        """A hash of the images in each of these spans of its tokens, or 0."""
        firsts = np.searchsorted(self.image_starts, starts)
        counts = np.searchsorted(self.image_starts, stops) - firsts
        return hashes.of_lists(self.image_ids[span_indexes(firsts, counts)], counts)

    @property
    def images(self) -> Ints:
        """For each example, its `Pieces.image_hashes`."""
        if not len(self.image_ids):
            return np.zeros(len(self.lengths), np.uint64)
        return self.image_hashes(starts_of(self.lengths), ends_of(self.lengths))


Work = Callable[..., Ints]
"""Is given `ScannedTokens` for each side of the scan, and gives an array. A task joins those end to end."""


@frozen
class ScanResult:
    """The result of one task."""

    path: str
    _order: Ints | None
    _span: slice

    @property
    def chosen(self) -> Ints:
        """The places, in what the scan was given, of the examples that the task read."""
        return _places(self._order, self._span)

    def load(self) -> Ints:
        return np.asarray(np.load(io.BytesIO(files.read(self.path))))


@frozen
class _ScanTask:
    work: Work
    tokens: Tokens
    folder: str
    key: str

    def __call__(self, sides: Sequence[ExampleSpans]) -> str:
        arrays = [np.ascontiguousarray(array) for side in sides for array in vars(side).values()]
        name = digests.of_bytes(self.key.encode(), *arrays)

        def write() -> tuple[None, list[Any]]:
            with checked.checked_writer(self.folder, f"{name}.npy") as sink:
                np.save(sink, np.asfortranarray(self._results(sides)))
            return None, [sink.stored]

        once(files.join(self.folder, f"{name}.json"), self.folder, write)
        return files.join(self.folder, f"{name}.npy")

    def _results(self, sides: Sequence[ExampleSpans]) -> Ints:
        for side in sides:
            self.tokens.read_ahead(side.starts, side.sizes)
        sizes = np.sum([side.lengths for side in sides], axis=0)
        batches = (self._batches(side, stretches(sizes, _BATCH_TOKENS)) for side in sides)
        results = list(map(self.work, *batches))
        return np.concatenate(results)

    def _batches(self, side: ExampleSpans, parts: Sequence[tuple[int, int]]) -> Iterator[ScannedTokens]:
        tokens, roles = self.tokens.gather(side.starts, side.sizes), np.repeat(side.segment_roles, side.segment_lengths)
        ends = np.append(0, ends_of(side.lengths))
        images = np.flatnonzero(side.segment_images)
        image_starts, image_ids = starts_of(side.segment_lengths)[images], side.segment_images[images]
        for low, high in parts:
            own = slice(ends[low], ends[high])
            forks = side.forks[slice(*np.searchsorted(side.forks, (own.start, own.stop)))] - own.start
            shown = slice(*np.searchsorted(image_starts, (own.start, own.stop)))
            starts = image_starts[shown] - own.start
            yield ScannedTokens(tokens[own], roles[own], side.lengths[low:high], low, forks, starts, image_ids[shown])


@frozen
class Scanner:
    resources: Resources
    key: str
    """A digest of the dataset and of the options that decide a result."""

    def scan(self, label: str, work: Work, examples: WholeExamples, *sides: Ints) -> Iterator[ScanResult]:
        """Call `work` on the examples that a side lists. With two sides, it gets both examples of each pair.

        `label` must tell `work` from any other under this key.
        """
        if not len(sides[0]):
            return
        order = _by_address(large.take(examples.firsts.start, sides[0]))
        sizes = large.take(examples.lengths, sides[0] if order is None else large.take(sides[0], order))
        # A task holds some numbers for each example too, so very short ones count as longer.
        costs = large.compute(lambda some: np.maximum(some, TASK_TOKENS // large.CHUNK), sizes)
        parts = [slice(*part) for part in stretches(costs, TASK_TOKENS // len(sides))]
        key = digests.of_values(__version__, self.key, label)
        task = _ScanTask(work, examples.tokens, self.resources.scratch, key)
        items = ([examples.spans(side[_places(order, part)]) for side in sides] for part in parts)
        results = self.resources.executor.map(task, items, holds_gil=True)
        with contextlib.closing(results), self.resources.progress(label, total(sizes), "token") as advance:
            for part, path in zip(parts, results, strict=True):
                yield ScanResult(path, order, part)
                advance(total(sizes[part]))

    def each(self, label: str, work: Work, dtype: Any, examples: WholeExamples, *sides: Ints) -> Ints:
        """For `work` that gives one value for each example or pair: all those values."""
        values = large.zeros(len(sides[0]), dtype)
        for scanned in self.scan(label, work, examples, *sides):
            values[scanned.chosen] = scanned.load()
        return values


def read_column(path: str, rows: int, columns: int, column: int, size: int) -> Ints:
    """One column of a task's table of uint64, whose file has `size` bytes. Columns lie one after the other."""
    start = size - 8 * rows * (columns - column)
    return np.frombuffer(files.read(path, start, start + 8 * rows), np.uint64)


def _by_address(starts: Ints) -> Ints | None:
    """The order in which a cold disk is read from front to back. None if it is this one."""
    return None if large.is_sorted(starts) else large.argsort(starts)


def _places(order: Ints | None, span: slice) -> Ints:
    return np.arange(span.start, span.stop) if order is None else order[span]
