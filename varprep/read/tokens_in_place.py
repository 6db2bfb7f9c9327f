"""Ids that stay in the user's own file until the result is written, and so are never copied to scratch space."""

import contextlib
import os
import weakref

import numpy as np

from varprep.base import files
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.channels import IDS, Channel
from varprep.model.tokens import map_file

_mapped: "weakref.WeakValueDictionary[tuple[str, object], Ints]" = weakref.WeakValueDictionary()
"""A file's blocks share one mapping. One for each would use up the address space on a file of terabytes."""


def stamp_of(path: str) -> tuple[int, int] | None:
    """What changes when a local file is written. None for a URL, and for a file that is gone."""
    with contextlib.suppress(FileNotFoundError):
        if not files.is_url(path):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None


@frozen
class TokensInPlace:
    """A stretch of an input file, as a buffer of `Tokens`."""

    path: str
    offset: int
    """In bytes."""
    count: int
    dtype: str
    stamp: object

    def __len__(self) -> int:
        return self.count

    def open(self) -> "_MappedStretch":
        return _MappedStretch(self)


class _MappedStretch:
    def __init__(self, stretch: TokensInPlace) -> None:
        self._stretch = stretch
        self._require_unchanged()
        if (file := _mapped.get(key := (stretch.path, stretch.stamp))) is None:
            file = _mapped[key] = np.frombuffer(map_file(stretch.path), np.uint8)
        self._ids = np.ndarray(stretch.count, stretch.dtype, file, stretch.offset)

    def spans(self, channel: Channel, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        if channel.name != IDS:
            return None
        self._require_unchanged()
        return self._ids, starts

    def read_ahead(self, starts: Ints, lengths: Ints) -> None:
        pass

    def _require_unchanged(self) -> None:
        if stamp_of(self._stretch.path) != self._stretch.stamp:
            raise VarprepError(
                f"{self._stretch.path} was changed or removed before its tokens were written out. "
                "Run `tokenize` again, and keep the file as it is until the result is saved."
            )
