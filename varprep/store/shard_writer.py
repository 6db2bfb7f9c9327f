"""Writes a split as shards: one task for each, which a second try need not repeat."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import digests, files, large, words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model import checked
from varprep.model.contents import Batch, RowSplit, Split
from varprep.model.manifest import TRAIN, Manifest, StoredFile
from varprep.model.step_rows import step_edges
from varprep.runtime import AHEAD
from varprep.runtime.markers import Outcome, once
from varprep.runtime.resources import Resources
from varprep.store import spill
from varprep.store.publish.output import Output
from varprep.version import __version__

_FLUSHING = 4  # shards


@frozen
class ShardFormat:
    """The files that one shard consists of."""

    names: Callable[[str, int, int], Sequence[str]]
    """Their paths, from the split's name, the shard's index and the number of shards."""
    write: Callable[[Iterator[Batch], Sequence[checked.CheckedWriter], Manifest], None]
    """Fills them from the shard's rows. It may run on another machine."""
    row_bytes: Callable[[Split, Manifest], Ints]
    """About how much room each row takes, before compression."""
    batches: Callable[[Split, int, int, int], Iterator[Batch]] = Split.batches
    """Gives the rows from a start to a stop, in whole groups of the last number."""


@frozen
class Written:
    """Rows `start` to `stop` of a split, as files."""

    start: int
    stop: int
    files: Sequence[StoredFile]
    reused: bool
    """Whether an earlier, stopped run had already written these files."""


def shard_names(split: str, index: int, count: int) -> tuple[str, str]:
    """The paths of a shard and of its provenance, which is hidden so that `datasets` doesn't take it for data."""
    name = f"data-{index:05d}-of-{count:05d}.arrow"
    return f"{split}/{name}", f".provenance/{split}/{name}"


def bytes_of_rows(cells: Ints, size: int) -> Ints:
    """The size in bytes of each row, from its number of cells and the bytes of one cell."""
    return large.compute(lambda some: some.astype(np.int64) * size, cells)


def shard_bounds(sizes: Ints, shard_size: int, unit: int = 1) -> list[tuple[int, int]]:
    """Cut rows of these sizes into the fewest even shards of about `shard_size`, each a whole number of `unit` rows."""
    ends = large.cumsum(sizes)
    ends = ends if unit == 1 else large.copy(ends[min(unit, len(sizes)) - 1 :: unit])
    count = min(-(-int(ends[-1]) // shard_size), len(ends))
    cuts = np.searchsorted(ends, [int(ends[-1]) * index // count for index in range(1, count)]) + 1
    return list(itertools.pairwise(sorted({0, *(cuts[cuts < len(ends)] * unit).tolist(), len(sizes)})))


def plan_key(split: Split, manifest: Manifest) -> str:
    """A digest of all that decides a split's stored tokens. Work is reused only under an equal one."""
    arrays = [split.pieces.hash, split.pieces.start, split.pieces.length, split.cells]
    arrays += [split.rows.order, split.rows.ends] if isinstance(split, RowSplit) else []
    plan = digests.of_parts(np.ascontiguousarray(some) for array in arrays for (some,) in large.each(array))
    return digests.of_values(
        __version__, pa.__version__, manifest.fingerprint, manifest.rows, manifest.token_files, plan
    )


def portable(split: Split, start: int, stop: int, resources: Resources) -> tuple[Split, int, int]:
    """Rows `start` to `stop` in the form that a task takes. For a cluster, that is a split of those rows alone."""
    if not resources.executor.is_cluster:
        return split, start, stop
    part = split.part(start, stop)
    return part.replace(tokens=part.tokens.covering(part.pieces.start)), 0, stop - start


@frozen
class _WriteTask:
    split: Split
    start: int
    stop: int
    names: Sequence[str]
    marker: str


@frozen
class _Writer:
    folder: str
    manifest: Manifest
    format: ShardFormat

    def __call__(self, task: _WriteTask) -> Outcome:
        return once(task.marker, self.folder, lambda: (None, self._write(task)))

    def _write(self, task: _WriteTask) -> list[StoredFile]:
        with contextlib.ExitStack() as stack:
            sinks = [stack.enter_context(checked.checked_writer(self.folder, name)) for name in task.names]
            batches = self.format.batches(task.split, task.start, task.stop, self.manifest.row_group)
            self.format.write(batches, sinks, self.manifest)
        return [sink.stored for sink in sinks]


def write_shards(
    name: str, split: Split, manifest: Manifest, format: ShardFormat, resources: Resources, output: Output
) -> list[Written]:
    """Write one split into the output's folder. The shards of a run end on whole steps."""
    assert output.destination is not None
    sizes, shard_size = format.row_bytes(split, manifest), int(output.options.shard_size)
    phases = manifest.phases if name == TRAIN else ()
    if phases and manifest.changes_step_size:
        edges = step_edges(manifest, len(split))
        steps = shard_bounds(np.add.reduceat(sizes, edges[:-1]), shard_size)
        bounds = [(int(edges[first]), int(edges[last])) for first, last in steps]
    else:
        bounds = shard_bounds(sizes, shard_size, math.lcm(phases[0].step_rows if phases else 1, manifest.row_group))
    del sizes
    key = plan_key(split, manifest)
    ready = spill.sequential(split, resources, key)

    def tasks() -> Iterator[_WriteTask]:
        for index, (start, stop) in enumerate(bounds):
            names = format.names(name, index, len(bounds))
            marker = digests.of_values(key, names, start, stop, manifest.compression)
            yield _WriteTask(
                *portable(ready, start, stop, resources), names, files.join(resources.scratch, f"{marker}.json")
            )

    written, ahead = [], 2 if resources.executor.is_cluster else AHEAD  # a cluster's task brings its pieces along
    outcomes = resources.executor.map(_Writer(output.destination.folder, manifest, format), tasks(), ahead=ahead)
    with resources.progress(f"writing {name}", len(split), "row") as advance, contextlib.closing(outcomes):
        for (start, stop), outcome in zip(bounds, outcomes, strict=True):
            written.append(Written(start, stop, outcome.written, outcome.reused))
            advance(stop - start)
            # Left in the page cache, a large output would crowd out the tokens, and new pages cost more than reused.
            expected = len(bounds) * sum(file.size for file in written[0].files)
            if expected > resources.memory // 4 and not resources.executor.is_cluster:
                _uncache(output.destination.folder, written)
    return written


def write_streams(
    records: Iterable[Sequence[pa.RecordBatch]], sinks: Sequence[checked.CheckedWriter], compression: str | None
) -> None:
    """Write an Arrow stream to each sink. An item of `records` has the next batch of each."""
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    writers: list[pa.RecordBatchStreamWriter] = []
    for batches in records:
        writers = writers or [
            pa.ipc.new_stream(sink, batch.schema, options=options) for sink, batch in zip(sinks, batches, strict=True)
        ]
        for writer, batch in zip(writers, batches, strict=True):
            writer.write_batch(batch)
    for writer in writers:
        writer.close()


def _uncache(folder: str, written: Sequence[Written]) -> None:
    """Send the newest shard to the disk without waiting for it, and forget those before it that have arrived."""
    for shard in written[-_FLUSHING:]:
        for file in shard.files:
            files.uncache(files.join(folder, file.path))


def summary(name: str, written: Sequence[Written], size: int) -> str:
    reused = sum(shard.reused for shard in written)
    resumed = f"; {reused:,} were finished by an earlier attempt" if reused else ""
    return f"wrote {files.redact(name)}: {words.counted(len(written), 'shard')}, {words.size(size)}{resumed}"
