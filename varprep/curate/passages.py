"""Chooses the passages by which a test record is looked for. docs/guides/curating.md has an outline."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from varprep.base.arrays import Bools, Ints, run_sums
from varprep.base.frozen import frozen
from varprep.base.large import first_of_each, stretches
from varprep.curate.evaluation_records import MOST_VARIANTS, USUAL_WORDS, FieldKind, RecordField, many_of
from varprep.curate.hashed_words import FINAL_MARK, HashedWords, windows
from varprep.curate.sorted_arrays import is_among

ANCHORS = np.array([1, 4, 12, 32])
"""A passage is looked up by its first letters: as many as the largest of these that it has."""
LENGTH_MASK = np.uint64(2**16 - 1)

_ENOUGH_WORDS = 39
"""An example that holds so many words of a field goes, however long the field is."""
_CHANCE_WORDS = 8
"""Fewer words than this occur in unrelated texts by chance, unless they are a sentence."""
_LEAST_SIZES = {
    # To be looked for as a whole message of the user, and to be looked for anywhere.
    FieldKind.QUESTION: (3, 5),
    FieldKind.LINE: (3, np.inf),
    FieldKind.OPTION: (5, _CHANCE_WORDS),
    FieldKind.COLUMN: (5, _CHANCE_WORDS),
    FieldKind.TURN: (USUAL_WORDS, 26),
    FieldKind.INSTRUCTION: (3, 5),
}
_LEAST_AS_MESSAGE, _LEAST_ANYWHERE = np.array([_LEAST_SIZES[kind] for kind in FieldKind]).T
_SEVERAL = 3
_BATCH_CHARACTERS = 2**18


class Placement(enum.IntEnum):
    """Where a passage must stand in an example."""

    ANYWHERE = 0
    SENTENCE_END = 1
    """For a short sentence, which asks something else if it goes on."""
    SENTENCE = 2
    """For a short phrase: it must be a sentence of its own, or end a question."""
    MESSAGE = 3
    """It must be a whole message of the user, or a whole document."""


@frozen
class Passages:
    """An entry for each passage of each record. A quote is a stretch of a field, and its passages overlap."""

    hashes: Ints
    keys: Ints
    """The hash of its first letters, with its length in the low bits."""
    quotes: Ints
    """The hash of its quote."""
    needed: Ints
    """How many different passages of that quote an example must hold to be removed."""
    placements: Ints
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
        return HashedWords.of_texts([record[self.texts[entry]].text]).quoted(self.starts[entry], self.stops[entry])


class _Fields(NamedTuple):
    """Some records' fields, with an entry in each array for each."""

    words: HashedWords
    records: Ints
    texts: Ints
    kinds: Ints

    def windows(self, size: int) -> "_WordWindows":
        """The passages of `size` words. A question's lines have none, since the question has them all."""
        firsts, stops, each = windows(self.words.firsts, self.words.counts * (self.kinds != FieldKind.LINE), size)
        return _WordWindows(firsts, stops, _hashes(self.words, firsts, stops), each)

    def covered(self, passages: "_WordWindows", among: Ints) -> Bools:
        """For each entry of `words`, whether it is in a passage that has one of these sorted hashes."""
        chosen, count = is_among(passages.hashes, among), len(self.words.starts)
        opened, closed = (np.bincount(edges[chosen], minlength=count) for edges in (passages.firsts, passages.stops))
        return np.asarray(np.cumsum(opened - closed) > 0)

    def runs(self, marks: Bools) -> tuple[Ints, Ints, Ints]:
        """The field, the first entry and the words of each run of marked words."""
        marks[self.words.ends] = False
        firsts, stops = np.flatnonzero(np.diff(marks, prepend=False)).reshape(-1, 2).T
        return np.searchsorted(self.words.ends, firsts), firsts, stops - firsts


class _WordWindows(NamedTuple):
    firsts: Ints
    stops: Ints
    hashes: Ints
    each: Ints
    """How many each field has."""


def choose_passages(records: Sequence[Sequence[RecordField]], size: int | None) -> tuple[Passages, str | None]:
    """The passages of one file's records, and a sample of the common ones that were left out, if any were.

    With a `size`, that is the words of a passage, and any one passage is enough to remove an example.
    """
    (common, labels), sample = _common(records, size or USUAL_WORDS), None
    parts: list[Passages] = []
    for some in _in_batches(records):
        is_common = some.covered(some.windows(size or USUAL_WORDS), common)
        parts += _passages(some, size, is_common, labels)
        _, firsts, counts = some.runs(is_common)
        if sample is None and len(long := np.flatnonzero(counts >= min(size or _CHANCE_WORDS, _CHANCE_WORDS))):
            first, count = firsts[long[0]], min(counts[long[0]], size or USUAL_WORDS)
            sample = some.words.spaced(some.words.starts[first], some.words.stops[first + count - 1])
    return Passages.join(parts), sample


def _common(records: Sequence[Sequence[RecordField]], size: int) -> tuple[Ints, Ints]:
    """The sorted hashes of the passages, and of the whole fields, that identify no record, since others have them too.

    Those are what many records have, such as a label or a licence, and what several different questions have beside
    more words of their own, such as an instruction. Questions that share most of their words are variants of one.
    """
    distinct = list(dict.fromkeys(map(tuple, records)))
    questions = np.array([hash(tuple(one.text for one in record if one.is_question)) for record in distinct])
    found, whole = [], []
    for some in _in_batches(distinct):
        passages, texts = some.windows(size), some.words.hashes(*some.words.text_spans)
        owners = texts, questions[some.records], some.records
        found.append([passages.hashes, *(np.repeat(one, passages.each) for one in owners)])
        whole.append([some.records, texts])
    hashes, texts, asked, numbers = map(np.concatenate, zip(*found, strict=True))

    def in_questions(least: int, chosen: Bools | slice = slice(None)) -> Ints:
        in_texts, in_asked = (_held_by(least, owners[chosen], hashes[chosen]) for owners in (texts, asked))
        return np.intersect1d(in_texts, in_asked)

    many = many_of(len(distinct))
    frequent, shared = _held_by(many, numbers, hashes), in_questions(_SEVERAL)
    if len(shared):
        frequent = np.union1d(frequent, in_questions(MOST_VARIANTS + 1))
        is_own = [_is_mostly_own(some, size, frequent, shared) for some in _in_batches(distinct)]
        shared = in_questions(_SEVERAL, np.concatenate(is_own))
    return np.union1d(shared, frequent), _held_by(many, *map(np.concatenate, zip(*whole, strict=True)))


def _is_mostly_own(some: _Fields, size: int, frequent: Ints, shared: Ints) -> Bools:
    """For each passage: whether, of its field's words that are not `frequent`, fewer than half are `shared`."""
    passages, entries = some.windows(size), some.words.counts + 1
    counts = ~some.covered(passages, frequent)
    is_own = 2 * run_sums(counts & some.covered(passages, shared), entries) < run_sums(counts, entries) - 1
    return np.repeat(is_own, passages.each)


def _held_by(least: float, owners: Ints, hashes: Ints) -> Ints:
    """The hashes that have at least so many different owners, sorted."""
    distinct, counts = np.unique(hashes[first_of_each(hashes, owners)], return_counts=True)
    return np.asarray(distinct[counts >= least])


def _passages(some: _Fields, exact_size: int | None, is_common: Bools, labels: Ints) -> Iterator[Passages]:
    """The passages of some fields, given which of their words are common."""
    words, counts, sizes = some.words, some.words.counts, some.words.sizes
    size, is_question = exact_size or USUAL_WORDS, some.kinds == FieldKind.QUESTION
    least = _LEAST_ANYWHERE[some.kinds]
    entries_a_word = np.maximum(counts / np.maximum(sizes, 0.5), 1)  # 2 in Chinese

    # Each run of words that are the record's own is a quote, unless it is too short.
    fields, firsts, run_words = some.runs(~is_common & np.repeat(some.kinds != FieldKind.LINE, counts + 1))
    run_sizes = np.where(run_words == counts[fields], sizes[fields], run_words / entries_a_word[fields])
    is_long = (run_sizes >= least[fields]) | (run_words >= (exact_size or np.inf))
    fields, firsts, run_words, run_sizes = (column[is_long] for column in (fields, firsts, run_words, run_sizes))
    if exact_size:
        yield _quotes(some, firsts, run_words, size, 1, (run_sizes < _CHANCE_WORDS) & (run_words < size))
    else:
        # Unrelated texts share stock phrases. So an example must hold a third of a question, and more of an answer.
        shares, scale = np.where(is_question, 1 / 3, 2 / 3)[fields], entries_a_word[fields]
        fewest = np.maximum(least[fields], size) * scale
        needed = np.clip(run_words * shares, fewest, _ENOUGH_WORDS * scale).astype(np.int64)
        run_size = np.where(needed >= run_words, run_words, size)
        yield _quotes(some, firsts, run_words, run_size, np.maximum(needed - size + 1, 1), run_sizes < _CHANCE_WORDS)

    # All of a field that those don't cover, since it is filled into a common form.
    is_label = is_among(words.hashes(*words.text_spans), labels)
    has_options = np.isin(some.records, some.records[some.kinds == FieldKind.OPTION])
    is_stem = is_question & has_options & (sizes < USUAL_WORDS) | (some.kinds == FieldKind.INSTRUCTION)
    is_whole = (np.bincount(fields, run_words, len(counts)) < counts) & (sizes >= least) & (~is_label | is_stem)
    yield _quotes(some, words.firsts[is_whole], counts[is_whole], counts[is_whole], 1, sizes[is_whole] < _CHANCE_WORDS)

    # What is too short or too common to be looked for anywhere still counts where a user says nothing else.
    is_message = (sizes < least) | is_label | is_stem
    is_message &= sizes >= np.where(is_label & ~is_question, _CHANCE_WORDS, _LEAST_AS_MESSAGE[some.kinds])
    yield _messages(some, *(edges[is_message] for edges in words.text_spans))
    fields, firsts, run_words = some.runs(is_common)
    is_message = is_question[fields] & (run_words >= size)
    yield _messages(some, words.starts[firsts[is_message]], words.stops[(firsts + run_words - 1)[is_message]])


def _messages(some: _Fields, starts: Ints, stops: Ints) -> Passages:
    hashes, count = some.words.hashes(starts, stops), len(starts)
    needed, placements = np.ones(count, np.int32), np.full(count, Placement.MESSAGE, np.int8)
    return Passages(hashes, np.zeros_like(hashes), hashes, needed, placements, *_origins(some, starts, stops))


def _quotes(
    some: _Fields, firsts: Ints, counts: Ints, size: Ints | int, needed: Ints | int, is_short: Bools
) -> Passages:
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
    placements = np.full(len(each), Placement.ANYWHERE, np.int8)
    for run in np.flatnonzero(is_short):
        is_sentence = words.is_followed_by(words.stops[firsts[run] + counts[run] - 1], FINAL_MARK)
        placements[run] = Placement.SENTENCE_END if is_sentence else Placement.SENTENCE
    origins = _origins(some, starts, starts + lengths)
    return Passages(hashes, keys, quotes[owners], needed[owners].astype(np.int32), placements[owners], *origins)


def anchor_sizes(lengths: Ints) -> Ints:
    return np.asarray(ANCHORS[np.searchsorted(ANCHORS, lengths, side="right") - 1])


def _origins(some: _Fields, starts: Ints, stops: Ints) -> list[Ints]:
    """The last four columns of `Passages` for these stretches of letters."""
    text_starts, text_stops = some.words.text_spans
    owners = np.searchsorted(text_stops, starts)
    places = (edges - text_starts[owners] for edges in (starts, stops))
    return [column.astype(np.int32) for column in (some.records[owners], some.texts[owners], *places)]


def _hashes(words: HashedWords, firsts: Ints, stops: Ints) -> Ints:
    """Of the entries from `firsts` up to `stops`."""
    return words.hashes(words.starts[firsts], words.stops[stops - 1])


def _in_batches(records: Sequence[Sequence[RecordField]]) -> Iterator[_Fields]:
    characters = np.array([sum(len(one.text) + 1 for one in record) for record in records])
    for low, high in stretches(characters, _BATCH_CHARACTERS):
        listed = [(number, text, one) for number in range(low, high) for text, one in enumerate(records[number])]
        if listed:
            numbers, texts, own = zip(*listed, strict=True)
            kinds = np.array([one.kind for one in own])
            yield _Fields(HashedWords.of_texts(one.text for one in own), np.array(numbers), np.array(texts), kinds)
