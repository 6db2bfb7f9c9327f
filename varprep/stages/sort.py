"""A stable order of the examples."""

import numpy as np
import pyarrow as pa

from varprep.base import arrow, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents
from varprep.model.manifest import LENGTH, Manifest, Sort
from varprep.model.pieces import Pieces
from varprep.options.stages import SortOptions
from varprep.runtime.resources import Resources

_LAST = 2**63 - 1
_NO_VALUE = r"^(|-|n/?a|nan|null|none|#[a-z/0]+[!?]?)$"
_LIKE_A_NUMBER = r"^[-+]?[\d.,' ]*\d[\d.,' ]*([eE][-+]?\d+)?%?$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_DECIMAL_COMMA = r"^([-+]?\d+),(\d{1,2}|\d{4,})$"  # with three digits after it, a comma may group thousands


def _column(manifest: Manifest, by: str) -> str:
    for name in (*manifest.kept_columns, LENGTH):
        if name.strip().lower() == by.strip().lower():
            return by if by in manifest.kept_columns else name
    known = words.either([LENGTH, *manifest.kept_columns])
    raise UsageError(f"--by {by}: no such column was kept. Pass --keep {by} to `tokenize`, or sort by {known}.")


def check(manifest: Manifest, options: SortOptions) -> None:
    _column(manifest, options.by)


def apply(contents: Contents, options: SortOptions, resources: Resources) -> Contents:
    by, splits, how = _column(contents.manifest, options.by), {}, ""
    for name, split in reversed(list(contents.splits.items())):  # train last, so that the summary is about it
        if by == LENGTH:
            lengths = split.pieces.longest_sequence
            keys = -lengths if options.descending else lengths
        else:
            keys, how = _column_keys(split.pieces, by, options.descending, contents.manifest)
        splits[name] = split.replace(pieces=split.pieces.sort(keys))
    direction = "largest" if options.descending else "smallest"
    return (
        contents.replace(splits={name: splits[name] for name in contents.splits})
        .with_manifest(sort=Sort(by, options.descending))
        .with_message(f"sorted {words.counted(len(contents.train), 'example')} by {by}, {direction} first{how}")
    )


def _column_keys(pieces: Pieces, name: str, descending: bool, manifest: Manifest) -> tuple[Ints, str]:
    """Whole numbers in the order of a kept column, with missing values last, and a note for the summary."""
    import pyarrow.compute as pc

    assert pieces.extras is not None
    values, is_text = pieces.extras[name], pa.types.is_string(pieces.extras[name].type)
    if is_text and not _is_mostly_numerals(pieces, values):
        ranks = pc.rank(values, "descending" if descending else "ascending", tiebreaker="first")
        return arrow.numbers(arrow.fresh(ranks)).astype(np.int64), ", as text" + _missing_values_note(values.null_count)

    def keys_of(some: Pieces) -> Ints:
        assert some.extras is not None
        numbers = _as_numbers(some, name, manifest) if is_text else some.extras[name].cast(pa.float64())
        return _keys(arrow.fresh(numbers), descending)

    keys = pieces.compute(keys_of)
    return keys, (", as numbers" if is_text else "") + _missing_values_note(int(np.count_nonzero(keys == _LAST)))


def _missing_values_note(count: int) -> str:
    return f"; {count:,} with no value come last" if count else ""


def _keys(numbers: pa.Array, descending: bool) -> Ints:
    """Integers in the order that these numbers are to have. NaN follows them, and then what is missing."""
    values = arrow.numbers(numbers.fill_null(0))
    bits = np.abs(values).view(np.int64)
    keys = np.where(np.isnan(values), _LAST - 1, np.where((values < 0) == descending, bits, -bits))
    return np.where(arrow.numbers(numbers.is_null()), _LAST, keys)


def _filled_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    import pyarrow.compute as pc

    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.match_substring_regex(cells, _NO_VALUE, ignore_case=True), None, cells)


def _is_mostly_numerals(pieces: Pieces, column: pa.ChunkedArray) -> bool:
    """Cells of a CSV file are text, in which 10 comes before 9."""
    import pyarrow.compute as pc

    lead = 0
    for cells in (_filled_cells(column[chunk]) for chunk in pieces.chunks()):
        lead += (
            2 * (pc.sum(pc.match_substring_regex(cells, _LIKE_A_NUMBER)).as_py() or 0) - len(cells) + cells.null_count
        )
    return lead > 0


def _as_numbers(pieces: Pieces, name: str, manifest: Manifest) -> pa.ChunkedArray:
    import pyarrow.compute as pc

    assert pieces.extras is not None
    cells = _filled_cells(pieces.extras[name])
    numerals = pc.replace_substring_regex(cells, _DECIMAL_COMMA, r"\1.\2")
    if (odd := pc.index(pc.match_substring_regex(numerals, _NUMBER), False).as_py()) >= 0:
        source = manifest.inputs[pieces.file[odd]]
        raise VarprepError(
            f"{source.name} {source.unit} {pieces.line[odd]}: most values of {name} are numbers, and "
            f"{cells[odd].as_py()[:40]!r} is not plainly one. Write it as in 1200.5, or leave it empty."
        )
    return numerals.cast(pa.float64())
