"""A stable order of the examples."""

import contextlib

import numpy as np
import pyarrow as pa

from varprep import arrow, words
from varprep.arrays import Ints
from varprep.errors import UsageError
from varprep.options.stages import SortOptions
from varprep.store.contents import Contents
from varprep.store.manifest import Manifest, Sort
from varprep.store.pieces import Pieces

LENGTH = "length"


def _column(manifest: Manifest, by: str) -> str:
    for name in (*manifest.kept_columns, LENGTH):
        if name.strip().lower() == by.strip().lower():
            return by if by in manifest.kept_columns else name
    known = words.either([LENGTH, *manifest.kept_columns])
    raise UsageError(f"--by {by}: no such column was kept. Pass --keep {by} to `tokenize`, or sort by {known}.")


def check(manifest: Manifest, options: SortOptions) -> None:
    _column(manifest, options.by)


def apply(contents: Contents, options: SortOptions) -> Contents:
    by, splits, how = _column(contents.manifest, options.by), {}, ""
    for name, split in reversed(list(contents.splits.items())):  # train last, so that the summary is about it
        if by == LENGTH:
            order = np.argsort(-split.pieces.room if options.descending else split.pieces.room, kind="stable")
        else:
            order, how = _by_column(split.pieces, by, options.descending)
        splits[name] = split.replace(pieces=split.pieces.take(order))
    direction = "largest" if options.descending else "smallest"
    return (
        contents.replace(splits={name: splits[name] for name in contents.splits})
        .declaring(sort=Sort(by, options.descending))
        .noting(f"sorted {words.counted(len(contents.train), 'example')} by {by}, {direction} first{how}")
    )


def _by_column(pieces: Pieces, name: str, descending: bool) -> tuple[Ints, str]:
    """Missing values go last. Cells of a CSV file are text, so a column of numerals is compared as numbers."""
    import pyarrow.compute as pc

    assert pieces.extras is not None
    values, how = pieces.extras[name], ""
    if pa.types.is_string(values.type):
        how = ", as text"
        with contextlib.suppress(pa.ArrowInvalid):
            numerals = pc.replace_substring_regex(pc.utf8_trim_whitespace(values), r"^(-?\d+),(\d{1,2})$", r"\1.\2")
            values, how = pc.if_else(pc.equal(numerals, ""), None, numerals).cast(pa.float64()), ", as numbers"
    if values.null_count:
        how += f"; {values.null_count:,} with no value come last"
    order = pc.array_sort_indices(values, order="descending" if descending else "ascending")
    return arrow.numbers(arrow.fresh(order)).astype(np.int64), how
