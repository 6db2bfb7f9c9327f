"""What makes two pieces the same example, the same record or the same prompt. `dedup` and `split` ask only here."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from varprep.base import arrow, hashes, large
from varprep.base.arrays import Ints, ramps, starts_of, take_spans
from varprep.curate.example_text import ASKING, TextReader, has_role, runs_of
from varprep.curate.examples import Examples, identities
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.sorting import is_new
from varprep.curate.spelling import END
from varprep.model.pieces import Pieces
from varprep.model.segments import Role

_WHITE_SPACE = b" \t\n\r\v\f"


def record_numbers(pieces: Pieces) -> Ints:
    """A number that all examples of one record share, such as those that `--train-on each` makes of a chat."""
    return np.asarray(identities(pieces) - pieces.sibling)


def content_hashes(examples: Examples, scanner: Scanner) -> Ints:
    """The hash of what each example holds now. Only those that were cut are read."""
    firsts = examples.firsts
    cut = large.where(np.not_equal, examples.lengths, firsts.full_length)
    if not len(cut):
        return firsts.hash
    found = large.copy(firsts.hash)
    large.put(found, cut, scanner.each("hashing", _hash_ids, np.uint64, examples, cut))
    return found


def _hash_ids(batch: ScannedTokens) -> Ints:
    return hashes.of_ids(batch.tokens.ids, batch.lengths)


def prompt_hashes(examples: Examples, reader: TextReader, scanner: Scanner) -> Ints:
    """For each piece, the shortest of its prompts that any example trains an answer to, or else its own hash.

    So examples that share a prompt have one hash, and so do chats of which one is the start of the other. Those that
    only begin with the same untrained turns, such as a few solved examples, don't.
    """
    owners, prompts, trained = large.Growing(), large.Growing(), large.Growing()
    for scanned in scanner.scan("reading prompts", _Prompts(reader), examples, large.arange(len(examples))):
        rows = scanned.load()
        owners.append(scanned.chosen[rows[:, 0]])
        prompts.append(rows[:, 1].astype(np.uint64))
        trained.append(rows[rows[:, 2] > 0, 1].astype(np.uint64))
    each = prompts.finish()
    answered = large.where(np.asarray, large.isin(each, trained.finish()))
    places = large.take(owners.finish(), answered)
    shortest = large.where(np.asarray, is_new(places))
    pieces, counts = examples.pieces_of(large.take(places, shortest))
    found = large.copy(examples.pieces.hash)
    large.put(found, pieces, large.repeat(large.take(each, large.take(answered, shortest)), counts))
    return found


@dataclass(frozen=True)
class _Prompts:
    """A prompt is what the user and the tools have said before an answer, whatever its white space.

    It has no system prompt and no earlier answers, since templates move the one and rewrite the others.
    """

    reader: TextReader

    def __call__(self, batch: ScannedTokens) -> Ints:
        """For each answer that has a prompt, in order: its example, the prompt's hash, and whether it is trained."""
        roles = self.reader.roles(batch)
        answers, sizes, owners = runs_of(has_role(roles, (Role.ANSWER, Role.STOP)), batch.lengths)
        if not len(answers):
            return np.zeros((0, 3), np.int64)
        said = np.flatnonzero(has_role(roles, (*ASKING, Role.RESULT)))
        # What is said before each answer, since the one before it or since the example's start.
        is_first, stops = is_new(owners), np.searchsorted(said, answers)
        starts = np.where(is_first, np.searchsorted(said, starts_of(batch.lengths)[owners]), np.roll(stops, 1))
        ids = take_spans(batch.tokens.ids[said], starts, stops - starts)
        texts = self.reader.spelling.spell(ids, stops - starts)[0].translate(None, _WHITE_SPACE)
        data = np.frombuffer(texts, np.uint8)
        ends = np.flatnonzero(data == ord(END))
        lengths = np.diff(ends, prepend=-1) - 1
        turns = ramps(np.diff(np.flatnonzero(is_first), append=len(owners)))
        each = hashes.of_columns(hashes.of_spans(data, ends - lengths, lengths), turns) * (lengths > 0)
        sums = np.cumsum(each)
        prompts = sums - (sums - each)[np.arange(len(each)) - turns]
        assert batch.tokens.mask is not None
        rows = np.stack([owners + batch.first, prompts.view(np.int64), batch.tokens.mask[answers + sizes - 1]], axis=1)
        return np.asarray(rows[prompts != 0])


def column_hashes(pieces: Pieces, name: str) -> Ints:
    """The hash of each piece's value in a kept column, or its own hash if it has none."""
    assert pieces.extras is not None
    texts = arrow.fresh(pieces.extras[name]).cast(pa.large_string())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1)
    lengths = np.diff(edges)
    found = hashes.of_spans(np.frombuffer(data or b"", np.uint8), edges[:-1], lengths)
    return np.where(arrow.numbers(texts.is_valid()) & (lengths > 0), found, pieces.hash)
