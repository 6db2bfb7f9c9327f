"""Texts as words, and a hash of any stretch of them that case, accents, spacing and punctuation don't change.

A word is a run of letters and digits. Chinese and Japanese have no spaces, so there each character is a word.
"""

import functools
import re
import sys
import unicodedata
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import Ints, span_indexes
from varprep.curate.scan import Batch
from varprep.curate.spelling import END, Spelling

_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")
_WORD_BY_ITSELF = re.compile("[\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")

# What a character stands for: 0 if it parts words, or else a letter's code point, perhaps with a flag above it.
_ALONE, _SEVERAL, _UNSEEN = 1 << 21, 1 << 22, 1 << 23
_END = _ALONE
"""`END` is kept as a word of one letter, so that no stretch of letters runs from one text into the next."""

_BASE = 0x9E3779B97F4A7C15
_USUAL_LETTERS = 2**19


@dataclass(frozen=True)
class Words:
    """The words of several texts. After each text comes one more entry, for its end, which is no word of it."""

    letters: Ints
    edges: Ints
    """Where each entry starts in `letters`, and last where they end."""
    ends: Ints
    """The entry that ends each text."""
    _sums: Ints
    """Before each letter, the sum of all earlier ones, each times a power of `_BASE`."""
    _inverses: Ints

    @classmethod
    def of(cls, text: str) -> "Words":
        """Split texts into words. In `text`, each of them is followed by `END`."""
        folded = _folded(text)
        is_letter = folded != 0
        places = np.flatnonzero(is_letter)
        letters = folded.take(places)
        joins = is_letter & (folded < _ALONE)
        begins = np.ones(len(folded), bool)
        np.logical_not(joins[1:] & joins[:-1], out=begins[1:])
        starts = np.flatnonzero(begins.take(places))
        powers, inverses = _usual_powers() if len(letters) <= _USUAL_LETTERS else _powers(len(letters))
        sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(letters * powers[: len(letters)], out=sums[1:])
        return cls(
            letters, np.append(starts, len(letters)), np.flatnonzero(letters.take(starts) == _END), sums, inverses
        )

    @classmethod
    def of_batch(cls, batch: Batch, spelling: Spelling) -> "Words":
        return cls.of(spelling.spell(batch.tokens.ids, batch.lengths)[0].decode(errors="replace"))

    @property
    def counts(self) -> Ints:
        """The words of each text."""
        return np.diff(self.ends, prepend=-1) - 1

    def spaced(self) -> str:
        """The letters, with a space after each entry."""
        return np.insert(self.letters & np.uint32(_ALONE - 1), self.edges[1:], ord(" ")).tobytes().decode("utf-32-le")

    def hashes(self, starts: Ints, stops: Ints) -> Ints:
        """A hash of each stretch of letters. Its high bits are the good ones."""
        hashes: Ints = self._sums.take(stops, mode="clip")
        hashes -= self._sums.take(starts)
        hashes *= self._inverses.take(starts)
        return hashes

    def sequences(self, size: int) -> tuple[Ints, Ints, Ints]:
        """Every run of `size` words, or all the words of a shorter text.

        Gives the letters at which each run starts and stops, and how many runs each text has.
        """
        counts = self.counts
        runs = np.maximum(counts - size + 1, counts > 0)
        firsts = span_indexes(self.ends - counts, runs)
        return self.edges.take(firsts), self.edges.take(firsts + np.repeat(np.minimum(counts, size), runs)), runs


def _folded(text: str) -> Ints:
    table = _table()
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    folded: Ints = table.take(codes)
    if folded.max(initial=0) < _SEVERAL:
        return folded
    for code in np.unique(codes[folded >= _SEVERAL]).tolist():
        table[code] = _entry(plain := _plain(chr(code)))
        if table[code] == _SEVERAL:  # such as ß or ﬁ
            text = text.replace(chr(code), plain)
    return _folded(text)


def _plain(character: str) -> str:
    if not unicodedata.category(character).startswith(("L", "N", "M")):
        return " "
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    bare = _ACCENTS.sub("", decomposed)
    composed = unicodedata.normalize("NFC", bare) or " "
    return character if character in composed else composed


def _entry(plain: str) -> int:
    if len(plain) > 1:
        return _SEVERAL
    return 0 if plain == " " else ord(plain) | _ALONE * bool(_WORD_BY_ITSELF.match(plain))


@functools.cache
def _table() -> Ints:
    """An entry for each code point, filled in when it is first met."""
    table = np.full(sys.maxunicode + 1, _UNSEEN, np.uint32)
    table[ord(END)] = _END
    return table


def _powers(count: int) -> tuple[Ints, Ints]:
    """The powers of `_BASE` from the first on, and those of its inverse from the 0th, modulo 2**64."""
    powers, inverses = (np.full(count + 1, base, np.uint64) for base in (_BASE, pow(_BASE, -1, 2**64)))
    inverses[0] = 1
    return np.cumprod(powers, out=powers), np.cumprod(inverses, out=inverses)


@functools.cache
def _usual_powers() -> tuple[Ints, Ints]:
    return _powers(_USUAL_LETTERS)
