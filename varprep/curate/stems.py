"""Stems: short questions that are other questions with other options or another input, as "Which is true?" is."""

import re
from collections import defaultdict
from collections.abc import Sequence

from varprep.base.frozen import frozen
from varprep.curate.evaluation_records import OPTION_LIST, USUAL_WORDS, FieldKind, RecordField
from varprep.curate.hashed_words import HashedWords
from varprep.curate.token_bytes import END

_OPTIONS_AT_ONCE = re.compile(rf"(?:[^\w\0]|_){{0,20}}?(?:\w+[:：]\s*)?{OPTION_LIST}")
"""A heading such as "Options:" may come first."""
_OPTION_LETTERS = set("abcdefghij")
_FIRST_WORDS = 8
"""So much of an option or an input must follow its stem."""
_FOLLOWING_LETTERS = 1000
_SEVERAL = 3
_BATCH_RECORDS = 256


@frozen
class Stem:
    sequels: frozenset[str]
    """How the options or the inputs begin that test records give it, as `HashedWords.spaced` writes them."""
    is_generic: bool
    """It identifies nothing without one of those. Another stem needs one only where a list of options follows it."""

    def is_asked(self, words: HashedWords, stop: int) -> bool:
        """Whether the example in which the stem ends at the letter `stop` is asking a test record's question."""
        if not self.is_generic and not words.is_followed_by(stop, _OPTIONS_AT_ONCE):
            return True
        following = f" {words.spaced(stop, stop + _FOLLOWING_LETTERS).partition(END)[0]} "
        return any(f" {sequel} " in following for sequel in self.sequels)


def stems_of(records: Sequence[Sequence[RecordField]]) -> dict[int, Stem]:
    """By the hash of the stem's passage. Instructions are generic, as are stems with several sets of options."""
    groups = [group for record in records if (group := _stems_and_sequels(record))]
    lists: dict[int, set[frozenset[str]]] = defaultdict(set)
    instructions = set()
    for first in range(0, len(groups), _BATCH_RECORDS):
        batch = groups[first : first + _BATCH_RECORDS]
        words = HashedWords.of_texts(one.text for stems, sequels in batch for one in (*stems, *sequels))
        counts, sizes, firsts, field = words.counts, words.sizes, words.firsts, 0
        starts, stops = words.starts[firsts], words.stops[firsts + counts.clip(1, _FIRST_WORDS) - 1]
        hashes = words.hashes(starts, words.stops[firsts + counts.clip(1) - 1]).tolist()
        for stems, sequels in batch:
            own, field = range(field, field + len(stems)), field + len(stems) + len(sequels)
            if short := [one for one in own if sizes[one] < USUAL_WORDS]:
                texts = {words.spaced(starts[one], stops[one]) for one in range(own.stop, field) if counts[one]}
                for one in short if texts - _OPTION_LETTERS else ():
                    lists[hashes[one]].add(frozenset(texts - _OPTION_LETTERS))
                    if stems[0].kind == FieldKind.INSTRUCTION:
                        instructions.add(hashes[one])
    return {
        passage: Stem(frozenset().union(*own), passage in instructions or len(own) >= _SEVERAL)
        for passage, own in lists.items()
    }


def _stems_and_sequels(record: Sequence[RecordField]) -> tuple[list[RecordField], list[RecordField]] | None:
    """An instruction and its input, or the questions and their options."""
    questions = [one for one in record if one.is_question]
    if instructions := [one for one in record if one.kind == FieldKind.INSTRUCTION]:
        return instructions, questions[:1]
    options = [one for one in record if one.kind == FieldKind.OPTION]
    return (questions, options) if len(options) > 1 else None
