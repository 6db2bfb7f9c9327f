"""A split example's pieces lie in any rows of any shards. They are read once more, in the example's own order."""

import contextlib
import itertools
import os
from collections.abc import Sequence

import numpy as np
import xxhash

from varprep.base import files
from varprep.base.arrays import Ints, ends_of, run_sums
from varprep.base.frozen import frozen
from varprep.base.large import stretches
from varprep.model.pieces import Pieces
from varprep.runtime import Executor

_TASK_TOKENS = 2**22
_OPEN_FILES = 16  # for each worker, of the 1,024 or 256 that a process may have


@frozen
class Rereader:
    shard_ends: Ints
    ids_files: Sequence[str]
    executor: Executor

    def hashes(self, pieces: Pieces, rows: Ints, counts: Ints) -> Ints:
        """The hash of each example, which is the next `counts` of the pieces."""
        shards, ends = np.searchsorted(self.shard_ends, rows, side="right"), np.append(0, ends_of(counts))
        columns = shards, pieces.start, 4 * pieces.length.astype(np.int64)
        tasks = (
            (counts[low:high], np.stack([column[ends[low] : ends[high]] for column in columns], axis=1))
            for low, high in stretches(run_sums(pieces.length, counts), _TASK_TOKENS)
        )
        return np.concatenate(list(self.executor.map(_Hasher(self.ids_files), tasks)))


@frozen
class _Hasher:
    paths: Sequence[str]

    def __call__(self, task: tuple[Ints, Ints]) -> Ints:
        counts, spans = task[0].tolist(), iter(task[1].tolist())
        digests, hasher = np.empty(len(counts), np.uint64), xxhash.xxh3_64()
        opened: dict[int, int] = {}
        with contextlib.ExitStack() as stack:

            def read(shard: int, start: int, size: int) -> bytes:
                if shard not in opened:
                    if files.is_url(self.paths[shard]):
                        return files.read(self.paths[shard], start, start + size)
                    if len(opened) == _OPEN_FILES:
                        stack.close()
                        opened.clear()
                    opened[shard] = os.open(self.paths[shard], os.O_RDONLY)
                    stack.callback(os.close, opened[shard])
                return os.pread(opened[shard], size, start)

            for example, count in enumerate(counts):
                hasher.reset()
                for span in itertools.islice(spans, count):
                    hasher.update(read(*span))
                digests[example] = hasher.intdigest()
        return digests
