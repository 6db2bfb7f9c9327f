"""What `pad` and `pack` would give at a width, with their default options. No row is built."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ramps, starts_of, take_spans, total
from varprep.inspection.lengths import Lengths
from varprep.inspection.opened import Opened
from varprep.model.contents import Batch, Split
from varprep.model.kinds.preference import Preference
from varprep.model.kinds.supervised import prompt_first_cuts
from varprep.model.ledger import Count
from varprep.model.manifest import LENGTH, TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.plan.overflow import split_long
from varprep.plan.packing import pack_ordered
from varprep.plan.packing.budget import Budget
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
    manifest, tallies = opened.manifest, [_Tally(opened.manifest, width) for width in widths]

    def fit(part: Split) -> list[_Fitted]:
        if manifest.is_preference:
            part = part.replace(pieces=part.pieces.without_roles())
            shared = _common_prefix_lengths(opened, part, widths)
            return [_for_preferences(part.pieces, width, shared, manifest) for width in widths]
        first_trained = _first_trained(opened, part, widths[0])
        return [_for_sequences(part.pieces, width, first_trained, manifest) for width in widths]

    for results in opened.map(TRAIN, fit):
        for tally, result in zip(tallies, results, strict=True):
            tally.add(result)
    return [tally.outcome() for tally in tallies]


class _Tally:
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
            rows = row_count(search(histogram, Budget.for_tokens(histogram.tokens))[0])
        return {
            "width": width,
            **{name: {"examples": count.examples, "tokens": count.tokens} for name, count in self._losses.items()},
            "padded": _rows(padded.examples, padded.tokens, width * len(kind.sides)),
            "packed": None if kind.why_not_packed else _rows(rows, histogram.tokens, width),
        }


def _for_sequences(pieces: Pieces, width: int, first_trained: Ints, manifest: Manifest) -> _Fitted:
    """Text is split, and a supervised example is truncated."""
    kept = (pieces.trained > 0) & (first_trained < width)
    lengths = np.where(pieces.plain, pieces.length, np.minimum(pieces.length, width))
    losses = _losses(pieces, lengths, kept, width)
    distinct = Lengths.of(lengths[kept])
    parts = split_long(distinct.values, width, distinct.values > width)
    counts = np.bincount(parts.length, distinct.counts[parts.parent], 2).astype(np.int64)
    losses["dropped"] += Count(int(counts[1]), int(counts[1]))  # a width of 2 leaves parts of one token
    counts[1] = 0
    sizes = np.flatnonzero(counts)
    in_order = split_long(lengths[kept], width, lengths[kept] > width).length if _is_ordered(manifest) else _NONE
    padded = Count(total(counts), total(sizes * counts[sizes]))
    return _Fitted(losses, padded, Lengths(sizes, counts[sizes]), in_order[in_order > 1])


def _is_ordered(manifest: Manifest) -> bool:
    return bool(manifest.sort and manifest.sort.by != LENGTH)


def _for_preferences(pieces: Pieces, width: int, shared: Ints, manifest: Manifest) -> _Fitted:
    """The losses are those of `pad`. `pack` must fit both sides of a pair in the width, so it may cut more."""
    lengths, cells = [], []
    for side in _side_limits(pieces, width, manifest):
        cut = _prompt_first(pieces, side)
        shorter, longer = _answer_lengths(cut)
        kept = (cut.sequences.counts == len(manifest.examples.sides)) & (shorter > (cut.prompt == 0))
        kept &= ~(_alike(cut) & (shared >= longer))
        lengths.append((cut.length, kept))
        cells.append(cut.sequence_tokens[kept])
    padded, packed = Count(len(cells[0]), total(cells[0])), cells[1] if cells[1:] else _NONE
    in_order = packed if _is_ordered(manifest) else _NONE
    return _Fitted(_losses(pieces, *lengths[0], width), padded, Lengths.of(packed), in_order)


def _side_limits(pieces: Pieces, width: int, manifest: Manifest) -> list[Ints | int]:
    """How long a side may be in `pad` and, for pairs, in `pack`."""
    kind = manifest.examples
    assert isinstance(kind, Preference)
    return [width] if kind.why_not_packed else [width, kind.longest_side(pieces, width, 1)]


def _prompt_first(pieces: Pieces, width: Ints | int) -> Pieces:
    """Preference examples after `--overflow truncate-prompt`, as far as their sizes go."""
    excess, ends = prompt_first_cuts(pieces, width, width // 2)
    return pieces.without((0, excess), *ends)


def _answer_lengths(pieces: Pieces) -> tuple[Ints, Ints]:
    """The tokens of each piece's shortest and longest answer."""
    sequences = pieces.sequences
    return sequences.by_example(sequences.lengths, np.minimum) - pieces.prompt, pieces.longest_sequence - pieces.prompt


def _alike(pieces: Pieces) -> Bools:
    """The pairs whose answers are equally long."""
    shorter, longer = _answer_lengths(pieces)
    return np.asarray((pieces.sequences.counts > 1) & (shorter > 0) & (shorter == longer))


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


def _first_trained(opened: Opened, part: Split, narrowest: int) -> Ints:
    """Where each example is first trained, after its first token. It is 0 where no width could cut that off."""
    pieces = part.pieces
    answered_early = (pieces.prompt > 1) & (pieces.prompt < narrowest)
    doubtful = (pieces.plain == 0) & (pieces.length - pieces.trained >= narrowest) & ~answered_early

    def measure(batch: Batch) -> Ints:
        assert batch.mask is not None
        starts, trained = starts_of(batch.pieces.length), np.append(np.flatnonzero(batch.mask), len(batch.mask))
        first: Ints = trained[np.searchsorted(trained, starts + 1)] - starts
        return first

    return _from_tokens(opened, part.first_row, doubtful, measure)


def _common_prefix_lengths(opened: Opened, part: Split, widths: Sequence[int]) -> Ints:
    """The length of the common prefix of chosen and rejected. It is 0 where no width makes them equally long."""
    pieces = part.pieces
    limits = (side for width in widths for side in _side_limits(pieces, width, opened.manifest))
    doubtful = np.any([_alike(_prompt_first(pieces, side)) for side in limits], axis=0)

    def measure(batch: Batch) -> Ints:
        some, starts = batch.pieces, starts_of(batch.pieces.length)
        both, rejected = _answer_lengths(some)[0], some.sequences.own[0::2]
        first, second = (take_spans(batch.ids, starts + at, both) for at in (some.prompt, rejected))
        return np.minimum.reduceat(np.where(first != second, ramps(both), np.repeat(both, both)), starts_of(both))

    return _from_tokens(opened, part.first_row, doubtful, measure)


def _from_tokens(opened: Opened, first_row: int, doubtful: Bools, measure: Callable[[Batch], Ints]) -> Ints:
    """What provenance can't say is read from the shards, for these examples alone."""
    found = np.zeros(len(doubtful), np.int32)
    for rows, batch in opened.store.tokens(TRAIN, first_row + np.flatnonzero(doubtful)):
        found[rows - first_row] = measure(batch)
    return found
