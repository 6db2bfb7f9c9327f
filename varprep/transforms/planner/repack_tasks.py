"""Repacks the pools of a run's epochs as tasks, which a cluster can share and a second try need not repeat."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from varprep.base import digests, files
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model import checked
from varprep.model.manifest import StoredFile
from varprep.plan.rows import Rows
from varprep.plan.steps import RowPool
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources
from varprep.version import __version__

TASK_PIECES = 1 << 19
"""Each pool has a seed of its own, so how many share a task changes nothing in the plan."""


def as_tasks(resources: Resources, pools: Iterator[RowPool]) -> Generator[Rows, None, None]:
    """The rows of each pool, in order. Less work than one task's is done here, and leaves no file."""
    bundles = _bundles(pools)
    first = list(itertools.islice(bundles, 2))
    if len(first) < 2:
        yield from (pool.repacked() for bundle in first for pool in bundle)
        return
    results = resources.executor.map(_Repacking(resources.scratch), itertools.chain(first, bundles), ahead=2)
    with contextlib.closing(results), resources.progress("planning", None, "row") as advance:
        for rows in itertools.chain.from_iterable(results):
            yield rows
            advance(len(rows))


def _bundles(pools: Iterator[RowPool]) -> Iterator[list[RowPool]]:
    """The first bundles are smaller, so that a short run keeps all workers busy too."""
    bundle, pieces, before = [], 0, 0
    for pool in pools:
        bundle.append(pool)
        if (pieces := pieces + len(pool.rows.order)) >= min(max(TASK_PIECES, before) // 8, TASK_PIECES):
            yield bundle
            bundle, pieces, before = [], 0, before + pieces
    if bundle:
        yield bundle


@frozen
class _Repacking:
    folder: str

    def __call__(self, pools: Sequence[RowPool]) -> list[Rows]:
        given = [array for pool in pools for array in (pool.rows.order, pool.rows.ends)]
        arrays = digests.of_bytes(*given, *(pool.repacker.lengths for pool in pools))
        name = digests.of_values(__version__, np.__version__, [pool.settings for pool in pools], arrays)
        kind = np.min_scalar_type(max(int(array.max()) for array in given))

        def repack() -> tuple[None, list[StoredFile]]:
            made = [array for rows in map(RowPool.repacked, pools) for array in (rows.order, rows.ends)]
            return None, [checked.write(self.folder, f"{name}.rows", np.concatenate(made).astype(kind).tobytes())]

        once(files.join(self.folder, f"{name}.json"), self.folder, repack)
        # Repacking keeps the numbers of pieces and of rows, so the arrays are as long as those given.
        stored: Ints = np.frombuffer(files.read(files.join(self.folder, f"{name}.rows")), kind).astype(np.int64)
        parts = np.split(stored, np.cumsum(list(map(len, given)))[:-1])
        return list(map(Rows, parts[::2], parts[1::2]))
