"""Telling from two manifests that a file of one is a file of the other, as it was or after it grew."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from varprep.base import digests
from varprep.model.manifest import InputFile
from varprep.model.pieces import Pieces

_PREFIX_LENGTHS = [2**power for power in range(11)]  # in examples


def with_prefix_digests(inputs: Sequence[InputFile], splits: Iterable[Pieces]) -> tuple[InputFile, ...]:
    """The inputs with their `prefixes`, from examples that are in the order in which they were read."""
    result = list(inputs)
    for pieces in splits:
        bounds = np.searchsorted(pieces.file, np.arange(len(inputs) + 1, dtype=pieces.file.dtype))
        for file, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start == stop:
                continue
            hashes = np.ascontiguousarray(pieces.hash[start : min(stop, start + _PREFIX_LENGTHS[-1])], "<u8")
            prefixes = (digests.of_bytes(hashes[:length])[:16] for length in _PREFIX_LENGTHS if length <= len(hashes))
            result[file] = dataclasses.replace(inputs[file], prefixes=tuple(prefixes))
    return tuple(result)


def overlapping(ours: Sequence[InputFile], theirs: Sequence[InputFile]) -> tuple[InputFile, InputFile] | None:
    """A file of each list such that one begins with the other's first examples, however the two are stored."""
    for shorter, longer, is_swapped in ((ours, theirs, False), (theirs, ours, True)):
        by_prefix = {prefix: entry for entry in longer for prefix in entry.prefixes}
        for entry in shorter:
            if entry.prefixes and (other := by_prefix.get(entry.prefixes[-1])):
                return (other, entry) if is_swapped else (entry, other)
    return None
