"""How many times a dataset and its history train the tokens of each source."""

import functools
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints, total
from varprep.data import history
from varprep.data.contents import Contents
from varprep.data.manifest import Source
from varprep.plan.coverage import Spans, Trained, overlay, sorting_order

SEEN = ("never", "once", "twice", "more")


@dataclass(frozen=True)
class Passes:
    mean: float
    """How many times the source's average token is seen."""
    shares: dict[str, float]
    """The share of its tokens for each of `SEEN`."""

    @classmethod
    def of(cls, tokens: Ints, size: float) -> "Passes":
        """`tokens[n]` are seen `n` times. What else a source of `size` tokens has is never seen."""
        tokens = np.pad(tokens.astype(float), (0, len(SEEN)))
        tokens[0] = max(round(size) - tokens[1:].sum(), 0 if tokens[1:].any() else 1)
        shares = tokens / tokens.sum()
        by_name = dict(zip(SEEN, [*shares[:3].tolist(), float(shares[3:].sum())], strict=True))
        return cls(float(shares @ np.arange(len(shares))), by_name)


def passes_of(contents: Contents) -> list[Passes]:
    """For each source. A dataset that is no run counts as one epoch."""
    manifest, train = contents.manifest, contents.train
    pieces, run = train.pieces, manifest.run
    times = np.ones(len(pieces), np.int64) if train.rows is None else np.bincount(train.rows.order, None, len(pieces))
    tokens = np.bincount(pieces.source, times * pieces.length, len(manifest.sources))
    has_past = bool(manifest.history or (run and run.joined))
    full_epochs = run.full_epochs if run else 1
    earlier = _Earlier(contents)
    found = []
    for number, source in enumerate(manifest.sources):
        size = tokens[number] / source.epochs if source.epochs else 0
        if source.passes <= 1 and not has_past:
            found.append(Passes.of(_of_equal_epochs(source, size, full_epochs), size))
            continue
        chosen = np.flatnonzero((pieces.source == number) & (times > 0))
        own = {name: column[chosen] for name, column in earlier.columns.items()}
        layers: list[tuple[Spans, Ints | None]] = [(history.held_spans(own), times[chosen])]
        if has_past:
            spans, counts, known_size = earlier.of_source(number, own)
            layers, size = [*layers, (spans, counts)], known_size or size
        elif full_epochs:
            size = 0  # it is all here, but for what cuts took
        stretches, sums = overlay(layers)
        found.append(Passes.of(np.bincount(sum(sums[1:], sums[0]), stretches.lengths), size))
    return found


def _of_equal_epochs(source: Source, size: float, full_epochs: int) -> Ints:
    """The tokens by times seen, where an epoch holds none twice. The last epoch may be a part of one."""
    held, tokens = round(size * source.passes), np.zeros(full_epochs + 2)
    again = min(max(round(size * source.epochs) - full_epochs * held, 0), held)
    tokens[full_epochs:] = held - again, again
    return tokens


class _Earlier:
    """What trained a source's examples from outside it: the history, and the phases that lack that source."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._trained = contents, functools.cache(self._trained_with)

    @functools.cached_property
    def columns(self) -> history.Columns:
        return history.columns_of(self._contents.train.pieces)

    @functools.cached_property
    def _phases(self) -> list[tuple[Ints, set[int]]]:
        """The pieces and the sources of each phase."""
        train, phases = self._contents.train, self._contents.manifest.phases
        if train.rows is None or len(phases) < 2:
            return []
        entries = [train.rows.order[train.entries(phase.rows.start, phase.rows.stop)] for phase in phases]
        return [(chosen, set(np.flatnonzero(np.bincount(train.pieces.source[chosen])).tolist())) for chosen in entries]

    def _trained_with(self, phases: tuple[int, ...]) -> Trained:
        contents, own = self._contents, history.spans_in(self.columns)
        before = history.trained_spans(contents.attachments, (steps.trained for steps in contents.manifest.history))
        return Trained(Spans.join([before, *(own.take(self._phases[phase][0]) for phase in phases)]))

    def of_source(self, number: int, own: history.Columns) -> tuple[Spans, Ints, int]:
        """Stretches of the source's known examples, their counts, and its size if all its examples are known."""
        tables, is_whole = [own], False
        for pool in self._contents.manifest.pools:
            if number in pool.sources:
                columns = history.read(self._contents.attachments, history.POOL, pool.pieces)
                chosen = np.flatnonzero(columns["source"] == pool.sources.index(number))
                tables.append({name: column[chosen] for name, column in columns.items()})
                is_whole |= pool.stage == "mix"
        spans = Spans.join([history.held_spans(table) for table in tables])
        order = sorting_order(spans.key)
        spans, hashes = spans.take(order), np.concatenate([table["hash"] for table in tables])[order]
        if not len(spans):
            return spans, spans.start, 0
        firsts = np.flatnonzero(np.diff(spans.key, prepend=-1))
        examples = Spans(
            hashes[firsts], np.minimum.reduceat(spans.start, firsts), np.maximum.reduceat(spans.stop, firsts)
        )
        trained = self._trained(tuple(phase for phase, (_, held) in enumerate(self._phases) if number not in held))
        stretches, counts = trained.counts(examples).stretches(examples)
        numbered = Spans(spans.key[firsts][stretches.key], stretches.start, stretches.stop)
        return numbered, counts, total(examples.lengths) * is_whole
