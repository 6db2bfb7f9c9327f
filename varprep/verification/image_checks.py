"""Images: the rows' columns that list them, the tokens that stand for them, and that every one can be decoded."""

import contextlib

import numpy as np

from varprep.base import image_bytes, words
from varprep.base.arrays import Bools, Ints, copy_spans, ends_of, starts_of, take_spans, total
from varprep.errors import RecordError, VarprepError
from varprep.model.images import Images, LocatedImages, hex_id, ids_in
from varprep.model.pieces import Pieces
from varprep.model.row_schema import Column, ColumnRole
from varprep.runtime.resources import Resources
from varprep.verification.checked_batch import CellLayout, CheckedBatch
from varprep.verification.problems import Problem, first, require

_IMAGES_IN_A_TASK = 256
_MOST_PROBLEMS = 20


def check_column(batch: CheckedBatch, column: Column, layout: CellLayout, ids: Ints, trained: Bools | None) -> None:
    """It lists the images that the provenance puts in these cells. They hold all image tokens, and none is trained."""
    assert batch.manifest.images is not None
    segments, in_cell = batch.placed.pieces.segments, _image_segments(batch, column, layout)
    is_image = in_cell >= 0
    begins = is_image & (np.diff(in_cell, prepend=-1) != 0)
    begins[layout.starts[layout.lengths > 0]] |= is_image[layout.starts[layout.lengths > 0]]
    starts = np.flatnonzero(begins)
    rows = np.searchsorted(ends_of(layout.widths), starts, side="right")
    due = {
        ColumnRole.IMAGE_IDS: segments.image[in_cell[starts]],
        ColumnRole.IMAGE_STARTS: starts - starts_of(layout.widths)[rows],
        ColumnRole.IMAGE_LENGTHS: segments.length[in_cell[starts]],
    }[column.role]
    values, counts = batch.lists(column, None)
    due_counts = np.bincount(rows, minlength=len(counts))
    require(counts != due_counts, "images", lambda i: f"{column.name} lists {counts[i]} images, not {due_counts[i]}")
    batch.note_first(values != due, rows, "images", f"{column.name} differs from the provenance")
    if column.role is not ColumnRole.IMAGE_IDS:
        return
    is_image_token = np.isin(ids, batch.manifest.images.token_ids)
    faults = {"an image token stands outside every image": is_image_token & ~is_image}
    if trained is not None:
        faults["a token of an image is trained"] = trained & is_image
    for fault, is_wrong in faults.items():
        if (cell := first(is_wrong)) is not None:
            batch.note(int(np.searchsorted(ends_of(layout.widths), cell, side="right")), "images", fault)
    if len(starts):
        batch.note_first(~np.logical_or.reduceat(is_image_token, starts), rows, "images", "an image has no image token")


def _image_segments(batch: CheckedBatch, column: Column, layout: CellLayout) -> Ints:
    """For each cell of the column's view, the number of the segment whose image it shows, or -1."""
    pieces, view = batch.placed.pieces, column.view
    segments, chosen = pieces.segments, view.chosen(len(batch.manifest.example_kind.sides))
    by_token = segments.per_token(np.where(segments.image != 0, np.arange(len(segments), dtype=np.int32), -1))
    whole = take_spans(by_token, *pieces.sequences.spans(chosen))
    starts = starts_of(pieces.sequences.lengths[chosen]) + (0 if view.has_prompt else pieces.prompt)
    cells = np.full(total(layout.widths), -1, whole.dtype)
    copy_spans(whole, starts, layout.lengths, cells, layout.starts)
    return cells


def check_images(images: Images, pieces: Pieces, resources: Resources) -> tuple[list[Problem], int]:
    """Decodes each image that the pieces name. Also gives how many those are."""
    try:
        located = images.locate(ids_in([pieces]))
    except VarprepError as error:
        return [Problem("images", str(error).rstrip("."))], 0
    count, faults = len(located.entries), dict[int, str]()
    tasks = (located.part(start, start + _IMAGES_IN_A_TASK) for start in range(0, count, _IMAGES_IN_A_TASK))
    results = resources.executor.map(_faults_of, tasks, holds_gil=True)
    with contextlib.closing(results), resources.progress("decoding images", count, "image") as advance:
        for decoded, found in results:
            faults |= found
            advance(decoded)
    problems = [_at_its_record(image, fault, pieces) for image, fault in list(faults.items())[:_MOST_PROBLEMS]]
    if len(faults) > len(problems):
        problems.append(Problem("images", f"so it is with {words.counted(len(faults) - len(problems), 'more image')}"))
    return problems, count


def _faults_of(images: LocatedImages) -> tuple[int, dict[int, str]]:
    faults = {}
    for entries, data in images.batches():
        for image, start, size, width, height, name in entries.tolist():
            label = f"the image {words.printable(name.decode(errors='replace')) or hex_id(image)}"
            try:
                if (found := image_bytes.checked_size(data[start : start + size])) != (width, height):
                    faults[image] = f"{label} is {found[0]} x {found[1]}, and was counted as {width} x {height}"
            except RecordError as error:
                faults[image] = f"{label} {error.message.rstrip('.')}"
    return len(images.entries), faults


def _at_its_record(image: int, fault: str, pieces: Pieces) -> Problem:
    for chunk in pieces.chunks():
        some = pieces[chunk]
        if (segment := first(some.segments.image == image)) is not None:
            piece = np.searchsorted(ends_of(some.segments.counts), segment, side="right")
            return Problem("images", fault, file=int(some.file[piece]), line=int(some.line[piece]))
    return Problem("images", fault)
