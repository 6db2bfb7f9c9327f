"""From `Contents` to a folder or a pipe."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence

from varprep.base import digests, files, words
from varprep.base.arrays import Ints, total
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch, Contents, Split
from varprep.model.manifest import MANIFEST, TRAIN, UNSCHEDULED, ImageFile, Manifest, Shard, StoredFile, TokenFile
from varprep.model.privacy import public_manifest
from varprep.model.tokens import bytes_per_token
from varprep.options.job import INDEXED, LINKED, RENDERED
from varprep.runtime.resources import Resources
from varprep.store import image_files, provenance, shard_writer, spill
from varprep.store.card import card
from varprep.store.describe import describe
from varprep.store.indexed import plan, token_placement
from varprep.store.loader_files import loader_files
from varprep.store.manifest_file import set_inputs_apart, with_lists
from varprep.store.pipe import PipeWriter
from varprep.store.publish.destination import check_room
from varprep.store.publish.output import Output
from varprep.store.shard_writer import ShardFormat
from varprep.targets import row_schema, short_settings
from varprep.targets.rendering import render

_PROVENANCE_BYTES, _PLAN_BYTES = 80, 35  # for each piece; a plan and its provenance are compressed
_LARGE = 1_000_000_000  # bytes
_BEST_COMPRESSION = 20  # a ratio that only rows of nearly all padding pass


def check_input(manifest: Manifest, output: Output) -> None:
    """Refuse an input that can't be written as the output asks, before any of it is read."""
    if output.destination and output.options.layout == LINKED and manifest.splits and manifest.layout == RENDERED:
        raise token_placement.not_linkable()


def to_pipe(contents: Contents, resources: Resources, output: Output) -> Contents:
    """Tokens that lie in an indexed dataset stay there, unless `--layout indexed` asks for them to be sent along."""
    manifest, splits = public_manifest(describe(contents)), dict(contents.splits)
    is_linked = output.options.layout != INDEXED and token_placement.is_stored(splits)
    is_linked, images = is_linked and image_files.are_stored(contents.images), image_files.used_by(contents)
    if is_linked:
        splits, token_files = token_placement.link(splits, None)
        manifest = dataclasses.replace(
            manifest, layout=LINKED, token_files=token_files, image_files=image_files.link(images, None)
        )
    writer = PipeWriter(sys.stdout.buffer, manifest, contents.read_from)
    for name, split in _with_unscheduled(splits).items():
        ready = split if is_linked else spill.sequential(split, resources, shard_writer.plan_key(split, manifest))
        for batch in plan.batches(split, 0, len(split)) if is_linked else ready.batches():
            writer.write(name, batch)
    if not is_linked:
        writer.write_images(images, is_whole=output.options.layout == INDEXED)
    writer.finish(manifest, contents.attachments)
    return contents.replace(manifest=manifest)


def _with_unscheduled(splits: dict[str, Split]) -> dict[str, Split]:
    left = plan.unscheduled_pieces(splits[TRAIN])
    return splits if left is None else splits | {UNSCHEDULED: left}


def rendered_bytes(split: Split, manifest: Manifest) -> Ints:
    return shard_writer.bytes_of_rows(split.cells, 4 * row_schema(manifest).values_per_token)


def _write_arrow(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    records = ([render(batch, manifest), provenance.to_arrow(batch, manifest)] for batch in batches)
    shard_writer.write_streams(records, sinks, manifest.compression)


_ARROW = ShardFormat(shard_writer.shard_names, _write_arrow, rendered_bytes)


def stored_size(contents: Contents, layout: str = RENDERED) -> int:
    """About how many bytes the dataset's folder takes, uncompressed."""
    manifest, size = contents.manifest, 0.0
    token = bytes_per_token(manifest.channels) - (7 / 8 if manifest.has_mask else 0)  # a token file's mask is bits
    for split in contents.splits.values():
        pieces = split.ledger.stored.examples
        if layout == RENDERED:
            size += total(split.cells) * 4 * row_schema(manifest).values_per_token
        size += pieces * (_PROVENANCE_BYTES if layout == RENDERED else _PLAN_BYTES)
        if layout == INDEXED:
            size += token * (split.ledger.kept - split.ledger.copied).tokens
    if layout != LINKED and contents.images.buffers:
        size += total(image_files.used_by(contents, only_scheduled=layout == RENDERED).entries["size"])
    return round(size)


def prepare(contents: Contents, output: Output, size: int) -> Manifest:
    """The manifest to write shards under, once it is clear that the destination has room for `size` bytes."""
    destination = output.destination
    compression = None if output.options.compression == "none" else output.options.compression
    assert destination is not None
    check_room(destination.folder, size // (_BEST_COMPRESSION if compression else 1), destination.name)
    return dataclasses.replace(public_manifest(describe(contents)), compression=compression)


def to_folder(contents: Contents, resources: Resources, output: Output) -> Contents:
    assert output.destination is not None
    layout, name = output.options.layout, output.destination.name
    if not contents.splits:  # an empty part
        others = dict(contents.attachments)
        manifest = dataclasses.replace(contents.manifest, other_files=listed_small_files(others))
        output.destination.publish([], others | {MANIFEST: manifest.to_json()})
        return contents
    manifest = dataclasses.replace(prepare(contents, output, stored_size(contents, layout)), layout=layout)
    splits, token_files, written = _place_tokens(contents, manifest, resources, output)
    manifest, stored = dataclasses.replace(manifest, token_files=token_files), {}
    manifest = dataclasses.replace(manifest, image_files=_place_images(contents, layout, resources, output))
    shard_format = _ARROW if layout == RENDERED else plan.FORMAT
    for key, split in splits.items():
        made = shard_writer.write_shards(key, split, manifest, shard_format, resources, output)
        stored[key] = tuple(Shard(shard.stop - shard.start, *shard.files) for shard in made)
        written += made
    facts = {key: dataclasses.replace(split, shards=stored[key]) for key, split in manifest.splits.items()}
    manifest = dataclasses.replace(manifest, splits=facts, unscheduled=stored.get(UNSCHEDULED, ()))

    others = {**dict(sorted(contents.attachments.items())), **loader_files(manifest, card(manifest))}
    input_lists, list_files = set_inputs_apart(manifest, str(output.options.output))
    others = list_files | others
    manifest = dataclasses.replace(manifest, other_files=listed_small_files(others))
    shard_files = [file.path for shard in written for file in shard.files]
    shard_files += [part.path for file in manifest.image_files if file.folder is None for part in file.parts]
    output.destination.publish(shard_files, others | {MANIFEST: with_lists(manifest, input_lists).to_json()})

    size = sum(file.size for file in manifest.stored_files())
    done = contents.replace(manifest=manifest).with_message(shard_writer.summary(name, written, size))
    if layout == RENDERED and size > _LARGE:
        done = done.with_message(
            f"with --layout indexed it would take about {words.size(stored_size(contents, INDEXED))}"
        )
    if layout == LINKED:
        homes = manifest.linked_folders
        more = f" and {words.counted(len(homes) - 3, 'other folder')}" if len(homes) > 3 else ""
        done = done.with_message(f"its tokens stay in {', '.join(homes[:3])}{more}: keep and move them together")
    return with_settings(done, short_settings(manifest, files.redact(name)))


def _place_tokens(
    contents: Contents, manifest: Manifest, resources: Resources, output: Output
) -> tuple[dict[str, Split], tuple[TokenFile, ...], list[shard_writer.Written]]:
    """The splits to write shards of, the token files that those point into, and any that were written for that."""
    splits, written = dict(contents.splits), list[shard_writer.Written]()
    if manifest.layout == RENDERED:
        return splits, (), written
    if manifest.layout == LINKED:
        splits, token_files = token_placement.link(splits, str(output.options.output))
        return _with_unscheduled(splits), token_files, written
    for key in splits:
        splits[key], new_files, made = token_placement.write_tokens(key, splits[key], manifest, resources, output)
        manifest = dataclasses.replace(manifest, token_files=(*manifest.token_files, *new_files))
        written += made
    return _with_unscheduled(splits), manifest.token_files, written


def _place_images(contents: Contents, layout: str, resources: Resources, output: Output) -> tuple[ImageFile, ...]:
    images = image_files.used_by(contents, only_scheduled=layout == RENDERED)
    if layout != LINKED:
        return image_files.write(images, resources, output)
    if not image_files.are_stored(contents.images):
        raise token_placement.not_linkable()
    return image_files.link(images, str(output.options.output))


def listed_small_files(small_files: Mapping[str, bytes]) -> tuple[StoredFile, ...]:
    return tuple(StoredFile(name, len(data), digests.of_bytes(data)) for name, data in small_files.items())


def with_settings(contents: Contents, settings: Sequence[str]) -> Contents:
    return contents.with_message("train with:", *(f"  {line}" for line in settings)) if settings else contents
