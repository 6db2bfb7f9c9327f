"""Parquet, with the columns that the dataset's folder has."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from varprep.base import digests
from varprep.exports.export_format import Exported, ExportFormat, data_files, run_comment
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.store import loader_files
from varprep.store.card import headline, tokenizer_line
from varprep.targets.rendering import render


def write_records(
    records: Iterator[pa.RecordBatch], sink: CheckedWriter, manifest: Manifest, group_rows: int | None = None
) -> None:
    """One Parquet file, with a row group for each record batch, or for each `group_rows` of its rows."""
    from pyarrow.parquet import ParquetWriter

    first = next(records)
    with ParquetWriter(sink, first.schema, compression=manifest.compression or "none") as writer:
        for record in itertools.chain([first], records):
            writer.write_batch(record, group_rows)


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    write_records((render(batch, manifest) for batch in batches), sinks[0], manifest)


def _card(exported: Exported) -> dict[str, bytes]:
    """`load_dataset` keys its cache on the card, which therefore holds a digest of the shards."""
    manifest = exported.manifest
    digest = digests.of_values([shard.files[0].checksum for split in exported.shards.values() for shard in split])
    text = f"# A varprep export\n\n{headline(manifest)}\n{tokenizer_line(manifest)}\n"
    return {"README.md": loader_files.readme(f"varprep export {digest}", manifest.splits, "parquet", text)}


def _settings(exported: Exported) -> list[str]:
    patterns = {split: exported.path(split, "*.parquet") for split in exported.shards}
    return [f"rows = load_dataset('parquet', data_files={patterns})", *run_comment(exported.manifest)]


FORMAT = ExportFormat("columns", data_files(".parquet"), _write, _settings, other_files=_card, is_parquet=True)
