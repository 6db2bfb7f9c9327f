"""MosaicML's MDS shards and `index.json`, with the columns that the dataset's folder has.

A shard is its number of rows, the offset of each row and of the end, and then the rows. A row is the size of each value
whose size varies, and then all its values. Every count, offset and size is a uint32.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from varprep.base import arrow, files
from varprep.base.arrays import Ints, copy_spans, ends_of, starts_of, total
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.exports.export_format import Exported, ExportFormat, data_files, run_comment
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import TRAIN, Manifest
from varprep.targets import advice
from varprep.targets.rendering import render

_VERSION = 2
_UINT32 = 2

_Field = tuple[NDArray[np.uint8], Ints]
"""Some bytes of every row, end to end, and how many each row has."""


@frozen
class _MdsColumn:
    encoding: str
    size: int | None
    """The bytes of one value, where all have as many."""
    fields: list[_Field]


def _field(values: NDArray[Any], counts: Ints | None = None) -> _Field:
    counts = np.ones(len(values), np.int64) if counts is None else counts
    values = np.ascontiguousarray(values)
    return values.reshape(-1).view(np.uint8), counts * (values.itemsize * math.prod(values.shape[1:]))


def _column(column: pa.Array, is_kept: bool) -> _MdsColumn:
    item = column.type
    while pa.types.is_nested(item):
        item = item.value_type
    if is_kept or not (pa.types.is_integer(item) or pa.types.is_floating(item)):
        texts = [orjson.dumps(value) for value in column.to_pylist()]  # MDS has no booleans or nulls
        return _MdsColumn("json", None, [(np.frombuffer(b"".join(texts), np.uint8), np.array(list(map(len, texts))))])
    if not pa.types.is_nested(column.type):
        values = arrow.numbers(column)
        return _MdsColumn(values.dtype.name, values.itemsize, [_field(values)])
    values, lengths = arrow.lists(column)
    encoding, body = f"ndarray:{values.dtype.name}", _field(values, lengths)
    if pa.types.is_fixed_size_list(column.type):
        shape = ",".join(map(str, (column.type.list_size, *values.shape[1:])))
        return _MdsColumn(f"{encoding}:{shape}", values.nbytes // len(column), [body])
    # An array of no fixed shape begins with its number of axes, the type of their sizes, and those sizes.
    axes = [lengths, *(np.full(len(column), size) for size in values.shape[1:])]
    head = _field(np.full(len(column), len(axes) << 2 | _UINT32, np.uint8))
    return _MdsColumn(encoding, None, [head, *(_field(sizes.astype("<u4")) for sizes in axes), body])


def _columns(batch: Batch, manifest: Manifest) -> dict[str, _MdsColumn]:
    record = render(batch, manifest)
    return {name: _column(record[name], name in manifest.kept_columns) for name in sorted(record.schema.names)}


def _rows(batch: Batch, manifest: Manifest) -> _Field:
    columns = _columns(batch, manifest).values()
    varying = [np.sum([sizes for _, sizes in column.fields], axis=0) for column in columns if column.size is None]
    fields = [_field(sizes.astype("<u4")) for sizes in varying] + [f for column in columns for f in column.fields]
    row_sizes = np.sum([sizes for _, sizes in fields], axis=0)
    data, places = np.empty(total(row_sizes), np.uint8), starts_of(row_sizes)
    for values, sizes in fields:
        copy_spans(values, starts_of(sizes), sizes, data, places)
        places += sizes
    return data, row_sizes


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    parts = [_rows(batch, manifest) for batch in batches]
    sizes = np.concatenate([sizes for _, sizes in parts])
    offsets = 4 * (len(sizes) + 2) + np.append(0, ends_of(sizes))
    if offsets[-1] >= 2**32:
        raise UsageError("an MDS shard holds at most 4 GiB, in whole steps. Lower --shard-size or the batch size.")
    sinks[0].write(np.append(len(sizes), offsets).astype("<u4"))
    for data, _ in parts:
        sinks[0].write(data)


def _indexes(exported: Exported) -> dict[str, bytes]:
    columns = _columns(next(exported.contents.train.batches(0, 1)), exported.manifest)
    shared = {
        "version": _VERSION,
        "format": "mds",
        "column_names": list(columns),
        "column_encodings": [column.encoding for column in columns.values()],
        "column_sizes": [column.size for column in columns.values()],
        "hashes": ["xxh128"],
        **dict.fromkeys(["compression", "size_limit", "zip_data"]),
    }
    indexes = {}
    for split, shards in exported.shards.items():
        entries = []
        for shard in shards:
            (file,) = shard.files
            data = {"basename": os.path.basename(file.path), "bytes": file.size, "hashes": {"xxh128": file.checksum}}
            entries.append({**shared, "raw_data": data, "samples": shard.stop - shard.start})
        indexes[f"{split}/index.json"] = json.dumps({"version": _VERSION, "shards": entries}).encode()
    return indexes


def _settings(exported: Exported) -> list[str]:
    manifest, run = exported.manifest, exported.manifest.run
    is_ordered = advice.has_order(manifest) if manifest.rows else bool(manifest.sort)
    place = "remote" if files.is_url(exported.name) else "local"
    lines = []
    for split in exported.shards:
        arguments = {place: repr(exported.name), "split": repr(split), "shuffle": split == TRAIN and not is_ordered}
        arguments["batch_size"] = run.batch_size if run else "BATCH_SIZE"
        if is_ordered:
            arguments["num_canonical_nodes"] = 1  # or each node starts at another part of the data
        lines.append(f"{split} = {advice.call('StreamingDataset', arguments)}")
    return lines + run_comment(manifest)


FORMAT = ExportFormat("columns", data_files(".mds"), _write, _settings, other_files=_indexes, largest_shard=2**31)
