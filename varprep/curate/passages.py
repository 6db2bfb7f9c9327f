"""Chooses the passages by which a test record is looked for. docs/reference/curating.md gives the rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from varprep.base.arrays import Bools, Ints
from varprep.base.large import first_of_each, stretches
from varprep.curate.against import RecordField
from varprep.curate.sorting import is_among
from varprep.curate.words import Words, windows

ANCHORS = np.array([1, 4, 12, 32])
"""A passage is looked up by its first letters: as many as the largest of these that it has."""
LENGTH_MASK = np.uint64(2**16 - 1)

_USUAL_WORDS = 13
_ENOUGH_WORDS = 39
"""An example that holds so many words of a field goes, however long the field is."""
_LEAST_WORDS = 8
"""Fewer words than this occur in unrelated texts by chance."""
_LEAST_QUESTION, _LEAST_MESSAGE = 5, 3
"""The size of a question that is looked for anywhere, and of one that is looked for as a whole message."""
_SEVERAL = 3
_MANY = 5, 50
"""A tenth of a file's records is many, within these limits."""
_BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Passages:
    """An entry for each passage of each record. A quote is a stretch of a field, and its passages overlap."""

    hashes: Ints
    keys: Ints
    """The hash of its first letters, with its length in the low bits. 0 if it must be a whole message."""
    quotes: Ints
    """The hash of its quote."""
    needed: Ints
    """How many different passages of that quote an example must hold to be removed."""
    records: Ints
    texts: Ints
    """Which of its record's fields it is from."""
    starts: Ints
    """Where it starts and stops among the letters of that field."""
    stops: Ints

    @classmethod
    def join(cls, parts: Sequence["Passages"]) -> "Passages":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])))

    def __len__(self) -> int:
        return len(self.hashes)

    def quoted(self, entry: int, record: Sequence[RecordField]) -> str:
        return Words.of_texts([record[self.texts[entry]].text]).spaced(self.starts[entry], self.stops[entry])


class _Fields(NamedTuple):
    """Some records' fields, with an entry in each array for each."""

    words: Words
    records: Ints
    texts: Ints
    is_question: Bools


def choose_passages(records: Sequence[Sequence[RecordField]], size: int | None) -> tuple[Passages, str | None]:
    """The passages of one file's records, and a sample of the common ones that were left out, if any were.

    With a `size`, that is the words of a passage, and any one passage is enough to remove an example.
    """
    size, enough = (size, size) if size else (_USUAL_WORDS, _ENOUGH_WORDS)
    (common, labels), sample = _common(records, size), None
    parts: list[Passages] = []
    for some in _in_batches(records):
        firsts, stops, _ = windows(some.words.firsts, some.words.counts, size)
        is_common = is_among(_hashes(some.words, firsts, stops), common)
        parts += _passages(some, size, enough, (firsts[is_common], stops[is_common]), labels)
        if sample is None and len(long := np.flatnonzero(is_common & (stops - firsts >= min(size, _LEAST_WORDS)))):
            sample = some.words.spaced(some.words.starts[firsts[long[0]]], some.words.stops[stops[long[0]] - 1])
    return Passages.join(parts), sample


def _common(records: Sequence[Sequence[RecordField]], size: int) -> tuple[Ints, Ints]:
    """The sorted hashes of the passages, and of the whole fields, that identify no record, since several have them.

    An instruction is part of different texts and different questions. A whole field, such as the article that some
    questions are about, must be in many records to count as a label or a licence.
    """
    distinct = list(dict.fromkeys(map(tuple, records)))
    questions = np.array([hash(tuple(one.text for one in record if one.is_question)) for record in distinct])
    found = []
    for some in _in_batches(distinct):
        firsts, stops, each = windows(some.words.firsts, some.words.counts, size)
        owners = some.words.hashes(*some.words.text_spans), questions[some.records], some.records
        found.append([_hashes(some.words, firsts, stops), *(np.repeat(one, each) for one in owners)])
    hashes, texts, asked, numbers = map(np.concatenate, zip(*found, strict=True))
    many = np.clip(len(distinct) / 10, *_MANY)
    instructions = np.intersect1d(_held_by(_SEVERAL, texts, hashes), _held_by(_SEVERAL, asked, hashes))
    return np.union1d(instructions, _held_by(many, numbers, hashes)), _held_by(many, numbers, texts)


def _held_by(least: float, owners: Ints, hashes: Ints) -> Ints:
    """The hashes that have at least so many different owners, sorted."""
    distinct, counts = np.unique(hashes[first_of_each(hashes, owners)], return_counts=True)
    return np.asarray(distinct[counts >= least])


def _passages(some: _Fields, size: int, enough: int, common: tuple[Ints, Ints], labels: Ints) -> Iterator[Passages]:
    """The passages of some fields, given the first entry of each of their common windows and the one after its last."""
    words, counts, sizes = some.words, some.words.counts, some.words.sizes
    entries_a_word = np.maximum(counts / np.maximum(sizes, 0.5), 1)  # 2 in Chinese
    opened, closed = (np.bincount(edges, minlength=len(words.starts)) for edges in common)
    is_own = np.cumsum(opened - closed) == 0
    is_own[words.ends] = False

    # Each run of words that are the record's own is a quote, unless it is too short.
    run_firsts, run_stops = np.flatnonzero(np.diff(is_own, prepend=False)).reshape(-1, 2).T
    fields, run_words = np.searchsorted(words.ends, run_firsts), run_stops - run_firsts
    is_long = (run_words >= size) | (run_words / entries_a_word[fields] >= _LEAST_WORDS)
    fields, run_firsts, run_words = fields[is_long], run_firsts[is_long], run_words[is_long]
    # Unrelated texts share stock phrases. So an example must hold a third of a question, or half of a Chinese one.
    shares = np.where(some.is_question, np.interp(entries_a_word, [1, 2], [1 / 3, 1 / 2]), 2 / 3)
    needed = np.clip((run_words * shares[fields]).astype(np.int64), size, enough) - size + 1
    yield _quotes(some, run_firsts, run_words, size, needed)

    # All of a field that those don't cover: it is short, or it is filled into a common form.
    is_wanted = np.bincount(fields, run_words, len(counts)) < counts
    is_label = is_among(words.hashes(*words.text_spans), labels)
    is_anywhere = is_wanted & ~is_label & (sizes >= np.where(some.is_question, _LEAST_QUESTION, _LEAST_WORDS))
    yield _quotes(some, words.firsts[is_anywhere], counts[is_anywhere], counts[is_anywhere], 1)

    is_message = some.is_question & is_wanted & ~is_anywhere & (sizes >= _LEAST_MESSAGE)
    starts, stops = (edges[is_message] for edges in words.text_spans)
    hashes = words.hashes(starts, stops)
    yield Passages(
        hashes, np.zeros_like(hashes), hashes, np.ones(len(hashes), np.int32), *_origins(some, starts, stops)
    )


def _quotes(some: _Fields, firsts: Ints, counts: Ints, size: Ints | int, needed: Ints | int) -> Passages:
    """The passages of `size` words in some runs of words. A shorter run is one passage."""
    words = some.words
    window_firsts, window_stops, each = windows(firsts, counts, size)
    starts = words.starts[window_firsts]
    lengths = np.minimum(words.stops[window_stops - 1] - starts, int(LENGTH_MASK))
    keys = words.hashes(starts, starts + anchor_sizes(lengths)) & ~LENGTH_MASK | lengths.astype(np.uint64)
    hashes, owners = words.hashes(starts, starts + lengths), np.repeat(np.arange(len(each)), each)
    # A text that repeats itself has fewer different passages.
    needed = np.minimum(needed, np.bincount(owners[first_of_each(owners, hashes)], minlength=len(each)))
    quotes = _hashes(words, firsts, firsts + counts) + needed.astype(np.uint64)
    return Passages(
        hashes, keys, quotes[owners], needed[owners].astype(np.int32), *_origins(some, starts, starts + lengths)
    )


def anchor_sizes(lengths: Ints) -> Ints:
    return np.asarray(ANCHORS[np.searchsorted(ANCHORS, lengths, side="right") - 1])


def _origins(some: _Fields, starts: Ints, stops: Ints) -> list[Ints]:
    """The last four columns of `Passages` for these stretches of letters."""
    text_starts, text_stops = some.words.text_spans
    owners = np.searchsorted(text_stops, starts)
    places = (edges - text_starts[owners] for edges in (starts, stops))
    return [column.astype(np.int32) for column in (some.records[owners], some.texts[owners], *places)]


def _hashes(words: Words, firsts: Ints, stops: Ints) -> Ints:
    """Of the entries from `firsts` up to `stops`."""
    return words.hashes(words.starts[firsts], words.stops[stops - 1])


def _in_batches(records: Sequence[Sequence[RecordField]]) -> Iterator[_Fields]:
    characters = np.array([sum(len(one.text) + 1 for one in record) for record in records])
    for low, high in stretches(characters, _BATCH_CHARACTERS):
        listed = [(number, text, one) for number in range(low, high) for text, one in enumerate(records[number])]
        if listed:
            numbers, texts, own = zip(*listed, strict=True)
            is_question = np.array([one.is_question for one in own])
            yield _Fields(Words.of_texts(one.text for one in own), np.array(numbers), np.array(texts), is_question)
