"""What `pad` and `pack` would give at a width, with their default options. No row is built."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, total
from varprep.inspection.lengths import Lengths
from varprep.inspection.opened import Opened
from varprep.model.contents import Split
from varprep.model.kinds.example_kind import Forecast
from varprep.model.ledger import Count
from varprep.model.manifest import LENGTH, TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import TokenArrays
from varprep.plan.overflow import split_long
from varprep.plan.packing import pack_ordered
from varprep.plan.packing.budget import SearchBudget
from varprep.plan.packing.histogram import Histogram, row_count
from varprep.plan.packing.search import search

_WIDEST = 2**24
_NONE = np.zeros(0, np.int32)


def likely_widths(lengths: Lengths) -> list[int]:
    """The widths worth comparing: powers of two, from the one just below the median length."""
    middle, longest = ((length - 1).bit_length() for length in (lengths.percentile(50), lengths.percentile(100)))
    return sorted({min(2**power, _WIDEST) for power in range(max(middle - 1, 1), min(middle + 4, longest + 1) + 1)})


@dataclass(frozen=True)
class _Fitted:
    """Some examples after they are cut to one width."""

    losses: dict[str, Count]
    padded: Count
    """The rows of `pad`, and their tokens."""
    packed: Lengths
    """The room that the pieces take in `pack`."""
    in_order: Ints
    """The same for each piece, if `pack` would keep their order."""


def outcomes(opened: Opened, widths: Sequence[int]) -> list[dict[str, Any]]:
    """One entry for each of these ascending widths."""
    manifest, totals = opened.manifest, [_WidthTotals(opened.manifest, width) for width in widths]

    limits = [(width, False) for width in widths]
    if len(manifest.examples.sides) > 1:  # `pack` must fit all sides in the width, so it may cut more than `pad`
        limits += [(width, True) for width in widths]

    def fit(part: Split) -> list[_Fitted]:
        measure = functools.partial(_measure, opened, part.first_row)
        forecasts = dict(zip(limits, manifest.examples.forecast(part.pieces, limits, measure), strict=True))
        padded = [forecasts[width, False] for width in widths]
        return [
            _fitted(part.pieces, width, cut, forecasts.get((width, True), cut), manifest)
            for width, cut in zip(widths, padded, strict=True)
        ]

    for results in opened.map(TRAIN, fit):
        for of_width, result in zip(totals, results, strict=True):
            of_width.add(result)
    return [of_width.outcome() for of_width in totals]


class _WidthTotals:
    def __init__(self, manifest: Manifest, width: int) -> None:
        self._manifest, self._width = manifest, width
        self._losses, self._padded = defaultdict[str, Count](Count), Count()
        self._lengths, self._in_order = Lengths.of(_NONE), large.Growing()

    def add(self, fitted: _Fitted) -> None:
        for name, count in fitted.losses.items():
            self._losses[name] += count
        self._padded += fitted.padded
        self._lengths += fitted.packed
        self._in_order.append(fitted.in_order)

    def outcome(self) -> dict[str, Any]:
        width, padded, kind = self._width, self._padded, self._manifest.examples
        histogram = Histogram(self._lengths.values, self._lengths.counts, width, width)
        if not histogram.tokens:
            rows = 0
        elif len(self._in_order):
            rows = len(pack_ordered(self._in_order.finish(), width, max_per_row=None).rows)
        else:
            rows = row_count(search(histogram, SearchBudget.for_tokens(histogram.tokens))[0])
        return {
            "width": width,
            **{name: {"examples": count.examples, "tokens": count.tokens} for name, count in self._losses.items()},
            "padded": _rows(padded.examples, padded.tokens, width * len(kind.sides)),
            "packed": None if kind.why_not_packed else _rows(rows, histogram.tokens, width),
        }


def _fitted(pieces: Pieces, width: int, padded: Forecast, packed: Forecast, manifest: Manifest) -> _Fitted:
    """The losses are those of `pad`."""
    losses, sizes = _losses(pieces, padded.lengths, padded.is_kept, width), packed.sequence_tokens[packed.is_kept]
    keeps_order = manifest.sort and manifest.sort.by != LENGTH
    if not pieces.plain.any():
        rows = padded.sequence_tokens[padded.is_kept]
        return _Fitted(losses, Count(len(rows), total(rows)), Lengths.of(sizes), sizes if keeps_order else _NONE)
    distinct = Lengths.of(sizes)
    parts = split_long(distinct.values, width, distinct.values > width)
    counts = np.bincount(parts.length, distinct.counts[parts.parent], 2).astype(np.int64)
    losses["dropped"] += Count(int(counts[1]), int(counts[1]))  # a width of 2 leaves parts of one token
    counts[1] = 0
    lengths = np.flatnonzero(counts)
    in_order = split_long(sizes, width, sizes > width).length if keeps_order else _NONE
    all_parts = Count(total(counts), total(lengths * counts[lengths]))
    return _Fitted(losses, all_parts, Lengths(lengths, counts[lengths]), in_order[in_order > 1])


def _losses(pieces: Pieces, lengths: Ints, kept: Bools, width: int) -> dict[str, Count]:
    over = pieces.longest_sequence[pieces.longest_sequence > width]
    lost = (pieces.length - lengths)[kept]
    return {
        "beyond": Count(len(over), total(over) - width * len(over)),
        "cut": Count(int(np.count_nonzero(lost)), total(lost)),
        "dropped": pieces.count(~kept),
    }


def _rows(rows: int, tokens: int, cells: int) -> dict[str, Any]:
    return {"rows": rows, "fill": tokens / (rows * cells) if rows else None}


def _measure(opened: Opened, first_row: int, wanted: Bools, function: Callable[[Pieces, TokenArrays], Ints]) -> Ints:
    """What the provenance can't say is read from the shards, for the wanted examples alone."""
    found = np.zeros(len(wanted), np.int32)
    for rows, batch in opened.store.tokens(TRAIN, first_row + np.flatnonzero(wanted)):
        found[rows - first_row] = function(batch.pieces, batch.tokens)
    return found
