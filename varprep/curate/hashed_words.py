"""Texts as words, and a hash of any stretch of them that case, accents, spacing and punctuation don't change.

A word is a run of letters and digits. Chinese and Japanese have no spaces, so there each character is a word.
The symbols of code and mathematics are no words, but they change the hash of a stretch that holds them.
"""

import functools
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np

from varprep.base.arrays import Bools, Ints, run_sums, span_indexes
from varprep.base.frozen import frozen
from varprep.curate.token_bytes import END

_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")
_WORD_BY_ITSELF = re.compile("[\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_BACKSLASHES = re.compile(r"\\\\+")
_ESCAPED_CHARACTERS = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_ESCAPE = re.compile(r'\\([nrtNRT"])')
_ESCAPED_SPACES = {"n": "\x1c", "r": "\x1d", "t": "\x1e"}
"""Each is read as a line break of its own kind, so that a quoted passage can show LaTeX's `\\theta` as it was."""

_LONGEST_GAP = 20
_STOPS = '\0\n\x1c-\x1e?"“”。！？：；؟।…'
_SENTENCE_START = re.compile(rf"[.!:;>{_STOPS}][\W_]*$")
SENTENCE_END = re.compile(rf"[\W_]{{0,{_LONGEST_GAP}}}?(?:[.!:;](?!\d)|</|[{_STOPS}])")
"""Also the end of a line or a quotation."""
FINAL_MARK = re.compile(rf"[^\w\0\n]{{0,{_LONGEST_GAP}}}?[.!?。！？؟।]")
QUESTION_MARK = re.compile(rf"[^\w\0\n]{{0,{_LONGEST_GAP}}}?[?？؟]")

_SYMBOLS = re.compile("[%^&/\U0001f300-\U0001faff]")
"""These and emoji always count, with Unicode's mathematical symbols, such as + < = |, and currencies."""
_MARKS = "-*.!'([{)]}"
"""These are symbols in a formula and punctuation in prose. `_are_symbols` tells which."""

# What a character stands for: 0 if it only parts words, or else a code point, perhaps with one of these flags above it.
_ALONE, _SYMBOL, _MARK, _SEVERAL, _UNSEEN = (1 << bit for bit in range(21, 26))
_CODE_POINT = _ALONE - 1
_END = _ALONE
"""`END` is kept as a word of one letter, so that no stretch of letters runs from one text into the next."""

_BASE = 0x9E3779B97F4A7C15
_USUAL_LETTERS = 2**19


@frozen
class HashedWords:
    """The words of several texts. After each text comes one more entry, for its end, which is no word of it."""

    letters: Ints
    """Those of the words, and the symbols between them."""
    is_edge: Bools
    """For each letter, whether it starts an entry or is a symbol."""
    starts: Ints
    """Where each entry starts in `letters`."""
    ends: Ints
    """The entry that ends each text."""
    text: str
    places: Ints
    """Where each letter stands in `text`."""
    _sums: Ints
    """Before each letter, the sum of all earlier ones, each times a power of `_BASE`."""
    _inverses: Ints

    @classmethod
    def of(cls, text: str) -> "HashedWords":
        """Split texts into words. In `text`, each of them is followed by `END`."""
        text, folded = _fold_case(_unescape(text))
        is_kept = folded != 0
        places = np.flatnonzero(is_kept)
        letters = folded.take(places)
        joins = is_kept & (folded < _ALONE)
        begins = np.ones(len(folded), bool)
        np.logical_not(joins[1:] & joins[:-1], out=begins[1:])
        is_edge = begins.take(places)
        starts = np.flatnonzero(is_edge & (letters < _SYMBOL))
        powers, inverses = _usual_powers() if len(letters) <= _USUAL_LETTERS else _powers(len(letters))
        sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(letters * powers[: len(letters)], out=sums[1:])
        ends = np.flatnonzero(letters.take(starts) == _END)
        return cls(letters, is_edge, starts, ends, text, places, sums, inverses)

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "HashedWords":
        return cls.of("".join(unicodedata.normalize("NFC", text).replace(END, " ") + END for text in texts))

    @property
    def counts(self) -> Ints:
        """The words of each text."""
        return np.diff(self.ends, prepend=-1) - 1

    @property
    def firsts(self) -> Ints:
        """The first entry of each text."""
        return self.ends - self.counts

    @functools.cached_property
    def stops(self) -> Ints:
        """Where each entry stops in `letters`."""
        edges = np.append(np.flatnonzero(self.is_edge), len(self.letters))
        return np.asarray(edges[1:][self.letters[edges[:-1]] < _SYMBOL])

    @property
    def text_spans(self) -> tuple[Ints, Ints]:
        """Where each text starts and stops in `letters`."""
        stops = self.starts[self.ends]
        return np.append(0, stops[:-1] + 1), stops

    @property
    def sizes(self) -> Ints:
        """About how much each text says: its words and symbols, of which a Chinese character is half of one."""
        starts, stops = self.text_spans
        halves = np.where(self.letters & _ALONE, 1, 2 * self.is_edge)
        return np.asarray((run_sums(halves, stops + 1 - starts) - 1) / 2)

    def spaced(self, start: int = 0, stop: int | None = None) -> str:
        """A stretch of letters as text, with a space between any two words or symbols."""
        letters, edges = self.letters[start:stop] & np.uint32(_CODE_POINT), np.flatnonzero(self.is_edge[start:stop])
        return np.insert(letters, edges[1:], ord(" ")).tobytes().decode("utf-32-le")

    def quoted(self, start: int, stop: int) -> str:
        """Like `spaced`, but a word that began with an escape, as in `\\times`, has that again."""
        escapes = {line_break: f"\\{letter}" for letter, line_break in _ESCAPED_SPACES.items()}
        places = self.places[start:stop][self.is_edge[start:stop]].tolist()
        listed = zip(places, self.spaced(start, stop).split(" "), strict=True)
        return " ".join(escapes.get(self.text[place - 1], "") + word for place, word in listed)

    def starts_sentence(self, start: int) -> bool:
        """Whether a sentence, a line or a quotation starts with this letter."""
        first = int(self.places[start])
        return start == 0 or bool(_SENTENCE_START.search(self.text[max(first - _LONGEST_GAP, 0) : first]))

    def is_followed_by(self, stop: int, pattern: re.Pattern[str]) -> bool:
        """Whether the text goes on with this pattern after the letter before `stop`."""
        return bool(pattern.match(self.text, int(self.places[stop - 1]) + 1))

    def hashes(self, starts: Ints, stops: Ints) -> Ints:
        """A hash of each stretch of letters. Its high bits are the good ones."""
        hashes: Ints = self._sums.take(stops, mode="clip")
        hashes -= self._sums.take(starts)
        hashes *= self._inverses.take(starts)
        return hashes


def windows(firsts: Ints, counts: Ints, size: Ints | int) -> tuple[Ints, Ints, Ints]:
    """Every `size` words in a row within some runs of words, or all of a shorter run.

    Gives each window's first entry and the entry after its last, and how many windows each run has.
    """
    each = np.maximum(counts - size + 1, counts > 0)
    starts = span_indexes(firsts, each)
    return starts, starts + np.repeat(np.minimum(counts, size), each), each


def _unescape(text: str) -> str:
    r"""The text with JSON's escapes read, however often it was written into JSON.

    All texts are read so, and `\n` in source code is thus the same in a tool call as in an answer.
    """
    if "\\" not in text:
        return text
    text = _ESCAPED_CHARACTERS.sub(_characters, _BACKSLASHES.sub(r"\\", text))
    return _ESCAPE.sub(lambda escape: _ESCAPED_SPACES.get(escape[1].lower(), '"'), text)


def _characters(escaped: re.Match[str]) -> str:
    return str(json.loads(f'"{escaped[0]}"')).replace(END, " ")


def _fold_case(text: str) -> tuple[str, Ints]:
    """The text with characters such as ß written out, and what each of its characters stands for."""
    table = _table()
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    folded: Ints = table.take(codes)
    if folded.max(initial=0) < _SEVERAL:
        marks = np.flatnonzero(folded >= _MARK)
        folded[marks] = np.where(_are_symbols(marks, folded, codes), folded[marks] ^ np.uint32(_MARK | _SYMBOL), 0)
        return text, folded
    for code in np.unique(codes[folded >= _SEVERAL]).tolist():
        table[code] = _entry(plain := _plain(chr(code)))
        if table[code] == _SEVERAL:  # such as ß or ﬁ
            text = text.replace(chr(code), plain)
    return _fold_case(text)


def _are_symbols(marks: Ints, folded: Ints, codes: Ints) -> Bools:
    """Which of the marks stand in a formula, as in `a-b`, `-3`, `1.5`, `n!`, `!done`, `f'(x)` and `width * height`.

    Those of `well-known`, `(see below)`, `*stress*` and a sentence's end don't.
    """

    def at(places: Ints) -> Ints:
        return np.asarray(folded.take(places, mode="wrap"))  # so that `END` also comes before the first text

    def is_letter(values: Ints) -> Bools:
        return np.asarray((values > 0) & (values < _ALONE))

    def is_digit(values: Ints) -> Bools:
        return np.asarray((values >= ord("0")) & (values <= ord("9")))

    def beside(places: Ints, side: int) -> Ints:
        """The neighbours on one side, past one space."""
        return np.asarray(places + side * (1 + (at(places + side) == 0)))

    def has_operand(places: Ints, side: int) -> Bools:
        """A number, or a letter on its own."""
        values = at(places := beside(places, side))
        return is_digit(values) | is_letter(values) & ~is_letter(at(places + side))

    def is_before(places: Ints, characters: str) -> Bools:
        return _is_one_of(at(beside(places, 1)), characters)

    def is_product(places: Ints) -> Bools:
        left, right = (places + side * (1 + _is_one_of(at(places + side), "*")) for side in (-1, 1))
        is_tight = (is_letter(at(left)) | _is_one_of(at(left), ")]}")) & (is_letter(at(right)) | is_before(places, "("))
        is_spaced = (codes.take(left, mode="wrap") == ord(" ")) & (codes.take(right, mode="wrap") == ord(" "))
        is_pointer = (at(beside(places, -1)) & _SYMBOL > 0) & is_letter(at(places + 1))
        return np.asarray(is_tight | is_spaced | is_pointer | is_before(places, "="))

    def is_negation(places: Ints) -> Bools:
        return np.asarray(~is_letter(at(places - 1)) & (is_letter(at(places + 1)) | _is_one_of(at(places + 1), "(")))

    def is_doubled(places: Ints) -> Bools:
        return np.asarray(at(places + 1) == at(places))

    rules: dict[str, Callable[[Ints], Bools]] = {
        ".": lambda places: is_digit(at(beside(places, -1))) & is_digit(at(beside(places, 1))),
        "-": lambda places: has_operand(places, 1) | is_before(places, "(=>"),
        "*": is_product,
        "!": lambda places: has_operand(places, -1) | is_before(places, "=") | is_negation(places),
        "'": lambda places: _is_one_of(at(places + 1), "(") | is_doubled(places) & _is_one_of(at(places + 2), "("),
        "([{": lambda places: has_operand(places, 1) | is_doubled(places),
        ")]}": lambda places: has_operand(places, -1) | is_doubled(places),
    }
    kinds, result = folded.take(marks), np.zeros(len(marks), bool)
    for characters, rule in rules.items():
        chosen = np.flatnonzero(_is_one_of(kinds, characters))
        result[chosen] = rule(marks.take(chosen))
    return result


def _is_one_of(values: Ints, characters: str) -> Bools:
    return np.asarray(np.logical_or.reduce([values == _entry(character) for character in characters]))


def _plain(character: str) -> str:
    if character == "\N{MINUS SIGN}":
        return "-"
    if character in "²³":
        return f"^{unicodedata.digit(character)}"
    if not unicodedata.category(character).startswith(("L", "N", "M")):
        narrow = unicodedata.normalize("NFKC", character)
        is_kept = len(narrow) == 1 and (narrow in _MARKS or _is_symbol(narrow))
        return narrow if is_kept else " "
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    bare = _ACCENTS.sub("", decomposed)
    composed = unicodedata.normalize("NFC", bare) or " "
    return character if character in composed else composed


def _is_symbol(character: str) -> bool:
    """`$` is none, since it also encloses LaTeX's formulas."""
    return character != "$" and (bool(_SYMBOLS.match(character)) or unicodedata.category(character) in ("Sm", "Sc"))


def _entry(plain: str) -> int:
    if len(plain) > 1:
        return _SEVERAL
    if plain == " ":
        return 0
    if plain in _MARKS:
        return ord(plain) | _MARK
    if _is_symbol(plain):
        return ord(plain) | _SYMBOL
    return ord(plain) | _ALONE if _WORD_BY_ITSELF.match(plain) else ord(plain)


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
