"""Which pieces `mix` takes from each dataset, and in what order."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, starts_of, total
from varprep.data.contents import Contents, Split
from varprep.data.history import trained_tokens
from varprep.data.ledger import Count, Ledger
from varprep.data.manifest import Manifest
from varprep.data.pieces import Pieces
from varprep.errors import VarprepError
from varprep.options.stages import MixOptions
from varprep.plan.coverage import Counts, Spans
from varprep.plan.mixing import Blend, Opening, TooManyPassesError, blend
from varprep.stages import history


def sizes_of(pieces: Pieces, by: str) -> Ints:
    """What each piece counts towards its source's share."""
    ones = np.broadcast_to(np.int32(1), len(pieces))
    return {"tokens": pieces.length, "trained-tokens": pieces.trained, "examples": ones}[by]


@dataclass(frozen=True)
class _Offer:
    """What a dataset can give: its pieces, and after them the parts of pieces that its opening passes hold."""

    sizes: Ints
    lengths: Ints
    opening: Opening
    parts: Spans

    @classmethod
    def of(cls, pieces: Pieces, by: str, counts: Counts | None = None, size: float = 0, tokens: float = 0) -> "_Offer":
        """With at least one opening pass, and enough of them to hold `size` and `tokens`."""
        sizes, lengths = sizes_of(pieces, by), pieces.length
        passes, parts = list[Ints](), list[Spans]()
        for due, times in history.partial_passes(counts) if counts else ():
            parts.append(Spans(large.take(due.parent, due.parts.key), due.parts.start, due.parts.stop))
            entries = large.copy(due.parent)
            large.put(entries, due.parts.key, large.arange(len(due.parts), len(sizes)))
            cuts = (history.parts_of(pieces, parts[-1].take(chunk)) for chunk in large.chunks(len(due.parts)))
            more = large.concatenate_all((sizes_of(cut, by), cut.length) for cut in cuts)
            sizes, lengths = large.concatenate([sizes, more[0]]), large.concatenate([lengths, more[1]])
            held = [large.total(column.__getitem__, entries) for column in (sizes, lengths)]
            if held[0]:
                times = min(times, max(math.ceil(size / held[0]), math.ceil(tokens / held[1]), 1))
                passes += itertools.repeat(entries, times)
                size, tokens = size - times * held[0], tokens - times * held[1]
                if size <= 0 and tokens <= 0:
                    break
        none = Spans(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, np.int32))
        return cls(sizes, lengths, Opening(len(pieces), passes), Spans.join(parts or [none]))

    @property
    def first_pass(self) -> Ints:
        return self.opening.passes[0] if self.opening.passes else large.arange(self.opening.examples)


def blended(
    joined: Split,
    datasets: Sequence[Contents],
    names: Sequence[str],
    counts: Sequence[Counts] | None,
    options: MixOptions,
    manifest: Manifest,
) -> Split:
    """`joined` holds the datasets end to end, and `counts` says how often each one's pieces were trained before."""
    if not (options.weights or counts or options.max_passes):
        return joined
    tables = [dataset.train.pieces for dataset in datasets]
    before: Sequence[Counts | None] = counts or [None for _ in datasets]
    offers = _offers(tables, before, options)
    limits = (
        [_most_tokens(*each, options.max_passes) for each in zip(datasets, before, strict=True)]
        if options.max_passes
        else None
    )
    try:
        if options.weights:
            plan = blend(
                [offer.sizes for offer in offers],
                [offer.lengths for offer in offers],
                [float(weight) for weight in options.weights],
                tokens=int(options.tokens) if options.tokens else None,
                seed=history.seed_after(options.seed, manifest) if counts else options.seed,
                keep_order=[dataset.manifest.sort is not None for dataset in datasets],
                openings=[offer.opening for offer in offers],
                most_tokens=limits,
            )
        else:
            plan = _one_after_another(offers, limits)
    except TooManyPassesError as excess:
        remedy = f"The largest that fits is --tokens {excess.tokens}; or lower its weight."
        remedy = remedy if excess.tokens else "Leave it out, or raise that."
        raise VarprepError(
            f"this blend passes over {names[excess.source]} more often than --max-passes {options.max_passes}"
            f"{', with what --after trained' * bool(counts)}. {remedy}"
        ) from None
    return _taken(joined, tables, offers, plan)


def _offers(tables: Sequence[Pieces], counts: Sequence[Counts | None], options: MixOptions) -> list[_Offer]:
    datasets, tokens = list(zip(tables, counts, strict=True)), int(options.tokens or 0)
    offers = [_Offer.of(pieces, options.by, each, tokens=tokens) for pieces, each in datasets]
    if tokens or not options.weights or not any(offer.opening.passes for offer in offers):
        return offers
    # The blend lasts until the slowest first pass is over, and the other datasets go on meanwhile.
    weights = [float(weight) for weight in options.weights]
    time = max(
        large.total(offer.sizes.__getitem__, offer.first_pass) / weight
        for offer, weight in zip(offers, weights, strict=True)
    )
    return [
        _Offer.of(pieces, options.by, each, size=time * weight + 1)
        for (pieces, each), weight in zip(datasets, weights, strict=True)
    ]


def _most_tokens(dataset: Contents, counts: Counts | None, passes: float) -> float:
    """What a blend may take of a dataset, which may be a blend that repeats a source already."""
    pieces = dataset.train.pieces
    trained = total(trained_tokens(pieces, counts, len(dataset.manifest.sources))) if counts else 0
    return passes * total(pieces.length) / max(1, *(source.passes for source in dataset.manifest.sources)) - trained


def _one_after_another(offers: Sequence[_Offer], limits: Sequence[float] | None) -> Blend:
    entries = [offer.first_pass for offer in offers]
    for number, limit in enumerate(limits or ()):
        if total(large.take(offers[number].lengths, entries[number])) > limit:
            raise TooManyPassesError(number, 0)
    sources = large.repeat(np.arange(len(offers)), np.array(list(map(len, entries))))
    return Blend(sources, large.concatenate(entries), large.zeros(len(sources), np.int32))


def _taken(joined: Split, tables: Sequence[Pieces], offers: Sequence[_Offer], plan: Blend) -> Split:
    examples = np.array([len(pieces) for pieces in tables])
    firsts, parts = starts_of(examples), Spans.join([offer.parts for offer in offers])
    chosen, cut = plan.places(firsts), np.zeros(0, np.int64)
    if len(parts):
        cut = large.where(lambda index, source: index >= examples[source], plan.index, plan.source)
        shifts = starts_of(np.array([len(offer.parts) for offer in offers])) - examples
        numbers = large.compute(lambda some: shifts[plan.source[some]] + plan.index[some], cut)
        large.put(chosen, cut, large.compute(lambda some, n: firsts[plan.source[some]] + parts.key[n], cut, numbers))
        parts = Spans(cut, large.take(parts.start, numbers), large.take(parts.stop, numbers))
    pieces = history.with_parts(joined.pieces.take(chosen), parts)
    earlier_copies = np.array([int(table.copy.max()) + 1 for table in tables])
    change = _change(joined.pieces, chosen, cut, pieces, plan.copy)
    copies = large.compute(
        lambda own, copy, source: own + copy * earlier_copies[source], pieces.copy, plan.copy, plan.source
    )
    return joined.replace(pieces=pieces.replace(copy=copies), ledger=joined.ledger + change)


def _change(given: Pieces, chosen: Ints, cut: Ints, taken: Pieces, passes: Ints) -> Ledger:
    """A piece that no pass holds whole counts as split, and what its fullest pass lacks as unused."""
    is_unused, is_whole = (large.copy(np.broadcast_to(True, len(table))) for table in (given, taken))
    large.put(is_whole, cut, False)
    large.put(is_unused, large.compute(np.extract, is_whole, chosen) if len(cut) else chosen, False)
    unused, change = given.count(is_unused), Ledger()
    cut = large.compute(lambda some: some[is_unused[chosen[some]]], cut)
    for some in large.groups(large.take(chosen, cut)) if len(cut) else ():
        parts = cut[some]
        keys, group, sizes = np.unique(chosen[parts] << 24 | passes[parts], return_inverse=True, return_counts=True)
        tokens, parents = np.bincount(group, taken.length[parts]).astype(np.int64), keys >> 24
        order = np.lexsort((tokens, parents))
        fullest = order[np.diff(parents[order], append=-1) != 0]
        unused -= Count(0, total(tokens[fullest]))
        change += Ledger(split=given.count(parents[fullest]), extra_pieces=total(sizes[fullest]))
    once = given.count() - unused + Count(change.extra_pieces)
    return change + Ledger(copied=taken.count() - once, unused=unused)
