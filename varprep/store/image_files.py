"""A dataset's images: each distinct one once, as its original bytes, in files that are ordered by the images' ids."""

import contextlib

from varprep.base import digests, files, large
from varprep.model.contents import Contents, RowSplit, Split
from varprep.model.images import ImageBuffer, Images, ImageWriter, LocatedImages, hex_id, ids_in
from varprep.model.manifest import ImageFile, Manifest, StoredFile
from varprep.runtime.markers import once
from varprep.runtime.resources import Resources
from varprep.store import shared_files
from varprep.store.publish.output import Output
from varprep.store.shard_writer import shard_bounds

LARGEST_FILE = 128_000_000  # bytes


def open_images(location: str, manifest: Manifest) -> Images:
    placed = shared_files.with_homes(manifest.image_files, location)
    return Images(ImageBuffer(home, file.data, file.index, file) for file, home in placed)


def used_by(contents: Contents, *, only_scheduled: bool = False) -> LocatedImages:
    """The images that its pieces name. A run of under one epoch has pieces that are in no row."""
    splits = contents.splits.values()
    return contents.images.locate(ids_in(_scheduled_pieces(s).pieces if only_scheduled else s.pieces for s in splits))


def _scheduled_pieces(split: Split) -> Split:
    if not isinstance(split, RowSplit) or not split.pieces.has_images:
        return split
    return split.replace(pieces=split.pieces.only().take(large.unique(split.rows.order)))


def write(used: LocatedImages, resources: Resources, output: Output) -> tuple[ImageFile, ...]:
    assert output.destination is not None
    if not len(used.entries):
        return ()
    bounds = shard_bounds(used.entries["size"], min(int(output.options.shard_size), LARGEST_FILE))
    tasks = (
        (output.destination.folder, f".images/{index:05d}-of-{len(bounds):05d}", resources.scratch, used.part(*span))
        for index, span in enumerate(bounds)
    )
    written, results = [], resources.executor.map(_write_file, tasks, ahead=2)
    with resources.progress("writing images", len(used.entries), "image") as advance, contextlib.closing(results):
        for file in results:
            written.append(file)
            advance(file.count)
    return tuple(written)


def _write_file(task: tuple[str, str, str, LocatedImages]) -> ImageFile:
    folder, name, scratch, images = task

    def copy() -> tuple[None, list[StoredFile]]:
        with ImageWriter(folder, name) as writer:
            for batch in images.batches():
                writer.add(batch)
        assert writer.buffer is not None
        return None, [writer.buffer.data, writer.buffer.index]

    marker = digests.of_bytes(name.encode(), images.entries.tobytes())
    data, index = once(files.join(scratch, f"{marker}.json"), folder, copy).written
    ids = images.entries["id"].tolist()
    return ImageFile(len(ids), hex_id(ids[0]), hex_id(ids[-1]), index, data=data)


def are_stored(images: Images) -> bool:
    """Whether they all lie in datasets, so that another can point to them."""
    return all(buffer.listed for buffer in images.buffers)


def link(used: LocatedImages, location: str | None) -> tuple[ImageFile, ...]:
    """The files that hold these images, as seen from `location`."""
    buffers = [used.buffers[number] for number in large.unique(used.numbers)] if len(used.numbers) else []
    linked = [shared_files.link_to(buffer.listed, buffer.folder, location) for buffer in buffers if buffer.listed]
    return tuple(sorted(linked, key=lambda file: (file.first, file.data.checksum)))
