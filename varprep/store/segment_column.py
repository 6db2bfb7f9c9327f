"""The Arrow column `segments`: for each piece a list of structs, which is empty for one segment of text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Ints, ramps, run_sums
from varprep.model.pieces import Pieces
from varprep.model.segments import SEGMENT_DTYPES, Role, Segments

NAME = "segments"
IN_EXAMPLE = ("length", "gap", "role", "parent")
"""The fields that say what a piece holds of its example."""
IN_TOKEN_FILE = ("length", "skip", "parent")
"""The fields that say where its tokens are stored."""


def with_images(fields: Sequence[str], has_images: object) -> tuple[str, ...]:
    """Only a dataset that has images stores the field for their ids."""
    return (*fields, "image") if has_images else tuple(fields)


class ImpossibleSegments(ValueError):
    def __init__(self, piece: int = 0) -> None:
        super().__init__("it gives a piece segments that can't be its own")
        self.piece = piece


def to_arrow(segments: Segments, fields: Sequence[str], counts: Ints | None = None) -> pa.Array:
    """`counts` replaces that of `segments`, where the column has more entries than there are pieces."""
    structs = pa.StructArray.from_arrays([arrow.flat(getattr(segments, name)) for name in fields], fields)
    return arrow.list_column(structs, segments.counts if counts is None else counts)


def from_arrow(column: pa.Array, pieces: Pieces, sides: int | None = None) -> Pieces:
    """The pieces with the segments that the column lists. If `sides` is given, each must have so many sequences."""
    if not (pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type)):
        raise ImpossibleSegments
    offsets = arrow.numbers(column.offsets)
    if offsets[0] == offsets[-1] and sides in (None, 1):
        return pieces
    structs, columns = column.values[offsets[0] : offsets[-1]], {}
    for field in structs.type:
        values = structs.field(field.name)
        if values.type != pa.from_numpy_dtype(SEGMENT_DTYPES[field.name]) or values.null_count:
            raise ImpossibleSegments
        columns[field.name] = arrow.numbers(values).copy()
    if "image" in columns and "role" not in columns:
        columns["role"] = np.where(columns["image"], Role.IMAGE, Role.TEXT)
    segments = Segments.of(np.diff(offsets), columns.pop("length"), **columns)
    places, counts = ramps(segments.counts), segments.counts
    is_odd = (segments.length | segments.gap | segments.skip | segments.role) < 0
    is_odd |= (segments.role > max(Role)) | (segments.parent < 1) | (segments.parent > places + 1)
    is_odd |= (places == 0) & ((segments.gap | segments.skip) > 0)
    if "image" in columns or segments.role.max(initial=0) >= Role.IMAGE:
        is_odd |= (segments.image < 0) | ((segments.image != 0) != (segments.role == Role.IMAGE))
    is_wrong = run_sums(is_odd, counts) > 0
    if sides is not None:
        is_wrong |= run_sums(segments.parent != 1, counts) != sides - 1
    is_wrong |= (counts > 0) & (run_sums(segments.length, counts) != pieces.length)
    if is_wrong.any():
        raise ImpossibleSegments(int(is_wrong.argmax()))
    return pieces.with_segments(segments)
