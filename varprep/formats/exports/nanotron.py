"""datatrove's token files, which nanotron reads in windows of `seq_len + 1`, dropping each file's remainder."""

import json
from collections.abc import Iterator, Sequence

from varprep.base import files, words
from varprep.base.arrays import ends_of
from varprep.data.checked import CheckedWriter
from varprep.data.contents import Batch
from varprep.data.manifest import TRAIN, Manifest
from varprep.errors import UsageError
from varprep.formats.exports import ids
from varprep.formats.exports.base import Exported, Format, stem
from varprep.formats.shards import ShardFormat


def _names(split: str, index: int, count: int) -> list[str]:
    return [stem(split, index, count) + suffix for suffix in (".ds", ".ds.index", ".ds.metadata")]


def _check(manifest: Manifest) -> None:
    if manifest.rows and manifest.rows.target != "nanotron":
        raise UsageError(
            f"nanotron reads full windows of --seq-len + 1 tokens, and these rows are for {manifest.rows.target}. "
            "Make them with `varprep pack --target nanotron`."
        )


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    data, index, metadata = sinks
    count = 0
    for batch in batches:
        data.write(ids.packed_ids(batch.ids, manifest))
        index.write((count + ends_of(batch.pieces.length)).astype("<u8"))
        count += len(batch.ids)
    lines = f"{manifest.tokenizer.name}|{ids.id_bytes(manifest)}\n{count}\n{words.counted(count, 'token')}"
    metadata.write(lines.encode("utf-8", "surrogateescape"))


def _settings(exported: Exported) -> list[str]:
    """Keys of nanotron's YAML. Its reader may search subfolders, so it is given one split's folder."""
    shape, run = exported.manifest.rows, exported.manifest.run
    folder = json.dumps(files.join(exported.name, TRAIN), ensure_ascii=False)
    lines = [f"dataset: {{dataset_folder: {folder}, shuffle_files: false}}"]
    if shape and run:
        lines += [
            f"tokens: {{sequence_length: {shape.seq_len}, train_steps: {run.steps}, "
            f"micro_batch_size: {run.batch_size}, batch_accumulation_per_replica: {run.grad_accum}}}",
            f"parallelism: {{dp: {run.world_size}}}",
        ]
    elif shape:
        lines.append(f"tokens: {{sequence_length: {shape.seq_len}}}")
    return lines


def _warnings(exported: Exported) -> list[str]:
    if exported.manifest.rows:
        return []
    return [
        "nanotron reads these examples unshuffled, and skips what is left of each file after its last whole window. "
        "For an exact run, put `varprep pack --target nanotron` and `varprep repeat-epochs` before this."
    ]


FORMAT = Format(ShardFormat(_names, _write, ids.row_bytes), _settings, _warnings, _check)
