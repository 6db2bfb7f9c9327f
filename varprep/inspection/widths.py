"""What `pad` and `pack` would give at a width, with their default options. No row is built."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from varprep.base.arrays import Bools, Ints, ramps, starts_of, take_spans, total
from varprep.data import sequences
from varprep.data.contents import Batch
from varprep.data.ledger import Count
from varprep.data.manifest import TRAIN, Manifest, RowShape
from varprep.data.pieces import Pieces
from varprep.inspection.lengths import Lengths
from varprep.inspection.opened import Opened
from varprep.plan.overflow import shorten, split_long
from varprep.plan.packing import pack_ordered
from varprep.plan.packing.budget import Budget
from varprep.plan.packing.histogram import Histogram, row_count
from varprep.plan.packing.search import search
from varprep.stages import cutting
from varprep.stages.sort import LENGTH

_WIDEST = 2**24


def likely_widths(lengths: Lengths) -> list[int]:
    """Powers of two, from the last that cuts most examples."""
    middle, longest = ((length - 1).bit_length() for length in (lengths.percentile(50), lengths.percentile(100)))
    return sorted({min(2**power, _WIDEST) for power in range(max(middle - 1, 1), min(middle + 4, longest + 1) + 1)})


def outcomes(opened: Opened, widths: Sequence[int]) -> list[dict[str, Any]]:
    """One entry for each of these ascending widths."""
    pieces, manifest = opened.plan.train.pieces, opened.manifest
    if manifest.is_preference:
        shared = _shared_openings(opened, widths)
        return [_for_preferences(pieces, width, shared, manifest) for width in widths]
    first_trained = _first_trained(opened, widths[0])
    return [_for_sequences(pieces, width, first_trained, manifest) for width in widths]


def _for_sequences(pieces: Pieces, width: int, first_trained: Ints, manifest: Manifest) -> dict[str, Any]:
    """Text is split, and a supervised example is truncated."""
    kept = (pieces.trained > 0) & (first_trained < width)
    lengths = pieces.length if manifest.kind == "text" else np.where(pieces.plain, pieces.length, width)
    lengths = np.minimum(lengths, pieces.length)
    losses = _losses(pieces, lengths, kept, width)
    distinct = Lengths.of(lengths[kept])
    parts = split_long(distinct.values, width, distinct.values > width)
    counts = np.bincount(parts.length, distinct.counts[parts.parent], 2).astype(np.int64)
    losses["dropped"] += Count(int(counts[1]), int(counts[1]))  # a width of 2 leaves parts of one token
    counts[1] = 0
    sizes = np.flatnonzero(counts)
    histogram = Histogram(sizes, counts[sizes], width, width)
    if not len(sizes):
        packed = 0
    elif manifest.sort and manifest.sort.by != LENGTH:
        in_order = split_long(lengths[kept], width, lengths[kept] > width).length
        packed = len(pack_ordered(in_order[in_order > 1], width, max_per_row=None).rows)
    else:
        packed = row_count(search(histogram, Budget.for_tokens(histogram.tokens))[0])
    return _outcome(losses, _rows(total(counts), histogram.tokens, width), _rows(packed, histogram.tokens, width))


def _for_preferences(pieces: Pieces, width: int, shared: Ints, manifest: Manifest) -> dict[str, Any]:
    """The losses are those of `pad`. `pack` must fit both sides of a pair in the width, so it may cut more."""
    lengths, cells = [], []
    for side in _side_limits(pieces, width, manifest):
        cut = _prompt_first(pieces, side)
        kept = ~cutting.untrained(cut, manifest) & ~(_alike(cut) & (shared >= cut.tail))
        lengths.append((cut.length, kept))
        cells.append((cut.length + cut.prompt * (manifest.examples.sides - 1))[kept])
    padded = _rows(len(cells[0]), total(cells[0]), width * manifest.examples.sides)
    packed = _rows(_packed_rows(cells[1], width, manifest), total(cells[1]), width) if cells[1:] else None
    return _outcome(_losses(pieces, *lengths[0], width), padded, packed)


def _side_limits(pieces: Pieces, width: int, manifest: Manifest) -> list[Ints | int]:
    """How long a side may be in `pad` and, for pairs, in `pack`."""
    packed = dataclasses.replace(manifest, rows=RowShape("hf", width, width, "best"))
    return [width, sequences.longest_side(pieces, packed, width)] if packed.packs_pairs else [width]


def _packed_rows(lengths: Ints, width: int, manifest: Manifest) -> int:
    if not len(lengths):
        return 0
    if manifest.sort and manifest.sort.by != LENGTH:
        return len(pack_ordered(lengths, width, max_per_row=None).rows)
    histogram = Histogram.of(lengths, width, None)
    return row_count(search(histogram, Budget.for_tokens(histogram.tokens))[0])


def _prompt_first(pieces: Pieces, width: Ints | int) -> Pieces:
    """The sizes of preference examples after `--overflow truncate-prompt`."""
    cuts = shorten(pieces.length, pieces.prompt, pieces.tail, width, width // 2)
    length, prompt = pieces.length - cuts.front - cuts.back - cuts.tail, pieces.prompt - cuts.front
    return Pieces.of(length, prompt=prompt, tail=pieces.tail - cuts.tail, trained=length - np.maximum(prompt, 1))


def _alike(pieces: Pieces) -> Bools:
    alike: Bools = (pieces.tail > 0) & (2 * pieces.tail == pieces.length - pieces.prompt)
    return alike


def _losses(pieces: Pieces, lengths: Ints, kept: Bools, width: int) -> dict[str, Any]:
    over = pieces.room[pieces.room > width]
    lost = (pieces.length - lengths)[kept]
    return {
        "width": width,
        "beyond": Count(len(over), total(over) - width * len(over)),
        "cut": Count(int(np.count_nonzero(lost)), total(lost)),
        "dropped": pieces.count(~kept),
    }


def _rows(rows: int, tokens: int, cells: int) -> dict[str, Any]:
    return {"rows": rows, "fill": tokens / (rows * cells) if rows else None}


def _outcome(losses: dict[str, Any], padded: dict[str, Any], packed: dict[str, Any] | None) -> dict[str, Any]:
    plain = {key: dataclasses.asdict(value) if isinstance(value, Count) else value for key, value in losses.items()}
    return {**plain, "padded": padded, "packed": packed}


def _first_trained(opened: Opened, narrowest: int) -> Ints:
    """Where each example is first trained, after its first token. It is 0 where no width could cut that off."""
    pieces = opened.plan.train.pieces
    answered_early = (pieces.prompt > pieces.head) & (pieces.prompt < narrowest)
    doubtful = (pieces.plain == 0) & (pieces.length - pieces.trained >= narrowest) & ~answered_early

    def measure(batch: Batch, chosen: Ints) -> Ints:
        assert batch.mask is not None
        starts, trained = starts_of(batch.pieces.length)[chosen], np.append(np.flatnonzero(batch.mask), len(batch.mask))
        first: Ints = trained[np.searchsorted(trained, starts + 1)] - starts
        return first

    return _from_tokens(opened, doubtful, measure)


def _shared_openings(opened: Opened, widths: Sequence[int]) -> Ints:
    """How many tokens a pair's answers begin alike with. It is 0 where no width makes them equally long."""
    pieces = opened.plan.train.pieces
    limits = (side for width in widths for side in _side_limits(pieces, width, opened.manifest))
    doubtful = np.any([_alike(_prompt_first(pieces, side)) for side in limits], axis=0)

    def measure(batch: Batch, chosen: Ints) -> Ints:
        some, starts = batch.pieces.take(chosen), starts_of(batch.pieces.length)[chosen]
        both = np.minimum(some.tail, some.length - some.prompt - some.tail)
        first, second = (take_spans(batch.ids, starts + at, both) for at in (some.prompt, some.length - some.tail))
        return np.minimum.reduceat(np.where(first != second, ramps(both), np.repeat(both, both)), starts_of(both))

    return _from_tokens(opened, doubtful, measure)


def _from_tokens(opened: Opened, doubtful: Bools, measure: Callable[[Batch, Ints], Ints]) -> Ints:
    """What provenance can't say is read from the shards, for these examples alone."""
    found = np.zeros(len(doubtful), np.int32)
    for batch, chosen in opened.batches(TRAIN, np.flatnonzero(doubtful)):
        found[batch.first_row + chosen] = measure(batch, chosen)
    return found
