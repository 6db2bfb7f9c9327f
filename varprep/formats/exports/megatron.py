"""Megatron's indexed dataset: ids in `.bin`, and where each sequence and document lies in `.idx`."""

import shlex
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import files, words
from varprep.base.arrays import starts_of
from varprep.data.checked import CheckedWriter
from varprep.data.contents import Batch
from varprep.data.manifest import TRAIN, VALIDATION, Manifest
from varprep.data.pieces import Pieces
from varprep.formats.exports import ids
from varprep.formats.exports.base import Exported, Format, stem
from varprep.formats.shards import ShardFormat

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {2: 8, 4: 4}  # bytes an id to Megatron's codes for uint16 and int32
_PATH_FLAGS = {TRAIN: "--train-data-path", VALIDATION: "--valid-data-path"}


def _names(split: str, index: int, count: int) -> list[str]:
    return [stem(split, index, count) + suffix for suffix in (".bin", ".idx")]


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    """A sequence is a piece. A document is as many pieces as follow one another in their example."""
    data, index = sinks
    parts = []
    for batch in batches:
        data.write(ids.packed_ids(batch.ids, manifest))
        parts.append(batch.pieces.with_extras(None))
    pieces, size = Pieces.join(parts), ids.id_bytes(manifest)
    documents = np.append(np.flatnonzero(~ids.continues(pieces)), len(pieces))
    index.write(struct.pack("<9sQBQQ", _MAGIC, _VERSION, _TYPE_CODES[size], len(pieces), len(documents)))
    index.write(np.ascontiguousarray(pieces.length, "<i4"))
    index.write(np.ascontiguousarray(starts_of(pieces.length) * size, "<i8"))
    index.write(np.ascontiguousarray(documents, "<i8"))


def _prefixes(exported: Exported, split: str) -> str:
    """A shell word for the prefixes of all of a split's shards."""
    count = exported.shard_counts[split]
    head, first, *tail = stem(split, 0, count).split("-")
    indexes = first if count == 1 else f"{{{first}..{count - 1:0{len(first)}d}}}"
    return "-".join([shlex.quote(files.join(exported.name, head)), indexes, *tail])


def _settings(exported: Exported) -> list[str]:
    lines = [f"{_PATH_FLAGS[split]} {_prefixes(exported, split)}" for split in exported.shard_counts]
    tokenizer = shlex.quote(exported.manifest.tokenizer.name)
    return [*lines, f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {tokenizer}"]


def _warnings(exported: Exported) -> list[str]:
    manifest, found = exported.manifest, []
    if manifest.rows:
        lost = f"rows, their order and their {words.counted(manifest.run.epochs, 'epoch')}" if manifest.run else "rows"
        found.append(
            f"Megatron shuffles, packs and repeats the sequences itself, so it won't keep these {lost}. "
            "Export the examples instead."
        )
    elif manifest.sort:
        found.append(f"Megatron shuffles the sequences, which undoes the sort by {manifest.sort.by}.")
    if split := exported.contents.train.ledger.split.examples:
        found.append(
            f"Megatron shuffles the pieces of {words.counted(split, 'split example')} apart, and runs each into other "
            "text with no EOS between. It takes any length, so export the examples unsplit."
        )
    return found


FORMAT = Format(ShardFormat(_names, _write, ids.row_bytes), _settings, _warnings)
