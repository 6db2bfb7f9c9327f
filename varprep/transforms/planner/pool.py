"""The pieces that a blend or a run may take: each token once, and none that validation holds."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, ends_of, span_indexes
from varprep.model import history, mixture
from varprep.model.contents import Contents, Split
from varprep.model.grouping import by_hash
from varprep.model.ledger import Count
from varprep.model.manifest import LENGTH
from varprep.model.pieces import Pieces
from varprep.model.prefixes import Prefixes
from varprep.plan.coverage import Spans, TrainedCounts
from varprep.plan.key_sort import stable_order
from varprep.plan.mixing import Amounts, Quotas
from varprep.runtime.resources import Resources
from varprep.transforms.planner.queues import DuePieces, QueueEntries, entries_of, partial_passes

SIZE_COLUMNS = ("plain", "offset", "full_length", "trained", "prompt", "align")
"""The columns of a piece that decide its size in a row."""
_FINISHED = 0.001
"""An epoch of which no more than this is left counts as finished, since pieces are taken whole."""
_OVERLAP = 0.001
"""Sources overlap if this share of one's tokens is in another too. Any large corpora share a few texts."""


class PiecePool:
    """A dataset's train pieces and what the planner knows of each source. `packed_piece` is a piece's given place."""

    def __init__(self, contents: Contents, pieces: Pieces, resources: Resources) -> None:
        self.contents, self.manifest, self.pieces, self._resources = contents, contents.manifest, pieces, resources
        self.by = self.manifest.mixture.by if self.manifest.mixture else "tokens"
        self._sources = len(self.manifest.sources)

    @classmethod
    def by_source(cls, contents: Contents, pieces: Pieces, resources: Resources) -> "PiecePool":
        """With each source's pieces together, as the queues need them."""
        pieces = pieces.replace(packed_piece=large.arange(len(pieces)))
        in_order = large.is_uniform(pieces.source) or large.is_sorted(pieces.source)
        return cls(contents, pieces if in_order else pieces.take(large.argsort(pieces.source)), resources)

    @cached_property
    def _edges(self) -> Ints:
        return np.append(0, ends_of(large.bincount(self.pieces.source, self._sources)))

    def pieces_of(self, source: int) -> slice:
        return slice(int(self._edges[source]), int(self._edges[source + 1]))

    @cached_property
    def sized_pieces(self) -> Pieces:
        """The pieces with only `SIZE_COLUMNS`, so that `take` has less to move."""
        return self.pieces.only(*SIZE_COLUMNS)

    @cached_property
    def prefixes(self) -> Prefixes | None:
        """None unless the rows share prefixes."""
        if not self.manifest.has_trees:
            return None
        shortest = None
        if self.counts and len(chats := self._of_chats(self.counts.uneven)):
            shortest = large.copy(self.pieces.length)
            np.minimum.at(shortest, chats.key, history.chat_parts(self.sized_pieces, chats).length)
        return Prefixes(self.pieces, self.contents.train.tokens, self.contents.as_rows().manifest, shortest)

    def indexes_of(self, pieces: Pieces) -> Ints:
        """For pieces of this pool, or parts of them: where they stand in it."""
        indexes = large.zeros(len(self.pieces))
        large.put(indexes, self.pieces.packed_piece, large.arange(len(indexes)))
        return large.take(indexes, pieces.packed_piece)

    @cached_property
    def quotas(self) -> Quotas:
        return mixture.quotas_of(self.manifest, self.sizes)

    @cached_property
    def piece_sizes(self) -> Ints:
        return mixture.sizes_of(self.pieces, self.by)

    @cached_property
    def sizes(self) -> mixture.SourceSizes:
        return mixture.SourceSizes.of(self.pieces, self.piece_sizes, self._sources)

    @cached_property
    def _trained(self) -> Spans:
        return history.trained_before(self.contents)

    @cached_property
    def _history_counts(self) -> tuple[TrainedCounts | None, Spans]:
        if not self.manifest.history:
            return None, Spans.join([])
        return self._count(self.pieces, self._trained)

    @property
    def counts(self) -> TrainedCounts | None:
        """How often the history has trained each piece's tokens."""
        return self._history_counts[0]

    @property
    def empty_stretches(self) -> Spans:
        """The stretches that `counts` leaves out, keyed by their piece."""
        return self._history_counts[1]

    def counts_of(self, source: int) -> TrainedCounts | None:
        return self.counts.part(self.pieces_of(source)) if self.counts else None

    def counts_after(self, source: int, taken: Spans, times: Ints) -> TrainedCounts | None:
        """`counts_of`, once these spans have been trained too, each so many times."""
        if not taken:
            return self.counts_of(source)
        # This is asked for each source in turn, so the spans of other examples are left out before any is sorted.
        pieces = self.pieces[self.pieces_of(source)]

        def of_its_examples(spans: Spans) -> Ints:
            return large.where(np.asarray, large.isin(spans.key, pieces.hash))

        own = of_its_examples(taken)
        taken, times = taken.take(own), large.take(times, own)
        if self.manifest.history:
            earlier = self._trained.take(of_its_examples(self._trained))
            taken, times = Spans.join([earlier, taken]), large.concatenate([np.broadcast_to(1, len(earlier)), times])
        return self._count(pieces, taken, times)[0]

    def _count(self, pieces: Pieces, trained: Spans, times: Ints | None = None) -> tuple[TrainedCounts, Spans]:
        """The counts, and the stretches that they leave out, since those have nothing to train and are never due.

        Such a stretch of a chat has only answers that the piece has lost. A loss over whole answers takes no parts.
        """
        counts = history.counts_of(history.spans_of(pieces), trained, times, pieces.source, self._resources.local.map)
        uneven = counts.uneven
        is_empty = large.compute(lambda key: pieces.plain[key] == 0, uneven.key)
        if not len(chats := large.where(np.asarray, is_empty)):
            return counts, Spans.join([])
        if self.manifest.example_kind.has_token_loss:
            parts = history.chat_parts(pieces, uneven.take(chats)).map(self.recount)
            large.put(is_empty, chats, parts.trained == 0)
        return TrainedCounts(counts.most, uneven.take(~is_empty), counts.uneven_counts[~is_empty]), uneven.take(
            is_empty
        )

    def _of_chats(self, stretches: Spans) -> Spans:
        return stretches.take(large.take(self.pieces.plain, stretches.key) == 0)

    def recount(self, parts: Pieces) -> Pieces:
        """Parts of this pool's chats, with their trained tokens counted."""
        return self.manifest.example_kind.recount(parts, self.contents.train.tokens)

    def entries_of(self, source: int, due: DuePieces) -> QueueEntries:
        """A pass over some of a source's pieces, which both number from 0."""
        own = self.pieces_of(source)
        pieces, sizes = self.pieces[own], self.piece_sizes[own]
        entries = entries_of(due, pieces.length, sizes)
        places = large.compute(lambda key: key[pieces.plain[due.parent[key]] == 0], due.parts.key)
        for (some,) in large.each(places) if len(places) else ():
            chats = Spans(due.parent[some], entries.start[some], entries.stop[some])
            parts = history.chat_parts(pieces, chats)
            if self.by == "examples":
                share = chats.lengths / history.spans_of(pieces.take(chats.key)).lengths
                entries.size[some] = np.ceil(sizes[chats.key] * share)
            else:
                entries.size[some] = parts.length if self.by == "tokens" else parts.map(self.recount).trained
        return entries

    @cached_property
    def passes_before(self) -> Amounts:
        return history.passes_made(self.pieces, self.counts, self._sources) if self.counts else np.zeros(self._sources)

    def epoch_amounts(self, *, first: bool) -> Amounts:
        """What an epoch takes of each source. The first one finishes what the history has begun."""
        if first and (begun := self._begun) is not None:
            return self._rest_of_epoch(begun)
        sizes, mixed = self.sizes, self.manifest.mixture
        if first and not (mixed and mixed.portions and mixed.tokens):
            sizes = dataclasses.replace(sizes, first_pass=self._first_pass)
        lacking = [bool(ledger.unused.tokens) for ledger in self.contents.train.ledger.by_source(self._sources)]
        return mixture.epoch_amounts(self.manifest, sizes, lacking, first=first)

    @cached_property
    def _begun(self) -> Amounts | None:
        """What earlier steps have trained of this very mixture, if `--after` came later than `mix`."""
        mixed, every = self.manifest.mixture, self.manifest.history
        own = tuple(steps for steps in every if mixed and mixed.portions and steps.trained not in mixed.after)
        if not own:
            return None
        pool = (
            self if own == every else PiecePool(self.contents.with_manifest(history=own), self.pieces, self._resources)
        )
        return pool.passes_before * self.sizes.size

    def _rest_of_epoch(self, begun: Amounts) -> Amounts:
        epoch = self.epoch_amounts(first=False)
        done = begun[epoch > 0].sum() / epoch.sum()
        rest = 1 - done % 1 if 1 - done % 1 > _FINISHED else 1
        # The source that sets the epoch's length must come to the end of its pass.
        slowest = np.isclose(self.sizes.passes(epoch), 1) & (self._first_pass < self.sizes.size)
        return epoch * (float((self._first_pass[slowest] / epoch[slowest]).max()) if slowest.any() else rest)

    @cached_property
    def _first_pass(self) -> Amounts:
        """The size of each source's least-trained tokens."""
        sizes = self.sizes.size.copy()
        for source in np.flatnonzero(sizes).tolist() if self.counts else ():
            counts = self.counts_of(source)
            if counts and (first := next(partial_passes(counts), None)):
                sizes[source] = self.entries_of(source, first[0]).size.sum(dtype=int)
        return sizes

    @cached_property
    def is_sorted_as_a_whole(self) -> bool:
        return self.manifest.sort is not None and any(stage.name == "sort" for stage in self.manifest.stages)

    @property
    def is_sorted_by_length(self) -> bool:
        return self.manifest.sort is not None and self.manifest.sort.by == LENGTH

    def is_sorted(self, source: int) -> bool:
        own = any(stage.name == "sort" for stage in self.manifest.sources[source].stages)
        return self.is_sorted_as_a_whole or (own and self.manifest.sort is not None)

    @cached_property
    def _is_shared_at(self) -> Bools:
        """For each `packed_piece`, whether several sources hold its example."""
        pieces, marks = self.pieces, large.zeros(len(self.pieces), bool)
        for (group,) in by_hash(pieces.hash):
            shared = _in_several(pieces.hash[group], pieces.source[group])
            marks[pieces.packed_piece[group][shared]] = True
        return marks

    def is_shared(self, pieces: Pieces) -> Bools:
        """For pieces of this pool, or parts of them: whether several sources hold their example."""
        if not self.overlapping:
            return np.broadcast_to(False, len(pieces))
        return large.take(self._is_shared_at, pieces.packed_piece)

    def shared_spans(self, pieces: Pieces) -> Spans:
        """The spans of those pieces whose example several sources hold."""
        return history.spans_of(pieces.take(large.where(np.asarray, self.is_shared(pieces))))

    def passes_added(self, train: Split, stored: Mapping[int, Count]) -> Amounts:
        """How often a split trains each source's average token, also through other sources that hold it."""
        tokens = np.zeros(self._sources)
        for source, count in stored.items():
            tokens[source] = count.tokens
        if self.counts and len(self._of_chats(self.counts.uneven)):
            # A part of a chat counts by its share of the chat, whatever context it holds.
            is_own_window = (train.pieces.plain == 0) & train.pieces.is_window & ~self.is_shared(train.pieces)
            parts = train.entry_pieces(large.where(np.asarray, train.stored(is_own_window)))
            whole = self.pieces.take(self.indexes_of(parts))
            counted = whole.length * (history.spans_of(parts).lengths / history.spans_of(whole).lengths)
            tokens += np.bincount(parts.source, counted - parts.length, self._sources)
        if self.overlapping:
            taken = train.entry_pieces(large.where(np.asarray, train.stored(self.is_shared(train.pieces))))
            held = self.pieces.take(large.where(np.asarray, self.is_shared(self.pieces)))
            counts = self._count(held, history.spans_of(taken))[0]
            tokens -= mixture.by_source(taken, taken.length, self._sources)
            held_tokens = mixture.by_source(held, held.length, self._sources)
            tokens += history.passes_made(held, counts, self._sources) * held_tokens
        return np.asarray(tokens / np.maximum(self.sizes.tokens, 1))

    @cached_property
    def overlapping(self) -> list[int]:
        """The sources that have examples in common. A large pool is judged by the examples of some hashes."""
        if np.count_nonzero(self.sizes.pieces) < 2:
            return []
        rarity = np.uint64(len(self.pieces) // (2 * large.CHUNK) + 1)
        some = self.pieces.only("hash", "source")
        some = some.take(large.where(lambda hashes: hashes % rarity == 0, some.hash)) if rarity > 1 else some
        shared = _in_several(some.hash, some.source)
        source, hashes = some.source[shared], some.hash[shared]
        shared_tokens = np.bincount(source, some.length[shared], self._sources)
        is_notable = shared_tokens > _OVERLAP * np.bincount(some.source, some.length, self._sources)
        # A large source may hold all of a small one, and hardly notice.
        return [int(number) for number in np.unique(source[np.isin(hashes, hashes[is_notable[source]])])]


def _in_several(hashes: Ints, sources: Ints) -> Ints:
    """The indexes of the pieces whose hash several sources have."""
    if not len(hashes):
        return np.zeros(0, np.int64)
    # The pieces of a split example mostly stand together, and one can stand for all.
    starts = np.flatnonzero(np.append(True, (hashes[1:] != hashes[:-1]) | (sources[1:] != sources[:-1])))
    order = stable_order(hashes[starts])
    sorted_hashes, sorted_sources = hashes[starts[order]], sources[starts[order]]
    firsts = np.flatnonzero(np.append(True, sorted_hashes[1:] != sorted_hashes[:-1]))
    is_mixed = np.minimum.reduceat(sorted_sources, firsts) != np.maximum.reduceat(sorted_sources, firsts)
    shared = order[np.repeat(is_mixed, np.diff(firsts, append=len(order)))]
    return span_indexes(starts[shared], np.diff(starts, append=len(hashes))[shared])
