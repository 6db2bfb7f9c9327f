"""Plain text: every token is trained, and every example ends in exactly one EOS."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from varprep.base.arrays import Ints, copy_spans, ends_of, starts_of, total
from varprep.encode.encoded import Encoded, Tally
from varprep.encode.records import counted_warnings
from varprep.encode.records.field_values import Record, check_unicode, text_of
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.tokenizer.engine import FlatIds
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import RecordError

Encode = Callable[[Sequence[str]], FlatIds]

_TRAILING = 3  # tokens of white space after a typed EOS


def encode_texts(
    records: Sequence[Record], rule: ColumnRule, tokenizer: Tokenizer, encode: Encode, tally: Tally
) -> Encoded:
    texts = _read_regular(records, rule) if not tally.bad else None
    if texts is None:
        texts = [_read_one(index, record, rule, tally) for index, record in enumerate(records)]
    tokens = encode_or_refuse(texts, range(len(texts)), encode, tally)
    tally.counts[counted_warnings.PARSED] += len(with_specials(tokens, tokenizer))
    starts, lengths = bodies(tokens, tokenizer)
    filled = np.flatnonzero(lengths)
    if len(filled) < len(lengths):
        tally.empty.extend(index for index in np.flatnonzero(lengths == 0).tolist() if index not in tally.bad)
        starts, lengths = starts[filled], lengths[filled]
    return Encoded(*wrap(tokens.ids, starts, lengths, tokenizer), filled)


def encode_or_refuse(texts: Sequence[str], owners: Sequence[int], encode: Encode, tally: Tally) -> FlatIds:
    """The ids of each text. One that the engine rejects gets none, and its record is tallied as bad."""
    texts = list(texts)
    # The usual cause is the cheap one to look for.
    for check in (check_unicode, lambda text: _check_encodable(text, encode)):
        with contextlib.suppress(Exception):
            return encode(texts)
        for place, text in enumerate(texts):
            try:
                check(text)
            except RecordError as error:
                tally.bad[owners[place]], texts[place] = error, ""
    return encode(texts)


def _check_encodable(text: str, encode: Encode) -> None:
    try:
        encode([text])
    except MemoryError:
        raise
    except Exception as error:  # the engines raise several kinds, the plain one among them
        cause = " ".join(str(error).split())[:200]
        raise RecordError("not encodable", f"the tokenizer rejects the text ({cause}). Fix the record.") from None


def with_specials(tokens: FlatIds, tokenizer: Tokenizer) -> Ints:
    """The texts that hold a special token. Those ids lie near the vocabulary's ends, so two comparisons find them."""
    is_special = np.zeros(tokenizer.facts["vocab_size"] + 1, bool)  # the last stands for any id beyond
    is_special[tokenizer.specials] = True
    middle = len(is_special) // 2
    low, high = np.flatnonzero(is_special[:middle]), np.flatnonzero(is_special[middle:]) + middle
    # Compared with one of NumPy's integers, all the ids would be widened first.
    near = [np.flatnonzero(tokens.ids <= int(low[-1])) if len(low) else low]
    near.append(np.flatnonzero(tokens.ids >= int(high[0])) if len(high) else high)
    places = np.concatenate(near)
    owners = np.searchsorted(ends_of(tokens.lengths), places[is_special.take(tokens.ids[places], mode="clip")], "right")
    return np.flatnonzero(np.bincount(owners))


def bodies(tokens: FlatIds, tokenizer: Tokenizer) -> tuple[Ints, Ints]:
    """The start and length of each text without the BOS and EOS typed at its ends, which `wrap` would double."""
    starts, lengths = starts_of(tokens.lengths), tokens.lengths.copy()
    if not len(tokens.ids):
        return starts, lengths
    if tokenizer.opening:
        has_bos = (tokens.ids.take(starts, mode="clip") == tokenizer.opening[0]) & (lengths > 0)
        starts += has_bos
        lengths -= has_bos
    eos = tokenizer.closing[-1]
    # A rendered chat ends in EOS and a line break.
    ending = np.maximum((starts + lengths)[:, None] - np.arange(1, _TRAILING + 2), starts[:, None])
    for text in np.flatnonzero((tokens.ids.take(ending, mode="clip") == eos).any(axis=1) & (lengths > 0)).tolist():
        lengths[text] = _length_before_eos(tokens.ids[starts[text] : starts[text] + lengths[text]], tokenizer)
    return starts, lengths


def _length_before_eos(ids: Ints, tokenizer: Tokenizer) -> int:
    """How many ids come before a closing run of EOS and white space. White space before the first EOS stays."""
    length = len(ids)
    for place in range(len(ids) - 1, -1, -1):
        if ids[place] == tokenizer.closing[-1]:
            length = place
        elif tokenizer.decode(ids[place : place + 1]).strip():
            break
    return length


def wrap(ids: Ints, starts: Ints, lengths: Ints, tokenizer: Tokenizer) -> FlatIds:
    """Spans of `ids`, each between what the post-processor puts before a text and the closing EOS."""
    before, after = tokenizer.opening, tokenizer.closing
    whole = lengths + (len(before) + len(after))
    places = starts_of(whole)
    out = np.empty(total(whole), np.int32)
    copy_spans(ids, starts, lengths, out, places + len(before))
    for offset, token in enumerate(before):
        out[places + offset] = token
    for offset, token in enumerate(after, len(before)):
        out[places + lengths + offset] = token
    return FlatIds(out, whole)


def _read_regular(records: Sequence[Record], rule: ColumnRule) -> list[str] | None:
    """Every record's text with no Python loop, or None if some record needs a closer look."""
    try:
        texts: list[Any] = list(map(operator.itemgetter(rule.schema.needed[0]), records))
    except KeyError:
        return None
    if any(map(rule.could_refuse, set().union(*records))):
        return None
    return texts if set(map(type, texts)) == {str} else None


def _read_one(index: int, record: Record, rule: ColumnRule, tally: Tally) -> str:
    if index in tally.bad:
        return ""
    try:
        rule.schema.check(record)
        text = text_of(record, rule.schema.needed[0])
        rule.check(record)
        return text
    except RecordError as error:
        tally.bad[index] = error
        return ""
