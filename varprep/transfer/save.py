"""From `Contents` to a folder or a pipe. Targets are rendered here and nowhere else."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from varprep import digests, files, words
from varprep.arrays import Ints, ends_of, total
from varprep.execute.markers import once
from varprep.store import checked, folder, provenance
from varprep.store.contents import Contents, Split
from varprep.store.manifest import MANIFEST, TRAIN, Manifest, Shard, StoredFile
from varprep.store.pipe import PipeWriter
from varprep.targets import layout_of, trainer_settings
from varprep.transfer import spill
from varprep.transfer.card import card
from varprep.transfer.describe import describe
from varprep.transfer.destination import check_room
from varprep.transfer.job import Job
from varprep.version import __version__

_PROVENANCE_BYTES = 80
_BEST_COMPRESSION = 20  # a ratio that only rows of nearly all padding pass


def shard_bounds(sizes: Ints, shard_size: int, unit: int = 1) -> list[tuple[int, int]]:
    """Cut rows of these sizes into the fewest even shards of about `shard_size`, each a whole number of `unit` rows."""
    ends = ends_of(sizes)[unit - 1 :: unit]
    count = min(-(-int(ends[-1]) // shard_size), len(ends))
    cuts = np.searchsorted(ends, [int(ends[-1]) * index // count for index in range(1, count)]) + 1
    return list(itertools.pairwise(sorted({0, *(cuts * unit).tolist(), len(sizes)})))


def plan_key(split: Split, manifest: Manifest) -> str:
    """A digest of all that decides a split's stored tokens. Work is reused only under an equal one."""
    arrays = [split.pieces.hash, split.pieces.start, split.pieces.length, split.cells]
    arrays += [split.rows.order, split.rows.ends] if split.rows else []
    plan = digests.of_bytes(*map(np.ascontiguousarray, arrays))
    return digests.of_values(__version__, pa.__version__, manifest.fingerprint, manifest.rows, plan)


def portable(split: Split, start: int, stop: int, job: Job) -> tuple[Split, int, int]:
    """Rows `start` to `stop` in the form that a task takes. For a cluster, that is a split of those rows alone."""
    if not job.executor.is_cluster:
        return split, start, stop
    part = split.part(start, stop)
    return part.replace(tokens=part.tokens.covering(part.pieces.start)), 0, stop - start


def to_pipe(contents: Contents, job: Job) -> Contents:
    manifest = describe(contents)
    writer = PipeWriter(sys.stdout.buffer, manifest, contents.read_from)
    for name, split in contents.splits.items():
        for batch in spill.sequential(split, job, plan_key(split, manifest)).batches():
            writer.write(name, batch)
    writer.finish(manifest, contents.attachments)
    return contents.replace(manifest=manifest)


@dataclass(frozen=True)
class _ShardTask:
    split: Split
    start: int
    stop: int
    names: tuple[str, str]
    marker: str


@dataclass(frozen=True)
class _ShardWriter:
    folder: str
    manifest: Manifest

    def __call__(self, task: _ShardTask) -> tuple[Shard, bool]:
        outcome = once(task.marker, self.folder, lambda: (None, self._write(task)))
        return Shard(task.stop - task.start, *outcome.written), outcome.reused

    def _write(self, task: _ShardTask) -> list[StoredFile]:
        render = layout_of(self.manifest).render
        options = pa.ipc.IpcWriteOptions(compression=self.manifest.compression, use_threads=False)
        with contextlib.ExitStack() as stack:
            sinks = [stack.enter_context(checked.creating(self.folder, name)) for name in task.names]
            writers: list[pa.RecordBatchStreamWriter] = []
            for batch in task.split.batches(task.start, task.stop):
                columns = render(batch, self.manifest)
                records = [
                    pa.RecordBatch.from_arrays(list(columns.values()), list(columns)),
                    provenance.to_arrow(batch, self.manifest),
                ]
                writers = writers or [
                    pa.ipc.new_stream(sink, record.schema, options=options)
                    for sink, record in zip(sinks, records, strict=True)
                ]
                for writer, record in zip(writers, records, strict=True):
                    writer.write_batch(record)
            for writer in writers:
                writer.close()
        return [sink.stored for sink in sinks]


def stored_size(contents: Contents) -> int:
    """About how many bytes the dataset's folder takes, uncompressed."""
    cell = 4 * layout_of(contents.manifest).token_columns
    splits = contents.splits.values()
    return sum(total(split.cells) * cell + split.ledger.stored.examples * _PROVENANCE_BYTES for split in splits)


def to_folder(contents: Contents, job: Job) -> Contents:
    destination, compression = job.destination, None if job.options.compression == "none" else job.options.compression
    assert destination is not None
    manifest = dataclasses.replace(describe(contents), compression=compression)
    check_room(destination.folder, stored_size(contents) // (_BEST_COMPRESSION if compression else 1), destination.name)
    splits, reused = {}, 0
    for name, split in contents.splits.items():
        shards = []
        with job.progress(f"writing {name}", len(split), "row") as advance:
            tasks = _tasks(name, split, manifest, job)
            with contextlib.closing(job.executor.map(_ShardWriter(destination.folder, manifest), tasks)) as results:
                for shard, was_there in results:
                    shards.append(shard)
                    reused += was_there
                    advance(shard.rows)
        splits[name] = dataclasses.replace(manifest.splits[name], shards=tuple(shards))
    manifest = dataclasses.replace(manifest, splits=splits)

    others = {**dict(sorted(contents.attachments.items())), **folder.loader_files(manifest, card(manifest))}
    listed = [StoredFile(name, len(data), digests.of_bytes(data)) for name, data in others.items()]
    manifest = dataclasses.replace(manifest, other_files=tuple(listed))
    shard_files = [file.path for file in manifest.stored_files() if file.path not in others]
    destination.publish(shard_files, others | {MANIFEST: manifest.to_json()})

    count, size = len(shard_files) // 2, words.size(sum(file.size for file in manifest.stored_files()))
    resumed = f"; {reused:,} were finished by an earlier try" if reused else ""
    done = contents.replace(manifest=manifest).noting(
        f"wrote {files.redact(destination.name)}: {words.counted(count, 'shard')}, {size}{resumed}"
    )
    settings = trainer_settings(manifest)
    return done.noting("train with:", *(f"  {line}" for line in settings)) if settings else done


def _tasks(name: str, split: Split, manifest: Manifest, job: Job) -> Iterator[_ShardTask]:
    unit = manifest.run.step_rows if manifest.run and name == TRAIN else 1
    cells_per_shard = max(1, int(job.options.shard_size) // (4 * layout_of(manifest).token_columns))
    bounds, key = shard_bounds(split.cells, cells_per_shard, unit), plan_key(split, manifest)
    ready = spill.sequential(split, job, key)

    def tasks() -> Iterator[_ShardTask]:
        for index, (start, stop) in enumerate(bounds):
            names = folder.shard_names(name, index, len(bounds))
            marker = digests.of_values(key, names, start, stop, manifest.compression)
            yield _ShardTask(*portable(ready, start, stop, job), names, files.join(job.scratch, f"{marker}.json"))

    return tasks()
