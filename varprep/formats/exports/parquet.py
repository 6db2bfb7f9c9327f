"""Parquet, with the columns that the dataset's folder has."""

import itertools
from collections.abc import Iterator, Sequence

from varprep.base import files, words
from varprep.data.checked import CheckedWriter
from varprep.data.contents import Batch
from varprep.data.manifest import Manifest
from varprep.formats import folder, save
from varprep.formats.card import headline
from varprep.formats.exports.base import Exported, Format, stem
from varprep.formats.shards import ShardFormat


def _names(split: str, index: int, count: int) -> list[str]:
    return [stem(split, index, count) + ".parquet"]


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    from pyarrow.parquet import ParquetWriter

    records = (save.rendered(batch, manifest) for batch in batches)
    first = next(records)
    with ParquetWriter(sinks[0], first.schema, compression=manifest.compression or "none") as writer:
        for record in itertools.chain([first], records):
            writer.write_batch(record)


def _card(manifest: Manifest, digest: str) -> bytes:
    text = f"# A varprep export\n\n{headline(manifest)}\nThe tokenizer is `{manifest.tokenizer.name}`.\n"
    return folder.readme(f"varprep export {digest}", manifest.splits, "parquet", text)


def _settings(exported: Exported) -> list[str]:
    patterns = {split: files.join(exported.name, split, "*.parquet") for split in exported.shard_counts}
    lines = [f"rows = load_dataset('parquet', data_files={patterns})"]
    if run := exported.manifest.run:
        lines.append(
            f"# once and unshuffled: {words.counted(run.steps, 'step')} at batch size {run.batch_size}, "
            f"world size {run.world_size} and accumulation {run.grad_accum}"
        )
    return lines


FORMAT = Format(ShardFormat(_names, _write, save.rendered_bytes), _settings, card=_card, ids_only=False)
