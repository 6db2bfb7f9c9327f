"""Where a reader's rows come from: rendered shards, local or remote, or a plan that is rendered as it is read."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from varprep.base import files, ranges
from varprep.base.arrays import merge_ranges, span_indexes
from varprep.errors import VarprepError
from varprep.model.contents import Batch, Split
from varprep.model.manifest import Manifest
from varprep.model.tokens import scaled_down
from varprep.reader.columns import Columns, View
from varprep.store import mapped
from varprep.store.indexed import placing, plan
from varprep.store.remote_shard import RemoteShard
from varprep.store.save import rendered

_MOST_VIEWED, _MOST_DECOMPRESSED = 4096, 8  # Arrow batches; each of the second kind takes several megabytes
_MOST_PLANS = 16  # shards; each takes a few megabytes
_MOST_REMOTE_SHARDS, _REQUESTS = 256, 16
_RENDER_CELLS = 2**18  # few enough to stay in the processor's cache


class Source(Protocol):
    is_remote: bool

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        """The rows of each of these ascending spans, in parts. All that is remote is fetched before it returns."""


def _pieces_of(starts: Sequence[int], span: slice) -> Iterator[tuple[int, int, int]]:
    """Of parts that begin at `starts`, each that holds rows of `span`, and where those start and stop in it."""
    start = span.start
    while start < span.stop:
        index = bisect.bisect(starts, start) - 1
        stop = min(span.stop, starts[index + 1])
        yield index, start - starts[index], stop - starts[index]
        start = stop


def _starts(counts: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(counts, initial=0))


class MappedRows:
    is_remote = False

    def __init__(self, folder: str, manifest: Manifest, shards: Sequence[mapped.KnownShard]) -> None:
        self._starts, self._shard = _starts([shard.rows for shard in shards]), mapped.mapper(folder, shards)
        cached = functools.lru_cache(_MOST_DECOMPRESSED if manifest.compression else _MOST_VIEWED)
        self._view = cached(lambda shard, index: View(shard.batch(index), manifest.kept_columns))

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        return map(self._parts, spans)

    def _parts(self, span: slice) -> list[Columns]:
        parts = []
        for number, start, stop in _pieces_of(self._starts, span):
            shard = self._shard(number)
            shard.check()
            for index, low, high in _pieces_of(shard.starts, slice(start, stop)):
                parts.append(self._view(shard, index).rows(low, high))
        return parts


class RemoteRows:
    """Rendered rows have no checksums of their parts. So after each read, its shards must be as they were at first."""

    is_remote = True

    def __init__(self, url: str, manifest: Manifest, split: str, versions: Sequence[ranges.Version]) -> None:
        self._url, self._shards, self._versions = url, manifest.splits[split].shards, versions
        self._starts, self._kept = _starts([shard.rows for shard in self._shards]), manifest.kept_columns
        self._opened = functools.lru_cache(_MOST_REMOTE_SHARDS)(
            lambda index, process: RemoteShard(url, self._shards[index], is_compressed=bool(manifest.compression))
        )

    def _shard(self, index: int) -> RemoteShard:
        """A fork opens its own, since one of its parent's threads may have held a shard's lock."""
        return self._opened(index, os.getpid())

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        try:
            rows = self._fetch(spans)
        except files.StoreError:
            raise
        except VarprepError:  # another dataset's bytes look like damage
            self._check_unchanged(spans)
            raise
        self._check_unchanged(spans)
        return rows

    def _check_unchanged(self, spans: Sequence[slice]) -> None:
        for index in {index for span in spans for index, _, _ in _pieces_of(self._starts, span)}:
            if ranges.version(files.join(self._url, self._shards[index].data.path)) != self._versions[index]:
                self._opened.cache_clear()
                raise mapped.replaced(files.redact(self._url))

    def _fetch(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        places: list[list[tuple[tuple[int, int], int, int]]] = []
        wanted: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for span in spans:
            places.append([])
            for number, start, stop in _pieces_of(self._starts, span):
                for index, low, high in _pieces_of(self._shard(number).starts_up_to(stop), slice(start, stop)):
                    places[-1].append(((number, index), low, high))
                    wanted.setdefault((number, index), []).append((low, high))
        with ThreadPoolExecutor(_REQUESTS) as pool:
            records = pool.map(lambda key: self._shard(key[0]).batch(key[1], np.array(wanted[key])), wanted)
            views = {key: View(record, self._kept) for key, record in zip(wanted, records, strict=True)}
        return ([views[key].rows(low, high) for key, low, high in parts] for parts in places)


class PlannedRows:
    def __init__(
        self, manifest: Manifest, counts: Sequence[int], part: Callable[[int], Split], is_remote: bool
    ) -> None:
        """`part` gives each stretch of the plan, and `counts` their rows."""
        self._manifest, self._starts, self._part, self.is_remote = manifest, _starts(counts), part, is_remote

    @classmethod
    def stored(cls, location: str, manifest: Manifest, split: str) -> "PlannedRows":
        tokens, shards = placing.open_store(location, manifest), manifest.splits[split].shards
        if not files.is_url(location):
            mapped.known(location, shards)
        part = functools.lru_cache(_MOST_PLANS)(
            lambda index: plan.read_rows(location, manifest, shards[index], tokens, origin=False)
        )
        return cls(manifest, [shard.rows for shard in shards], part, tokens.is_remote or files.is_url(location))

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        group, count = self._manifest.row_group, self._starts[-1]
        last_group = max(count // group - 1, 0) * group
        starts, stops = np.array([span.start for span in spans]), np.array([span.stop for span in spans])
        ends = np.where(stops > last_group, count, -(-stops // group) * group)
        lows, highs = merge_ranges(np.minimum(starts // group * group, last_group), ends)
        rows = span_indexes(lows, highs - lows)
        bounds = np.searchsorted(rows, self._starts)
        batches: list[Batch] = []
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            chosen = self._part(index).take(rows[bounds[index] : bounds[index + 1]] - self._starts[index])
            chosen.tokens.read_ahead(*chosen.pieces.spans())
            batches += chosen.whole().divided(scaled_down(_RENDER_CELLS, self._manifest.channels), group)
        view = functools.lru_cache(1)(
            lambda index: View(rendered(batches[index], self._manifest), self._manifest.kept_columns)
        )
        firsts, places = _starts(list(map(len, batches))), np.asarray(np.searchsorted(rows, starts))
        return (
            [view(index).rows(low, high) for index, low, high in _pieces_of(firsts, slice(place, place + size))]
            for place, size in zip(places.tolist(), (stops - starts).tolist(), strict=True)
        )
