"""The passages of a test set, and the search for them in examples.

A passage is found where the same letters stand between the same two edges of words, however they are spaced.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base.arrays import Bools, Ints, run_sums, span_indexes
from varprep.base.large import stretches
from varprep.curate.scan import Batch
from varprep.curate.sorting import is_new, sorted_unique
from varprep.curate.spelling import END, Spelling
from varprep.curate.words import Words

_ANCHORS = np.array([1, 4, 12, 32])
"""A passage is looked up by its first letters: as many as the largest of these that it has."""
_BATCH_CHARACTERS = 2**18
_LENGTH_BITS = 16
_LENGTH_MASK = np.uint64((1 << _LENGTH_BITS) - 1)


@dataclass(frozen=True)
class _Anchors:
    """The distinct openings of one size. Each key is an opening's hash, with a passage's length in its low bits."""

    size: int
    keys: Ints

    @cached_property
    def _table(self) -> tuple[Bools, np.uint64]:
        bits = min(len(self.keys).bit_length() + 6, 27)
        table, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        table[self.keys >> shift] = True
        return table, shift

    def candidates(self, words: Words) -> tuple[Ints, Ints]:
        """The letters at which a passage may start and stop."""
        starts, (table, shift) = words.edges[:-1], self._table
        hashes = words.hashes(starts, starts + self.size)
        likely = np.flatnonzero(table.take((hashes >> shift).view(np.int64)))
        entries, counts = _between(self.keys, hashes[likely] & ~_LENGTH_MASK, hashes[likely] | _LENGTH_MASK)
        starts = np.repeat(starts[likely], counts)
        return starts, starts + (self.keys[entries] & _LENGTH_MASK).astype(np.int64)


@dataclass(frozen=True)
class Passages:
    """Every run of `size` words in the test records' texts. A record with no text so long needs all its texts found."""

    spelling: Spelling
    anchors: tuple[_Anchors, ...]
    runs: Ints
    """The hash of every full run, sorted. `run_records` has the record of each."""
    run_records: Ints
    leads: Ints
    """The hash of each short record's longest text, sorted. `lead_records` has the record of each."""
    lead_records: Ints
    parts: Ints
    """The hashes of the short records' texts, in the order of `part_records`, which is sorted."""
    part_records: Ints

    @classmethod
    def of(cls, records: Sequence[Sequence[str]], size: int, spelling: Spelling) -> "Passages":
        texts = [text for record in records for text in record]
        owners = np.repeat(np.arange(len(records)), list(map(len, records)))
        columns = [np.concatenate(column) for column in zip(*_runs_of(texts, size), strict=True)]
        hashes, openings, lengths, runs, counts = columns
        is_full, owners = np.repeat(counts >= size, runs), np.repeat(owners, runs)
        is_part = ~np.isin(owners, owners[is_full])
        full = np.flatnonzero(is_full)[np.argsort(hashes[is_full], kind="stable")]
        parts = np.flatnonzero(is_part)[np.lexsort((-lengths[is_part], owners[is_part]))]
        leads = parts[is_new(owners[parts])]
        leads = leads[np.argsort(hashes[leads], kind="stable")]
        sizes = _anchor_sizes(lengths) * (is_full | is_part)
        anchors = [_Anchors(int(size), sorted_unique(openings[sizes == size])) for size in _ANCHORS]
        tables = (column[chosen] for chosen in (full, leads, parts) for column in (hashes, owners))
        return cls(spelling, tuple(each for each in anchors if len(each.keys)), *tables)

    def __call__(self, batch: Batch) -> Ints:
        """Rows of an example, a record that it holds, and the hash of the passage.

        Each such example and each such record is in a row, but not every pair of them.
        """
        words = Words.of_batch(batch, self.spelling)
        starts, stops = map(np.concatenate, zip(*(each.candidates(words) for each in self.anchors), strict=True))
        whole = words.edges.take(np.searchsorted(words.edges, stops), mode="clip") == stops
        order = np.flatnonzero(whole)[np.argsort(starts[whole], kind="stable")]
        hashes = words.hashes(starts[order], stops[order])
        examples = np.searchsorted(words.edges[words.ends], starts[order]) + batch.first
        return np.concatenate([self._with_runs(examples, hashes), self._with_whole_records(examples, hashes)])

    def _with_runs(self, examples: Ints, hashes: Ints) -> Ints:
        low = np.searchsorted(self.runs, hashes)
        found = np.flatnonzero(np.searchsorted(self.runs, hashes, side="right") > low)
        of_example = found[is_new(examples[found])]
        of_passage = np.sort(found[np.unique(hashes[found], return_index=True)[1]])
        entries, counts = _between(self.runs, hashes[of_passage], hashes[of_passage])
        records, firsts = np.unique(self.run_records[entries], return_index=True)
        hits = np.append(of_example, np.repeat(of_passage, counts)[firsts])
        return _rows(examples[hits], np.append(self.run_records[low[of_example]], records), hashes[hits])

    def _with_whole_records(self, examples: Ints, hashes: Ints) -> Ints:
        present, distinct = np.unique(hashes + examples.astype(np.uint64), return_index=True)
        entries, counts = _between(self.leads, hashes[distinct], hashes[distinct])
        hits, records = np.repeat(distinct, counts), self.lead_records[entries]
        parts, counts = _between(self.part_records, records, records)
        needed = self.parts[parts] + np.repeat(examples[hits], counts).astype(np.uint64)
        whole = run_sums(np.isin(needed, present), counts) == counts
        return _rows(examples[hits[whole]], records[whole], hashes[hits[whole]])


def passages_of(texts: Sequence[str], size: int) -> dict[int, str]:
    """The passages of one record as plain words, by the hash that a row of `Passages` gives."""
    words = Words.of(_joined(texts))
    starts, stops, _ = words.sequences(size)
    spaced, first, last = words.spaced(), np.searchsorted(words.edges, starts), np.searchsorted(words.edges, stops)
    places = zip((starts + first).tolist(), (stops + last - 1).tolist(), strict=True)
    return dict(zip(words.hashes(starts, stops).view(np.int64).tolist(), (spaced[a:b] for a, b in places), strict=True))


def _runs_of(texts: Sequence[str], size: int) -> Iterator[tuple[Ints, ...]]:
    """A batch at a time: each run's hash, anchor key and letters; then each text's runs and words."""
    for low, high in stretches(np.array([len(text) + 1 for text in texts]), _BATCH_CHARACTERS):
        words = Words.of(_joined(texts[low:high]))
        starts, stops, runs = words.sequences(size)
        stops = np.minimum(stops, starts + int(_LENGTH_MASK))
        lengths = stops - starts
        keys = words.hashes(starts, starts + _anchor_sizes(lengths)) & ~_LENGTH_MASK | lengths.astype(np.uint64)
        yield words.hashes(starts, stops), keys, lengths, runs, words.counts


def _joined(texts: Iterable[str]) -> str:
    return "".join(unicodedata.normalize("NFC", text).replace(END, " ") + END for text in texts)


def _anchor_sizes(lengths: Ints) -> Ints:
    return np.asarray(_ANCHORS[np.searchsorted(_ANCHORS, lengths, side="right") - 1])


def _between(keys: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
    """The entries of sorted `keys` in each of these closed ranges, end to end, and how many each range has."""
    firsts = np.searchsorted(keys, lows)
    counts = np.searchsorted(keys, highs, side="right") - firsts
    return span_indexes(firsts, counts), counts


def _rows(examples: Ints, records: Ints, hashes: Ints) -> Ints:
    return np.stack([examples, records, hashes.view(np.int64)], axis=1)
