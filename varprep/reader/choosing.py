"""Reading only the rows of one source."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.errors import UsageError
from varprep.model.manifest import Manifest
from varprep.reader.columns import Columns
from varprep.reader.sources import Source


def source_number(manifest: Manifest, source: str | int) -> int:
    """The place in `Manifest.sources` of a source that is given by that place, or by its name."""
    names = [each.name for each in manifest.sources]
    found = [number for number, name in enumerate(names) if source in (number, name)]
    if not found and str(source).startswith("/"):  # a source that was mixed by its absolute path has only the end of it
        found = [number for number, name in enumerate(names) if str(source).endswith(f"/{name}")]
    if len(found) > 1:
        raise UsageError(f"several sources are named {source!r}. Give its number: {words.either(map(str, found))}.")
    if not found:
        choices = words.either(map(repr, dict.fromkeys(names[:12])))
        raise UsageError(
            f"there is no source {source!r}. Give a number below {len(names)}, or a name such as {choices}."
        )
    return found[0]


class ChosenRows:
    """Some ascending rows of `whole`, numbered from 0."""

    def __init__(self, whole: Source, rows: Ints) -> None:
        self._whole, self._rows, self.is_remote = whole, rows, whole.is_remote

    def read(self, spans: Sequence[slice]) -> Iterator[list[Columns]]:
        stretches = [_stretches(self._rows[span]) for span in spans]
        found = self._whole.read(list(itertools.chain.from_iterable(stretches)))
        return ([part for parts in itertools.islice(found, len(some)) for part in parts] for some in stretches)


def _stretches(rows: Ints) -> list[slice]:
    return [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]
