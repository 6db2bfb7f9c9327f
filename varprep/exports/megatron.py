"""Megatron's indexed dataset: ids in `.bin`, and where each sequence and document lies in `.idx`."""

import shlex
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import words
from varprep.base.arrays import Bools, starts_of
from varprep.exports import ids
from varprep.exports.export_format import Exported, ExportFormat, data_files, lost_sort
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.model.pieces import Pieces

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {2: 8, 4: 4}  # bytes an id to Megatron's codes for uint16 and int32
_PATH_FLAGS = {TRAIN: "--train-data-path", VALIDATION: "--valid-data-path"}


def _continues(pieces: Pieces) -> Bools:
    """Which pieces go on where the one before them ends, in the same example."""
    follows = pieces.offset[1:] == pieces.last_span()[1][:-1]
    for column in (pieces.example, pieces.source, pieces.copy):
        follows &= column[1:] == column[:-1]
    return np.append(False, follows)


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    """A sequence is a piece. A document is as many pieces as follow one another in their example."""
    data, index = sinks
    parts = []
    for batch in batches:
        data.write(ids.stored_ids(batch, manifest))
        parts.append(batch.pieces.with_extras(None))
    pieces, size = Pieces.join(parts), ids.id_bytes(manifest)
    documents = np.append(np.flatnonzero(~_continues(pieces)), len(pieces))
    index.write(struct.pack("<9sQBQQ", _MAGIC, _VERSION, _TYPE_CODES[size], len(pieces), len(documents)))
    index.write(np.ascontiguousarray(pieces.length, "<i4"))
    index.write(np.ascontiguousarray(starts_of(pieces.length) * size, "<i8"))
    index.write(np.ascontiguousarray(documents, "<i8"))


def _blend(exported: Exported, split: str) -> str:
    """A split's prefixes, each after its tokens. Without such weights, Megatron ends several after one epoch."""
    prefixes = [shlex.quote(exported.path(s.files[0].path.removesuffix(".bin"))) for s in exported.shards[split]]
    if len(prefixes) == 1:
        return prefixes[0]
    return " ".join(f"{tokens} {prefix}" for tokens, prefix in zip(exported.shard_tokens(split), prefixes, strict=True))


def _settings(exported: Exported) -> list[str]:
    lines = [f"{_PATH_FLAGS[split]} {_blend(exported, split)}" for split in exported.shards]
    return [*lines, f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(exported.tokenizer)}"]


def _warnings(exported: Exported) -> list[str]:
    manifest, found = exported.manifest, []
    if manifest.rows:
        lost = f"rows, their order and their {words.counted(manifest.run.epochs, 'epoch')}" if manifest.run else "rows"
        found.append(
            f"Megatron shuffles, packs and repeats the sequences itself, so it won't keep these {lost}. "
            "Export the examples instead."
        )
    else:
        found += lost_sort(manifest, "Megatron")
    if split := exported.contents.train.ledger.split.examples:
        found.append(
            f"Megatron shuffles the pieces of {words.counted(split, 'split example')} apart, and runs each into other "
            "text with no EOS between. It takes any length, so export the examples unsplit."
        )
    return found


FORMAT = ExportFormat("ids", data_files(".bin", ".idx"), _write, _settings, _warnings)
