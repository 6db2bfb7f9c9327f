"""From a dataset to a folder of another format's files."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from varprep.base import digests, files, words
from varprep.base.arrays import total
from varprep.data.contents import Contents, about
from varprep.data.manifest import EXPORT_MANIFEST, Manifest, StoredFile
from varprep.errors import UsageError
from varprep.formats import save, shards
from varprep.formats.describe import describe
from varprep.formats.exports import ids, megatron, nanotron, parquet
from varprep.formats.exports.base import Exported
from varprep.options.export import ExportOptions
from varprep.publish.output import Output
from varprep.runtime.resources import Resources
from varprep.version import __version__

FORMATS = {"megatron": megatron.FORMAT, "nanotron": nanotron.FORMAT, "parquet": parquet.FORMAT}
_MANIFEST_VERSION = 1


def check(manifest: Manifest, options: ExportOptions) -> None:
    """Refuse what the format would lose or its reader would misread, as far as the manifest tells."""
    format = FORMATS[options.to]
    if format.ids_only and manifest.is_preference:
        raise UsageError(f"{options.to}'s files hold plain text, and this is preference data. Use --to parquet.")
    format.check(manifest)
    if format.ids_only and not options.drop_mask and (masked := _masked(manifest)):
        raise UsageError(
            f"{options.to}'s files hold no loss mask, so {words.counted(masked, 'masked token')} would be trained. "
            "Use --to parquet, or pass --drop-mask to train on them."
        )


def _masked(manifest: Manifest) -> int:
    """The tokens that a mask keeps from being trained. A piece's first never is, with a mask or without."""
    splits = manifest.splits.values() if manifest.has_mask else ()
    return sum(facts.tokens - facts.pieces - facts.trained_tokens for facts in splits)


def write(contents: Contents, options: ExportOptions, resources: Resources, output: Output) -> Contents:
    """Publish the export, and give `contents` with its summary."""
    assert output.destination is not None
    format, name = FORMATS[options.to], files.redact(output.destination.name)
    check(describe(contents), options)
    size = sum(total(format.shards.row_bytes(split, contents.manifest)) for split in contents.splits.values())
    manifest = save.prepare(contents, output, size)
    written = {
        key: shards.write_shards(key, s, manifest, format.shards, resources, output)
        for key, s in contents.splits.items()
    }
    every_shard = [shard for split in written.values() for shard in split]
    stored = [file for shard in every_shard for file in shard.files]

    others = dict(sorted(contents.attachments.items()))
    if format.card:
        others["README.md"] = format.card(manifest, digests.of_values([file.checksum for file in stored]))
    listed = [*stored, *save.listed(others)]
    marker = _export_manifest(contents, manifest, options, written, listed)
    output.destination.publish([file.path for file in stored], others | {EXPORT_MANIFEST: marker})

    for key, facts in manifest.splits.items():
        held = words.counted(facts.rows, "row" if manifest.rows else "example")
        contents = contents.noting(about(key, f"exported {held}, {words.counted(facts.tokens, 'token')}"))
    if format.ids_only:
        contents = contents.noting(f"{ids.id_bytes(manifest)} bytes a token, no padding")
    if options.drop_mask and (masked := _masked(manifest)):
        contents = contents.noting(f"dropped the loss mask: {words.counted(masked, 'more token')} will be trained")
    exported = Exported(name, contents, manifest, {key: len(split) for key, split in written.items()})
    contents = contents.noting(shards.summary(name, every_shard, sum(file.size for file in listed)))
    return save.with_settings(contents, format.settings(exported)).warning(*format.warnings(exported))


def _export_manifest(
    contents: Contents,
    manifest: Manifest,
    options: ExportOptions,
    written: Mapping[str, Sequence[shards.Written]],
    listed: Sequence[StoredFile],
) -> bytes:
    splits = {}
    for name, made in written.items():
        tokens, facts = ids.row_tokens(contents.splits[name]), manifest.splits[name]
        counts = [
            {"path": s.files[0].path, "rows": s.stop - s.start, "tokens": total(tokens[s.start : s.stop])} for s in made
        ]
        splits[name] = {"rows": facts.rows, "tokens": facts.tokens, "shards": counts}
    values = {
        "format_version": _MANIFEST_VERSION,
        "varprep_version": __version__,
        "to": options.to,
        "token_bytes": ids.id_bytes(manifest) if FORMATS[options.to].ids_only else None,
        "mask_dropped": options.drop_mask and _masked(manifest) > 0,
        "splits": splits,
        "files": [dataclasses.asdict(file) for file in listed],
        "dataset": json.loads(manifest.to_json()),
    }
    return json.dumps(values, indent=1).encode() + b"\n"
