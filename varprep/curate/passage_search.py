"""The search for a test set's passages in examples.

A passage is found where the same letters and symbols stand between two edges of words, however they are spaced.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from varprep.base.arrays import Bools, Ints, span_indexes, take_spans
from varprep.base.frozen import frozen
from varprep.base.large import first_of_each, number_keys
from varprep.curate.example_text import TextReader, runs_of
from varprep.curate.hashed_words import QUESTION_MARK, SENTENCE_END, HashedWords
from varprep.curate.passages import ANCHORS, LENGTH_MASK, Passages, Placement, anchor_sizes
from varprep.curate.scan import ScannedTokens
from varprep.curate.sorted_arrays import sorted_unique
from varprep.curate.stems import Stem
from varprep.model.segments import Trait, has_trait

_SPARE_TOKENS = 16
"""A message with the letters of a passage has at most two tokens for each, and these for its markup."""


@frozen
class _Anchors:
    """The distinct `Passages.keys` of the passages that are looked up by their first `size` letters, sorted."""

    size: int
    keys: Ints

    @cached_property
    def _table(self) -> tuple[Bools, np.uint64]:
        bits = min(len(self.keys).bit_length() + 6, 27)
        table, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        table[self.keys >> shift] = True
        return table, shift

    def candidates(self, words: HashedWords) -> tuple[Ints, Ints]:
        """The letters at which a passage may start and stop."""
        starts, (table, shift) = words.starts, self._table
        hashes = words.hashes(starts, starts + self.size)
        likely = np.flatnonzero(table.take((hashes >> shift).view(np.int64)))
        firsts = np.searchsorted(self.keys, hashes[likely] & ~LENGTH_MASK)
        counts = np.searchsorted(self.keys, hashes[likely] | LENGTH_MASK, side="right") - firsts
        starts = np.repeat(starts[likely], counts)
        return starts, starts + (self.keys[span_indexes(firsts, counts)] & LENGTH_MASK).astype(np.int64)


@frozen
class PassageSearch:
    reader: TextReader
    anchors: tuple[_Anchors, ...]
    hashes: Ints
    """Those of the passages, sorted. Each is listed once for each different quote that it is part of."""
    quotes: Ints
    needed: Ints
    placements: Ints
    entries: Ints
    """Its first entry in `Passages`."""
    longest_message: int
    stems: Mapping[int, Stem]
    is_stem: Bools
    """Its hash is in `stems`."""

    @classmethod
    def of(cls, passages: Passages, stems: Mapping[int, Stem], reader: TextReader) -> "PassageSearch":
        lengths, is_message = passages.stops - passages.starts, passages.placements == Placement.MESSAGE
        sizes = np.where(is_message, 0, anchor_sizes(lengths))
        anchors = (_Anchors(int(size), sorted_unique(passages.keys[sizes == size])) for size in ANCHORS)
        entries = first_of_each(passages.hashes, passages.quotes, passages.placements)
        columns = (
            column[entries] for column in (passages.hashes, passages.quotes, passages.needed, passages.placements)
        )
        hashes, quotes, needed, placements = columns
        used, longest = tuple(each for each in anchors if len(each.keys)), int(lengths[is_message].max(initial=0))
        is_stem = np.isin(hashes, np.array(list(stems), np.uint64))
        return cls(reader, used, hashes, quotes, needed, placements, entries, longest, stems, is_stem)

    def __call__(self, batch: ScannedTokens) -> Ints:
        """Rows of an example and a passage's entry in `Passages`, where the example holds enough of that one's quote.

        Each such example and each such quote is in a row, but not every pair of them.
        """
        hits = [np.zeros((2, 0), np.int64), *self._anywhere(batch), *self._as_messages(batch)]
        examples, places = np.concatenate(hits, axis=1)
        distinct = np.sort(first_of_each(examples, places))
        examples, places = examples[distinct], places[distinct]
        pairs, counts = number_keys(examples, self.quotes[places])
        enough = counts[pairs] >= self.needed[places]
        examples, places = examples[enough], places[enough]
        rows = np.union1d(first_of_each(examples), first_of_each(self.quotes[places]))
        return np.stack([examples[rows] + batch.first, self.entries[places[rows]]], axis=1)

    def _hits(self, hashes: Ints, *, are_messages: bool) -> Ints:
        """For the stretches that are passages: a row of their indexes, and one of their places in `self.hashes`."""
        firsts = np.searchsorted(self.hashes, hashes)
        counts = np.searchsorted(self.hashes, hashes, side="right") - firsts
        places = span_indexes(firsts, counts)
        is_wanted = (self.placements[places] == Placement.MESSAGE) == are_messages
        return np.stack([np.repeat(np.arange(len(hashes)), counts), places])[:, is_wanted]

    def _anywhere(self, batch: ScannedTokens) -> Iterator[Ints]:
        """A system prompt is searched too, since a test question may stand there as an example."""
        for words, first in self.reader.words(batch, has_trait(batch.roles, Trait.WORDLESS)):
            if batch.tokens.mask is None:  # each text is a whole document
                found, places = self._hits(words.hashes(*words.text_spans), are_messages=True)
                yield np.stack([found + first, places])
            if not self.anchors:
                continue
            starts, stops = map(np.concatenate, zip(*(each.candidates(words) for each in self.anchors), strict=True))
            whole = np.flatnonzero(words.is_edge.take(stops, mode="clip"))
            whole = whole[np.argsort(starts[whole], kind="stable")]
            found, places = self._hits(words.hashes(starts[whole], stops[whole]), are_messages=False)
            starts, stops, counts = starts[whole[found]], stops[whole[found]], np.ones(len(places), bool)
            for hit in np.flatnonzero((self.placements[places] != Placement.ANYWHERE) | self.is_stem[places]).tolist():
                counts[hit] = self._is_asked(places[hit], words, starts[hit], stops[hit])
            yield np.stack([np.searchsorted(words.starts[words.ends], starts) + first, places])[:, counts]

    def _is_asked(self, place: int, words: HashedWords, start: int, stop: int) -> bool:
        """Whether a short question stands here, and not the same words in another sentence or with other options."""
        placement = self.placements[place]
        if placement != Placement.ANYWHERE and not words.is_followed_by(stop, SENTENCE_END):
            return False
        if placement == Placement.SENTENCE and not (
            words.starts_sentence(start) or words.is_followed_by(stop, QUESTION_MARK)
        ):
            return False
        return not self.is_stem[place] or self.stems[int(self.hashes[place])].is_asked(words, stop)

    def _as_messages(self, batch: ScannedTokens) -> Iterator[Ints]:
        if not self.longest_message or batch.tokens.mask is None:
            return
        starts, lengths, owners = runs_of(
            has_trait(self.reader.roles(batch), Trait.REQUEST | Trait.UNKNOWN), batch.lengths
        )
        if len(short := np.flatnonzero(lengths <= 2 * self.longest_message + _SPARE_TOKENS)):
            words = self.reader.words_of(take_spans(batch.tokens.ids, starts[short], lengths[short]), lengths[short])
            found, places = self._hits(words.hashes(*words.text_spans), are_messages=True)
            yield np.stack([owners[short[found]], places])
