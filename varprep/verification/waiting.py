"""Workers read shards faster than their findings are taken in. In a large dataset, those wait in scratch files."""

from collections.abc import Sequence

import numpy as np

from varprep.base import files, large
from varprep.base.arrays import Ints
from varprep.model.pieces import DTYPES, Pieces
from varprep.verification.found import Found, Visits


def write(path: str, found: Sequence[Found], visits: Sequence[Visits]) -> None:
    columns = [np.array([len(found), len(visits)])]
    for part in found:
        own = (getattr(part.pieces, name) for name in DTYPES)
        columns += [part.rows, part.ids, part.masks, *(c[:1] if large.is_uniform(c) else c for c in own)]
    columns += [column for part in visits for column in vars(part).values()]
    with files.creating(path) as stream:
        for column in columns:
            np.lib.format.write_array(stream, column)


def take(path: str) -> tuple[list[Found], list[Visits]]:
    """Read back what `write` stored, and delete the file."""
    with files.open_read(path) as stream:

        def column(length: int | None = None) -> Ints:
            values = np.lib.format.read_array(stream)
            return values if length is None else np.broadcast_to(values, length)

        (found_count, visits_count), found = column(), []
        for _ in range(found_count):
            rows, ids, masks = column(), column(), column()
            found.append(Found(Pieces(extras=None, **{name: column(len(rows)) for name in DTYPES}), rows, ids, masks))
        visits = [Visits(column(), column(), column(), column()) for _ in range(visits_count)]
    files.remove(path)
    return found, visits
