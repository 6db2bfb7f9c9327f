"""How many times a dataset and its history train the tokens of each source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, total
from varprep.data import history
from varprep.data.contents import Contents
from varprep.data.grouping import by_hash
from varprep.data.manifest import Manifest, Pool, Source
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
    """For each source. A dataset that is not a run counts as one epoch."""
    train, sources = contents.train, len(contents.manifest.sources)
    tokens = large.bincount(train.stored(train.pieces.source), sources, train.stored(train.pieces.length))
    return passes_from(contents.manifest, tokens.tolist(), lambda: contents)


def passes_from(manifest: Manifest, tokens: Sequence[int], plan: Callable[[], Contents]) -> list[Passes]:
    """`tokens` are those that train stores of each source. `plan` is asked for only if they can't tell."""
    run = manifest.run
    has_past, full_epochs = bool(manifest.history or (run and run.joined)), run.full_epochs if run else 1
    repeated = [number for number, source in enumerate(manifest.sources) if source.passes > 1 or has_past]
    seen, known_sizes = _counted(plan(), repeated, has_past) if repeated else ({}, {})
    found = []
    for number, source in enumerate(manifest.sources):
        size = tokens[number] / source.epochs if source.epochs else 0
        if number not in seen:
            found.append(Passes.of(_of_equal_epochs(source, size, full_epochs), size))
        elif has_past:
            found.append(Passes.of(seen[number], known_sizes[number] or size))
        else:
            found.append(Passes.of(seen[number], 0 if full_epochs else size))  # it is all here, but for what cuts took
    return found


def _counted(contents: Contents, sources: list[int], has_past: bool) -> tuple[dict[int, Ints], dict[int, int]]:
    """For each of these sources, its tokens by times seen, and its size if all its examples are known."""
    seen, sizes = {number: np.zeros(1) for number in sources}, dict.fromkeys(sources, 0)
    for group in _groups(contents):
        for number in sources:
            chosen = np.flatnonzero((group.columns["source"] == number) & (group.times > 0))
            own = _taken(group.columns, chosen)
            layers: list[tuple[Spans, Ints | None]] = [(history.held_spans(own), group.times[chosen])]
            if has_past:
                spans, counts, size = group.earlier(number, own)
                layers.append((spans, counts))
                sizes[number] += size
            stretches, sums = overlay(layers)
            tokens = np.bincount(sum(sums[1:], sums[0]), stretches.lengths, len(seen[number])).astype(float)
            tokens[: len(seen[number])] += seen[number]
            seen[number] = tokens
    return seen, sizes


def _of_equal_epochs(source: Source, size: float, full_epochs: int) -> Ints:
    """The tokens by times seen, where an epoch holds none twice. The last epoch may be a part of one."""
    held, tokens = round(size * source.passes), np.zeros(full_epochs + 2)
    again = min(max(round(size * source.epochs) - full_epochs * held, 0), held)
    tokens[full_epochs:] = held - again, again
    return tokens


def _taken(columns: history.Columns, chosen: Ints | slice) -> history.Columns:
    return {name: column[chosen] for name, column in columns.items()}


def _groups(contents: Contents) -> Iterator["_Group"]:
    manifest, train, files = contents.manifest, contents.train, contents.attachments
    pieces = train.pieces
    times = np.broadcast_to(1, len(pieces)) if train.rows is None else large.bincount(train.rows.order, len(pieces))
    phases = manifest.phases if len(manifest.phases) > 1 else ()
    entries = [train.rows.order[train.entries(p.rows.start, p.rows.stop)] for p in phases] if train.rows else []
    held = [large.bincount(large.take(pieces.source, some), len(manifest.sources)) > 0 for some in entries]
    before = [history.read(files, history.TRAINED, steps.trained) for steps in manifest.history]
    pools = [history.read(files, history.POOL, pool.pieces) for pool in manifest.pools]
    hashes = [large.take(pieces.hash, some) for some in entries] + [table["hash"] for table in (*before, *pools)]
    for own, *others in by_hash(pieces.hash, *hashes):
        chosen = iter(others)
        yield _Group(
            history.columns_of(pieces.take(own)),
            times[own],
            [(history.spans_of(pieces.take(some[next(chosen)])), has) for some, has in zip(entries, held, strict=True)],
            [history.spans_in(_taken(table, next(chosen))) for table in before],
            [(pool, _taken(table, next(chosen))) for pool, table in zip(manifest.pools, pools, strict=True)],
        )


@dataclass(frozen=True)
class _Group:
    """Some examples' pieces in the dataset and in its history: few enough to hold in memory."""

    columns: history.Columns
    times: Ints
    """How often train stores each piece."""
    phases: list[tuple[Spans, Bools]]
    """What each phase of a joined run trains, and which sources it has."""
    before: list[Spans]
    pools: list[tuple[Pool, history.Columns]]
    _trained: dict[tuple[int, ...], Trained] = field(default_factory=dict)

    def _trained_outside(self, source: int) -> Trained:
        """What trained a source's examples from outside it: the history, and the phases that lack that source."""
        phases = tuple(phase for phase, (_, has) in enumerate(self.phases) if not has[source])
        if phases not in self._trained:
            self._trained[phases] = Trained(Spans.join([*self.before, *(self.phases[phase][0] for phase in phases)]))
        return self._trained[phases]

    def earlier(self, number: int, own: history.Columns) -> tuple[Spans, Ints, int]:
        """Stretches of the source's known examples, their counts, and their size if all its examples are known."""
        tables, is_whole = [own], False
        for pool, columns in self.pools:
            if number in pool.sources:
                tables.append(_taken(columns, np.flatnonzero(columns["source"] == pool.sources.index(number))))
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
        stretches, counts = self._trained_outside(number).counts(examples).stretches(examples)
        numbered = Spans(spans.key[firsts][stretches.key], stretches.start, stretches.stop)
        return numbered, counts, total(examples.lengths) * is_whole
