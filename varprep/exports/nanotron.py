"""datatrove's token files, which nanotron reads in windows of `seq_len + 1`, dropping each file's remainder."""

from collections.abc import Iterator, Sequence

from varprep.base import words
from varprep.base.arrays import ends_of
from varprep.errors import UsageError
from varprep.exports import ids
from varprep.exports.export_format import Exported, ExportFormat, data_files
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import TRAIN, Manifest
from varprep.targets import advice, nanotron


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
        data.write(ids.stored_ids(batch, manifest))
        index.write((count + ends_of(batch.pieces.length)).astype("<u8"))
        count += len(batch.ids)
    # nanotron loads the tokenizer that is named before a "|", and lets no setting name another.
    named = "" if advice.has_own_tokenizer(manifest) else f"{manifest.tokenizer.name}|"
    lines = f"{named}{ids.id_bytes(manifest)}\n{count}\n{words.counted(count, 'token')}"
    metadata.write(lines.encode("utf-8", "surrogateescape"))


def _settings(exported: Exported) -> list[str]:
    """Its reader searches subfolders, so it is given one split's folder."""
    return nanotron.config(exported.manifest, exported.path(TRAIN), exported.tokenizer, ids.id_bytes(exported.manifest))


def _warnings(exported: Exported) -> list[str]:
    if exported.manifest.rows:
        return []
    return [
        "nanotron reads these examples unshuffled, and skips what is left of each file after its last whole window. "
        "For an exact run, put `varprep pack --target nanotron` and `varprep repeat-epochs` before this."
    ]


FORMAT = ExportFormat("ids", data_files(".ds", ".ds.index", ".ds.metadata"), _write, _settings, _warnings, _check)
