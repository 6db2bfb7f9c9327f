"""Digests of each input's examples, by which a file is known again as it was or after it grew, however it is stored."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from varprep.base import digests, large
from varprep.model.manifest import InputFile
from varprep.model.pieces import Pieces

_PREFIX_LENGTHS = [2**power for power in range(11)]  # in examples


def with_example_digests(inputs: Sequence[InputFile], splits: Iterable[Pieces]) -> tuple[InputFile, ...]:
    """The inputs with their counts and digests of examples, which are in the order in which they were read."""
    found: dict[int, InputFile] = {}
    for pieces in splits:
        bounds = np.searchsorted(pieces.file, np.arange(len(inputs) + 1, dtype=pieces.file.dtype))
        sums = examples_digests(pieces, len(inputs))
        for file, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start == stop:
                continue
            hashes = np.ascontiguousarray(pieces.hash[start : min(stop, start + _PREFIX_LENGTHS[-1])], "<u8")
            prefixes = (digests.of_bytes(hashes[:length])[:16] for length in _PREFIX_LENGTHS if length <= len(hashes))
            found[file] = dataclasses.replace(
                inputs[file], prefixes=tuple(prefixes), examples=stop - start, examples_digest=sums[file]
            )
    return tuple(found.get(file) or dataclasses.replace(entry, examples=0) for file, entry in enumerate(inputs))


def examples_digests(examples: Pieces, files: int) -> list[str]:
    """For each file, a digest of its examples' ids, lines and numbers of trained tokens."""
    sums = np.zeros(files, np.uint64)
    for file, hashes, line, trained in large.each(examples.file, examples.hash, examples.line, examples.trained):
        factors = 2 * line + 1 + (trained.astype(np.int64) << 33)  # odd, so that no bit of a hash is lost
        np.add.at(sums, file, hashes * factors.view(np.uint64))
    return [f"{number:016x}" for number in sums.tolist()]
