"""What `pad` and `pack` would give at a width, by default and with windows. It cuts as they do, but builds no row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.frozen import frozen
from varprep.inspection.lengths import Lengths
from varprep.inspection.opened import Opened
from varprep.inspection.sharing import SharingForecast, can_share
from varprep.model.contents import Split
from varprep.model.kinds.windows import has_roles, has_spare_turns
from varprep.model.ledger import NO_TRAINED_TOKEN, Count, Ledger
from varprep.model.manifest import LENGTH, TRAIN, Manifest, RowShape
from varprep.model.tokens import Tokens, scaled_down
from varprep.plan.packing import pack_ordered
from varprep.plan.packing.histogram import Histogram, row_count
from varprep.plan.packing.search import search
from varprep.plan.packing.search_budget import SearchBudget
from varprep.plan.text_splitting import split_long
from varprep.transforms import overflow

_WIDEST = 2**24
_READ_TOKENS = 2**22
_NONE = np.zeros(0, np.int32)


def likely_widths(lengths: Lengths) -> list[int]:
    """The widths worth comparing: powers of two, from the one just below the median length."""
    middle, longest = ((length - 1).bit_length() for length in (lengths.percentile(50), lengths.percentile(100)))
    return sorted({min(2**power, _WIDEST) for power in range(max(middle - 1, 1), min(middle + 4, longest + 1) + 1)})


@frozen
class _Fitted:
    """Some examples after a stage has fitted them to a width."""

    change: Ledger
    sizes: Ints
    """The tokens that each piece takes in rows. Plain text is still whole."""
    places: Ints
    """The place of each piece's example."""


_PAD, _PACK, _WINDOWS = "pad", "pack", "windows"
_Way = tuple[int, str]
"""A width, and one of the above."""


def outcomes(opened: Opened, widths: Sequence[int]) -> list[dict[str, Any]]:
    """One entry for each of these ascending widths."""
    manifest, kind = opened.manifest, opened.manifest.example_kind
    names = [_PAD]
    if len(kind.sides) > 1:  # `pack` must fit all sides in the width, so it may cut more than `pad`
        names.append(_PACK)
    if kind.has_token_loss and kind.has_mask and _windows_apply(opened, widths[0]):
        names.append(_WINDOWS)
    totals = {(width, name): _Totals(manifest, width) for width in widths for name in names}
    beyond = dict.fromkeys(widths, Count())

    def fit(part: Split) -> tuple[Lengths, dict[_Way, _Summed]]:
        fitted = defaultdict[_Way, list[_Fitted]](list)
        for some in _with_needed_tokens(opened, part, widths[0]):
            for way in totals:
                fitted[way].append(_fit(some, *way, manifest))
        return Lengths.of(part.pieces.longest_sequence), {
            way: _sum_outcomes(f, way[0], manifest) for way, f in fitted.items()
        }

    for lengths, results in opened.map(TRAIN, fit):
        for way, result in results.items():
            totals[way].add(result)
        for width in widths:
            over = lengths.values > width
            beyond[width] += Count(
                total(lengths.counts[over]), total(((lengths.values - width) * lengths.counts)[over])
            )

    sharing = SharingForecast(opened) if can_share(manifest) else None

    def outcome(width: int) -> dict[str, Any]:
        padded, windows = totals[width, _PAD], totals.get((width, _WINDOWS))
        packed = totals.get((width, _PACK), padded)
        losses = {"beyond": beyond[width], "cut": padded.change.cut, "dropped": padded.change.all_dropped}
        return {
            "width": width,
            **{name: {"examples": count.examples, "tokens": count.tokens} for name, count in losses.items()},
            "trained_share": padded.trained_share(),
            "padded": padded.padded_rows(),
            "packed": None if kind.why_not_packed else packed.packed_rows(),
            "packed_trained_share": None if kind.why_not_packed else packed.trained_share(),
            "shared": sharing and sharing.at(width, None),
            "windows": windows
            and {
                "trained_share": windows.trained_share(),
                "lost_answers": windows.change.lost_answers,
                "context_tokens": windows.change.context.tokens,
                "padded": windows.padded_rows(),
                "packed": windows.packed_rows(),
                "shared": sharing and sharing.at(width, "window"),
            },
        }

    return list(map(outcome, widths))


def _windows_apply(opened: Opened, width: int) -> bool:
    """Whether `--overflow window` would take the examples, and could leave a turn out of any that is too long."""

    def look(part: Split) -> tuple[bool, bool]:
        long = part.pieces.filter((part.pieces.plain == 0) & (part.pieces.length > width))
        return not len(long) or bool(has_roles(long).all()), has_spare_turns(long)

    are_known, have_turns = zip(*opened.map(TRAIN, look), strict=True)
    return all(are_known) and any(have_turns)


def _with_needed_tokens(opened: Opened, part: Split, width: int) -> Iterator[Split]:
    """The part's examples, some at a time, with `packed_piece` as their place. Only a cut reads tokens, or a check
    whether a pair's sides are equal."""
    pieces, channels = part.pieces.replace(packed_piece=np.arange(len(part))), opened.manifest.channels
    is_read = (pieces.plain == 0) & ((pieces.length > width) | (len(opened.manifest.example_kind.sides) > 1))
    if not is_read.all():
        yield Split(pieces.filter(~is_read), Tokens([], channels), Ledger())
    chosen = np.flatnonzero(is_read)
    for low, high in large.stretches(pieces.length[chosen], scaled_down(_READ_TOKENS, channels)):
        batches = [batch for _, batch in opened.store.tokens(TRAIN, part.first_row + chosen[low:high])]
        tokens = Tokens([batch.tokens for batch in batches], channels)
        starts = [base + starts_of(batch.pieces.length) for base, batch in zip(tokens.bases, batches, strict=True)]
        yield Split(pieces.take(chosen[low:high]).gathered_at(np.concatenate(starts)), tokens, Ledger())


def _fit(some: Split, width: int, way: str, manifest: Manifest) -> _Fitted:
    shaped = manifest.with_rows(RowShape("hf", width, width, "best" if way == _PACK else None))
    limit = overflow.Limit(width, "window" if way == _WINDOWS else None, f"a width of {width}", "keep")
    pieces, change, _ = overflow.fit_some(some.pieces, some, limit, shaped)
    return _Fitted(change, pieces.sequence_tokens, pieces.packed_piece)


class _Summed(NamedTuple):
    change: Ledger
    sizes: Lengths
    """Of the pieces, once text is split."""
    in_order: Ints
    """The same for each piece, if `pack` would keep their order."""


def _sum_outcomes(parts: Sequence[_Fitted], width: int, manifest: Manifest) -> _Summed:
    change, sizes = Ledger.sum([part.change.flat() for part in parts]), np.concatenate([part.sizes for part in parts])
    in_order, distinct = _NONE, Lengths.of(sizes)
    if manifest.sort and manifest.sort.by != LENGTH:
        in_order = sizes[np.argsort(np.concatenate([part.places for part in parts]), kind="stable")]
    if not manifest.example_kind.mixes_with_text:
        return _Summed(change, distinct, in_order)
    split = split_long(distinct.values, width, distinct.values > width)
    counts = np.bincount(split.length, distinct.counts[split.parent], 2).astype(np.int64)
    change += Ledger(dropped={NO_TRAINED_TOKEN: Count(int(counts[1]), int(counts[1]))})  # at a width of 2
    counts[1] = 0
    lengths, in_order = np.flatnonzero(counts), split_long(in_order, width, in_order > width).length
    return _Summed(change, Lengths(lengths, counts[lengths]), in_order[in_order > 1])


class _Totals:
    def __init__(self, manifest: Manifest, width: int) -> None:
        self._manifest, self._width = manifest, width
        self.change, self._sizes, self._in_order = Ledger(), Lengths.of(_NONE), large.Growing()

    def add(self, summed: _Summed) -> None:
        self.change += summed.change
        self._sizes += summed.sizes
        self._in_order.append(summed.in_order)

    def trained_share(self) -> float:
        """How much of what the examples train is left."""
        return 1 - self.change.lost.trained / max(self._manifest.splits[TRAIN].trained_tokens, 1)

    def padded_rows(self) -> dict[str, Any]:
        return self._rows(total(self._sizes.counts), self._width * len(self._manifest.example_kind.sides))

    def packed_rows(self) -> dict[str, Any]:
        histogram = Histogram(self._sizes.values, self._sizes.counts, self._width, self._width)
        if not histogram.tokens:
            rows = 0
        elif len(self._in_order):
            rows = len(pack_ordered(self._in_order.finish(), self._width, max_per_row=None).rows)
        else:
            rows = row_count(search(histogram, SearchBudget.for_tokens(histogram.tokens))[0])
        return self._rows(rows, self._width)

    def _rows(self, rows: int, cells: int) -> dict[str, Any]:
        return {"rows": rows, "fill": total(self._sizes.values * self._sizes.counts) / (rows * cells) if rows else None}
