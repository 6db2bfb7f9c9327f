"""How many times a dataset and its history train the tokens of each source. Tokens are known by their content."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model import history
from varprep.model.contents import Contents, RowSplit
from varprep.model.grouping import by_hash
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, Manifest, Source
from varprep.plan.coverage import Spans, overlay, trained_stretches
from varprep.plan.key_sort import stable_order

SEEN = ("never", "once", "twice", "more")
_NEGLIGIBLE = 0.001
_TIMES_BITS = 40


@frozen
class PassHistogram:
    times: Ints
    """Rising, and from 0."""
    tokens: NDArray[np.float64]
    """So many tokens of the source are seen each of those numbers of times."""

    @property
    def mean(self) -> float:
        """How many times the source's average token is seen."""
        return float(self.tokens @ self.times / self.tokens.sum())

    @property
    def shares(self) -> dict[str, float]:
        """The share of its tokens for each of `SEEN`."""
        shares = np.bincount(np.minimum(self.times, len(SEEN) - 1), self.tokens / self.tokens.sum(), len(SEEN))
        return dict(zip(SEEN, shares.tolist(), strict=True))

    @property
    def is_uneven(self) -> bool:
        """Whether some tokens were trained again while a notable share of the others waited."""
        waiting = np.searchsorted(np.cumsum(self.tokens), _NEGLIGIBLE * self.tokens.sum(), "right")
        return bool(self.times[self.tokens > 0][-1] > self.times[waiting] + 1)


def passes_from(manifest: Manifest, plan: Callable[[], Contents]) -> list[PassHistogram]:
    """For each source. `plan` is asked for only if the manifest can't tell. What is no run counts as one epoch."""
    is_old_blend = manifest.mixture is None and bool(manifest.splits[TRAIN].ledger.copied)
    overlaps = any(source.overlaps for source in manifest.sources)
    if manifest.history or overlaps or is_old_blend or (manifest.run and manifest.run.joined):
        return passes_of(plan())
    # No token comes again while another waits, so a source's mean says it all.
    ledgers = manifest.splits[TRAIN].ledger.by_source(len(manifest.sources))
    return list(map(_even_passes, manifest.sources, ledgers))


def _even_passes(source: Source, ledger: Ledger) -> PassHistogram:
    part, whole = math.modf(source.epochs)
    times = np.unique([0, int(whole), int(whole) + 1])
    shares = np.zeros(len(times))
    shares[-2:] = 1 - part, part
    if ledger.unused.tokens and source.epochs:  # it may have been drawn from a saved blend, which lacks some
        drawn_from = ledger.stored.tokens / source.epochs / (ledger.kept - ledger.copied + ledger.unused).tokens
        shares *= min(drawn_from, 1)
        shares[0] += max(1 - round(drawn_from, 9), 0)
    return PassHistogram(times, shares)


def passes_of(contents: Contents, *, with_skipped: bool = False) -> list[PassHistogram]:
    """For each source, counted from the pieces. `with_skipped` counts the steps that a `join` left out too."""
    manifest, train = contents.manifest, contents.train
    # A key is a source and a number of times. Only those that occur are kept: a token may be seen very often.
    firsts = np.arange(len(manifest.sources) + 1, dtype=np.int64) << _TIMES_BITS
    keys, seen = firsts[:-1], np.zeros(len(manifest.sources))
    for source, times, tokens in _stretches(contents, with_skipped):
        keys, places = np.unique(np.append(keys, firsts[source] + times), return_inverse=True)
        seen = np.asarray(np.bincount(places, np.append(seen, tokens)), np.float64)
    histograms, edges = [], np.searchsorted(keys, firsts)
    for number, ledger in enumerate(train.ledger.by_source(len(manifest.sources))):
        own = slice(edges[number], edges[number + 1])
        size, held = (ledger.kept - ledger.context - ledger.copied + ledger.unused).tokens, seen[own]
        held[0] = max(size - held[1:].sum(), held[0], 0 if held.any() else 1)
        histograms.append(PassHistogram(keys[own] - firsts[number], held))
    return histograms


def _stretches(contents: Contents, with_skipped: bool) -> Iterator[tuple[Ints, Ints, Ints]]:
    """A group of examples at a time: the source of each stretch, how often it is seen, and its tokens."""
    manifest, train, files = contents.manifest, contents.train, contents.attachments
    pieces = train.pieces
    times = large.bincount(train.rows.order, len(pieces)) if isinstance(train, RowSplit) else train.counts
    counted = (steps for steps in manifest.history if with_skipped or not steps.skipped)
    before = [history.read(files, history.TRAINED, steps.trained) for steps in counted]
    listed = [history.read(files, history.POOL, pool.pieces) for pool in manifest.pools]
    for own, *others in by_hash(pieces.hash, *(table["hash"] for table in (*before, *listed))):
        held = history.columns_of(pieces.take(own))
        known = [held]
        for pool, table, chosen in zip(manifest.pools, listed, others[len(before) :], strict=True):
            known.append({name: column[chosen] for name, column in table.items()})
            known[-1]["source"] = np.array(pool.sources, np.int32)[known[-1]["source"]]
        earlier = [history.spans_in(table).take(chosen) for table, chosen in zip(before, others, strict=False)]
        trained = Spans.join([history.spans_in(held), *earlier])
        weights = np.append(times[own], np.ones(len(trained) - len(held["hash"]), np.int64))
        if any(len(table["hash"]) for table in known):
            yield from _of_group(known, trained, weights)


def _of_group(known: list[history.Columns], trained: Spans, weights: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
    """`known` are tables of pieces that belong to the sources. Equal examples of a source share their count."""
    columns = {name: np.concatenate([table[name] for table in known]) for name in known[0]}
    columns["table"] = np.repeat(np.arange(len(known)), [len(table["hash"]) for table in known])
    keys = [columns[name] for name in ("example", "table", "source", "hash")]
    order = functools.reduce(lambda order, key: order[stable_order(key[order])], keys, np.arange(len(keys[0])))
    new_example, new_table, new_source, new_hash = (np.append(True, np.diff(key[order]) != 0) for key in keys)
    is_first = new_source | new_hash
    firsts, table_firsts = np.flatnonzero(is_first), np.flatnonzero(is_first | new_table)
    in_table = np.add.reduceat(is_first | new_table | new_example, table_firsts, dtype=np.int64)
    holders = np.maximum.reduceat(in_table, np.flatnonzero(is_first[table_firsts]))
    start, stop, length = (columns[name][order] for name in ("start", "stop", "length"))
    # A chat's span is the whole chat, however much of it was cut.
    extents = Spans(
        np.arange(len(firsts)),
        np.minimum.reduceat(start, firsts),
        np.maximum.reduceat(np.minimum(stop, start + length), firsts),
    )
    matched = trained_stretches(columns["hash"][order[firsts]], trained, weights)
    cells, (is_known, counts) = overlay([(extents, None), matched])
    cells, counts = cells.take(is_known > 0), counts[is_known > 0]
    source, (each, more) = columns["source"][order[firsts]][cells.key], np.divmod(counts, holders[cells.key])
    yield source, each, cells.lengths * (holders[cells.key] - more)
    yield source[more > 0], each[more > 0] + 1, (cells.lengths * more)[more > 0]
