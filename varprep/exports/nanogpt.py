"""nanoGPT's `train.bin` and `val.bin`: 16-bit ids end to end, from which it draws windows at random."""

import os
import pickle
import shlex
from collections.abc import Iterator, Sequence

from varprep.base import files
from varprep.errors import UsageError
from varprep.exports import ids
from varprep.exports.export_format import Exported, ExportFormat, lost_sort, refuse_rows
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import TRAIN, VALIDATION, Manifest

_FILES = {TRAIN: "train.bin", VALIDATION: "val.bin"}
_GPT2_VOCABULARY = 50_257
_DEFAULT_BLOCK_SIZE = 1024


def _paths(manifest: Manifest, split: str, index: int, count: int) -> list[str]:
    return [_FILES[split]]


def _check(manifest: Manifest) -> None:
    if ids.id_bytes(manifest) > 2:
        raise UsageError(
            f"nanoGPT reads 16-bit ids, and this tokenizer has {manifest.tokenizer.vocab_size:,} tokens. "
            "Use a tokenizer with at most 65,536, or another format such as --to olmo."
        )
    refuse_rows(manifest, "nanoGPT")
    if manifest.splits and VALIDATION not in manifest.splits:  # a pipe tells its splits only at its end
        raise UsageError(
            "nanoGPT reads val.bin before its first step, and this dataset has no validation split. "
            "Make one with `varprep split --validation N`."
        )


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    for batch in batches:
        sinks[0].write(ids.stored_ids(batch, manifest))


def _vocabulary_file(exported: Exported) -> dict[str, bytes]:
    """Without meta.pkl nanoGPT assumes GPT-2's vocabulary. With one, its sample.py no longer decodes as GPT-2."""
    size = exported.manifest.tokenizer.vocab_size
    return {} if size == _GPT2_VOCABULARY else {"meta.pkl": pickle.dumps({"vocab_size": size}, protocol=4)}


def _settings(exported: Exported) -> list[str]:
    """nanoGPT looks for a relative path below its own data/ folder."""
    folder = "LOCAL_COPY" if files.is_url(exported.name) else os.path.abspath(exported.name)
    return [f"python train.py --dataset={shlex.quote(folder)}"]


def _warnings(exported: Exported) -> list[str]:
    return lost_sort(exported.manifest, "nanoGPT") + [
        f"{_FILES[split]} has only {facts.tokens:,} tokens. nanoGPT needs a --block_size below that."
        for split, facts in exported.manifest.splits.items()
        if facts.tokens <= _DEFAULT_BLOCK_SIZE
    ]


FORMAT = ExportFormat("ids", _paths, _write, _settings, _warnings, _check, _vocabulary_file, one_shard=True)
