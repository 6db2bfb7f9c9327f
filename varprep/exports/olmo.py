"""OLMo-core's arrays: ids in a `.npy` with no header, document bounds in a `.csv.gz`, any mask in another `.npy`."""

import gzip
from collections.abc import Iterator, Sequence

import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import ends_of
from varprep.exports import ids
from varprep.exports.export_format import Exported, ExportFormat, lost_sort, refuse_rows, shard_number
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice


def _paths(manifest: Manifest, split: str, index: int, count: int) -> list[str]:
    number = shard_number(index, count)
    mask = [f"{split}/mask-{number}.npy"] if manifest.has_mask else []
    return [f"{split}/data-{number}.npy", f"{split}/data-{number}.csv.gz", *mask]


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    from pyarrow import csv

    (data, index, *masks), lines, count = sinks, pa.BufferOutputStream(), 0
    for batch in batches:
        data.write(ids.stored_ids(batch, manifest))
        for mask in masks:
            mask.write(manifest.example_kind.trained_tokens(batch.pieces, batch.mask))
        ends = count + ends_of(batch.pieces.length)
        documents = pa.record_batch([arrow.flat(ends - batch.pieces.length), arrow.flat(ends)], ["start", "end"])
        csv.write_csv(documents, lines, csv.WriteOptions(include_header=False))
        count += len(batch.ids)
    index.write(gzip.compress(lines.getvalue().to_pybytes(), compresslevel=1, mtime=0))


def _settings(exported: Exported) -> list[str]:
    manifest, tokenizer = exported.manifest, exported.manifest.tokenizer
    facts = {"vocab_size": tokenizer.vocab_size, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    lines = [f"tokenizer = {advice.call('TokenizerConfig', facts)}"]
    longest = max(int(split.pieces.length.max()) for split in exported.contents.splits.values())
    for split in exported.shards:
        config = "NumpyFSLDatasetConfig"
        arguments: dict[str, object] = {
            "paths": [exported.path(split, "data-*.npy")],
            "expand_glob": True,
            "tokenizer": "tokenizer",
            "dtype": f"NumpyDatasetDType.uint{8 * ids.id_bytes(manifest)}",  # or it guesses from the vocabulary
            "sequence_length": "SEQUENCE_LENGTH",
        }
        if manifest.has_mask:
            config = "NumpyPackedFSLDatasetConfig"
            arguments |= {
                "sequence_length": 1 << (longest - 1).bit_length(),  # it takes powers of 2, and cuts longer examples
                "label_mask_paths": [exported.path(split, "mask-*.npy")],
                "generate_doc_lengths": True,
                "use_array_if_local": False,  # or it ignores the index, and ends a document at every EOS
            }
        lines.append(f"{split} = {advice.call(config, arguments)}")
    return lines


FORMAT = ExportFormat(
    "ids and mask",
    _paths,
    _write,
    _settings,
    lambda exported: lost_sort(exported.manifest, "OLMo-core"),
    lambda manifest: refuse_rows(manifest, "OLMo-core"),
)
