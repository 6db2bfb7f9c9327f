"""From a dataset to a folder of another format's files."""

import dataclasses
import functools
import importlib
import json
import sys
from collections.abc import Sequence

from varprep.base import files, words
from varprep.base.arrays import total
from varprep.errors import UsageError
from varprep.exports import ids
from varprep.exports.export_format import Exported, ExportFormat
from varprep.model.contents import Contents, split_line
from varprep.model.manifest import EXPORT_MANIFEST, Manifest, StoredFile
from varprep.options.export import FORMAT_NAMES, ExportOptions
from varprep.runtime.resources import Resources
from varprep.store import save, shard_writer
from varprep.store.describe import describe
from varprep.store.publish.output import Output
from varprep.targets.extra_columns import extra_columns
from varprep.version import __version__

FORMATS: dict[str, ExportFormat] = {
    name: importlib.import_module(f"varprep.exports.{name.replace('-', '_')}").FORMAT for name in FORMAT_NAMES
}
_MANIFEST_VERSION = 1


def check(manifest: Manifest, options: ExportOptions) -> None:
    """Refuse what the format would lose or its reader would misread, as far as the manifest tells."""
    format, flag = FORMATS[options.to], f"--to {options.to}"
    if manifest.has_trees:
        raise UsageError(
            f"these rows share prefixes, and a trainer that reads {flag} has no mask for that. "
            "Export rows that were packed without --share-prefixes, or train on this folder with `trainer_inputs`."
        )
    if manifest.images:
        raise UsageError(f"{flag} has no place for images. Train on the dataset's own folder, with `trainer_inputs`.")
    if options.compression != "none" and not format.is_parquet:
        raise UsageError(f"{flag} writes no compressed files. Drop --compression.")
    if options.drop_mask and format.holds != "ids":
        raise UsageError(f"{flag} keeps the loss mask. Drop --drop-mask.")
    if format.largest_shard and int(options.shard_size) > format.largest_shard:
        raise UsageError(f"{flag} takes shards of at most {words.size(format.largest_shard)}. Lower --shard-size.")
    if format.holds != "columns" and not manifest.example_kind.has_token_loss:
        raise UsageError(
            f"{flag} has no place for the columns of {manifest.example_kind.noun}. Use --to parquet or mds."
        )
    if format.holds != "columns" and (names := ", ".join(column.name for column in extra_columns(manifest))):
        raise UsageError(f"{flag} would drop what each token has besides its id ({names}). Use --to parquet or mds.")
    if manifest.changes_step_size and options.to != "parquet":
        raise UsageError(f"{flag} is read with one step size, and this run's phases differ in that. Export each alone.")
    format.check(manifest)
    if format.holds == "ids" and not options.drop_mask and (masked := _count_masked_tokens(manifest)):
        others = words.either(name for name, other in FORMATS.items() if other.holds != "ids")
        raise UsageError(
            f"{options.to}'s files hold no loss mask, so {words.counted(masked, 'masked token')} would be trained. "
            f"Use --to {others}, or pass --drop-mask to train on them."
        )


def _count_masked_tokens(manifest: Manifest) -> int:
    """The tokens that a mask keeps from being trained. A piece's first never is, with a mask or without."""
    splits = manifest.splits.values() if manifest.has_mask else ()
    return sum(facts.tokens - facts.pieces - facts.trained_tokens for facts in splits)


def _shard_format(format: ExportFormat, manifest: Manifest) -> shard_writer.ShardFormat:
    names = functools.partial(format.paths, manifest)
    return shard_writer.ShardFormat(
        names, format.write, save.rendered_bytes if format.holds == "columns" else ids.row_bytes
    )


def write(contents: Contents, options: ExportOptions, resources: Resources, output: Output) -> Contents:
    """Publish the export, and give `contents` with its summary."""
    destination, format = output.destination, FORMATS[options.to]
    assert destination is not None
    check(describe(contents), options)
    if format.holds != "columns" and not contents.train.counts.all():
        raise UsageError(f"--to {options.to} has no place for the rows that `filter` emptied. Use --to parquet or mds.")
    if format.one_shard:
        output = dataclasses.replace(output, options=dataclasses.replace(options, shard_size=sys.maxsize))
    shard_format = _shard_format(format, contents.manifest)
    size = sum(total(shard_format.row_bytes(split, contents.manifest)) for split in contents.splits.values())
    manifest = save.prepare(contents, output, size)
    written = {
        name: shard_writer.write_shards(name, split, manifest, shard_format, resources, output)
        for name, split in contents.splits.items()
    }
    exported = Exported(files.redact(destination.name), contents, manifest, written)

    stored = [file for split in written.values() for shard in split for file in shard.files]
    others = {**dict(sorted(contents.attachments.items())), **format.other_files(exported)}
    listed = [*stored, *save.listed_small_files(others)]
    marker = _export_manifest(exported, options, listed)
    destination.publish([file.path for file in stored], others | {EXPORT_MANIFEST: marker})

    contents = contents.with_message(*_summary(exported, options, listed))
    return save.with_settings(contents, format.settings(exported)).with_warning(*format.warnings(exported))


def _summary(exported: Exported, options: ExportOptions, listed: Sequence[StoredFile]) -> list[str]:
    manifest, lines = exported.manifest, []
    for name, facts in manifest.splits.items():
        held = words.counted(facts.rows, "row" if manifest.rows else "example")
        lines.append(split_line(name, f"exported {held}, {words.counted(facts.tokens, 'token')}"))
    if size := _token_bytes(manifest, options):
        lines.append(f"{size} bytes a token, no padding")
    if options.drop_mask and (masked := _count_masked_tokens(manifest)):
        lines.append(f"dropped the loss mask: {words.counted(masked, 'more token')} will be trained")
    every_shard = [shard for split in exported.shards.values() for shard in split]
    return [*lines, shard_writer.summary(exported.name, every_shard, sum(file.size for file in listed))]


def _token_bytes(manifest: Manifest, options: ExportOptions) -> int | None:
    """The size of an id, where the reader has to be told it: in files of bare ids."""
    format = FORMATS[options.to]
    return None if format.holds == "columns" or format.is_parquet else ids.id_bytes(manifest)


def _export_manifest(exported: Exported, options: ExportOptions, listed: Sequence[StoredFile]) -> bytes:
    manifest, splits = exported.manifest, {}
    for name, facts in manifest.splits.items():
        counts = [
            {"path": shard.files[0].path, "rows": shard.stop - shard.start, "tokens": tokens}
            for shard, tokens in zip(exported.shards[name], exported.shard_tokens(name), strict=True)
        ]
        splits[name] = {"rows": facts.rows, "tokens": facts.tokens, "shards": counts}
    values = {
        "format_version": _MANIFEST_VERSION,
        "varprep_version": __version__,
        "to": options.to,
        "token_bytes": _token_bytes(manifest, options),
        "mask_dropped": options.drop_mask and _count_masked_tokens(manifest) > 0,
        "splits": splits,
        "files": [dataclasses.asdict(file) for file in listed],
        "dataset": json.loads(manifest.to_json()),
    }
    return json.dumps(values, indent=1).encode() + b"\n"
