"""From `Contents` to a folder or a pipe. Targets are rendered here and nowhere else."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import digests, files
from varprep.base.arrays import Ints, total
from varprep.data.checked import CheckedWriter
from varprep.data.contents import Batch, Contents, Split
from varprep.data.manifest import MANIFEST, Manifest, Shard, StoredFile
from varprep.formats import folder, provenance, shards, spill
from varprep.formats.card import card
from varprep.formats.describe import describe
from varprep.formats.pipe import PipeWriter
from varprep.formats.shards import ShardFormat
from varprep.formats.targets import rendering_of, short_settings
from varprep.publish.destination import check_room
from varprep.publish.output import Output
from varprep.runtime.resources import Resources

_PROVENANCE_BYTES = 80
_BEST_COMPRESSION = 20  # a ratio that only rows of nearly all padding pass


def to_pipe(contents: Contents, resources: Resources) -> Contents:
    manifest = describe(contents)
    writer = PipeWriter(sys.stdout.buffer, manifest, contents.read_from)
    for name, split in contents.splits.items():
        for batch in spill.sequential(split, resources, shards.plan_key(split, manifest)).batches():
            writer.write(name, batch)
    writer.finish(manifest, contents.attachments)
    return contents.replace(manifest=manifest)


def rendered(batch: Batch, manifest: Manifest) -> pa.RecordBatch:
    columns = rendering_of(manifest).render(batch, manifest)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def rendered_bytes(split: Split, manifest: Manifest) -> Ints:
    return split.cells.astype(np.int64) * (4 * rendering_of(manifest).token_columns)


def _write_arrow(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    options = pa.ipc.IpcWriteOptions(compression=manifest.compression, use_threads=False)
    writers: list[pa.RecordBatchStreamWriter] = []
    for batch in batches:
        records = [rendered(batch, manifest), provenance.to_arrow(batch, manifest)]
        writers = writers or [
            pa.ipc.new_stream(sink, record.schema, options=options) for sink, record in zip(sinks, records, strict=True)
        ]
        for writer, record in zip(writers, records, strict=True):
            writer.write_batch(record)
    for writer in writers:
        writer.close()


_ARROW = ShardFormat(folder.shard_names, _write_arrow, rendered_bytes)


def stored_size(contents: Contents) -> int:
    """About how many bytes the dataset's folder takes, uncompressed."""
    cell = 4 * rendering_of(contents.manifest).token_columns
    splits = contents.splits.values()
    return sum(total(split.cells) * cell + split.ledger.stored.examples * _PROVENANCE_BYTES for split in splits)


def prepare(contents: Contents, output: Output, size: int) -> Manifest:
    """The manifest to write shards under, once it is clear that the destination has room for `size` bytes."""
    destination, compression = (
        output.destination,
        None if output.options.compression == "none" else output.options.compression,
    )
    assert destination is not None
    check_room(destination.folder, size // (_BEST_COMPRESSION if compression else 1), destination.name)
    return dataclasses.replace(describe(contents), compression=compression)


def to_folder(contents: Contents, resources: Resources, output: Output) -> Contents:
    assert output.destination is not None
    manifest, splits, written = prepare(contents, output, stored_size(contents)), {}, []
    for name, split in contents.splits.items():
        made = shards.write_shards(name, split, manifest, _ARROW, resources, output)
        stored = tuple(Shard(shard.stop - shard.start, *shard.files) for shard in made)
        splits[name] = dataclasses.replace(manifest.splits[name], shards=stored)
        written += made
    manifest = dataclasses.replace(manifest, splits=splits)

    others = {**dict(sorted(contents.attachments.items())), **folder.loader_files(manifest, card(manifest))}
    manifest = dataclasses.replace(manifest, other_files=listed(others))
    shard_files = [file.path for shard in written for file in shard.files]
    output.destination.publish(shard_files, others | {MANIFEST: manifest.to_json()})

    size = sum(file.size for file in manifest.stored_files())
    done = contents.replace(manifest=manifest).noting(shards.summary(output.destination.name, written, size))
    return with_settings(done, short_settings(manifest, files.redact(output.destination.name)))


def listed(small_files: Mapping[str, bytes]) -> tuple[StoredFile, ...]:
    return tuple(StoredFile(name, len(data), digests.of_bytes(data)) for name, data in small_files.items())


def with_settings(contents: Contents, settings: Sequence[str]) -> Contents:
    return contents.noting("train with:", *(f"  {line}" for line in settings)) if settings else contents
