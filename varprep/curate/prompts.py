"""What makes two examples share a prompt. `split` keeps those together, and `verify` counts those that are apart.

A prompt is what the user and the tools have said and shown before an answer, whatever its white space. It has no
system prompt and no earlier answers, since templates move the one and rewrite the others.
"""

from collections.abc import Mapping

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Bools, Ints, ramps, run_sums, starts_of, take_spans
from varprep.base.frozen import frozen
from varprep.curate.example_text import TextReader, runs_of
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.sorted_arrays import is_new
from varprep.curate.token_bytes import END
from varprep.curate.whole_examples import WholeExamples
from varprep.model.segments import Role, Trait, has_trait

NO_PROMPT = 0

_WHITE_SPACE = b" \t\n\r\v\f"
_GREETING_BYTES = 24
_MANY = 20
_EXAMPLE, _PROMPT, _IS_TRAINED, _SEQUEL, _SYSTEM = _COLUMNS = range(5)


def prompt_hashes(parts: Mapping[str, WholeExamples], reader: TextReader, scanner: Scanner) -> dict[str, Ints]:
    """For each example, the shortest of its prompts that any example trains an answer to, or else `NO_PROMPT`.

    So examples that share a prompt have one hash, and so do chats of which one is the start of the other. Those that
    only begin with the same untrained turns, such as a few solved examples, don't. Nor do these two join examples:

    - A greeting: a few words from which many chats go on, each in its own way.
    - An instruction, which a tenth of the examples have, each with a system prompt of its own, such as a document.
    """
    columns, spans, count = [large.Growing() for _ in _COLUMNS], {}, 0
    for name, examples in parts.items():
        work, every = _PromptReader(reader), large.arange(len(examples))
        for scanned in scanner.scan(f"reading prompts of {name}", work, examples, every):
            rows = scanned.load()
            rows[:, _EXAMPLE] = scanned.chosen[rows[:, _EXAMPLE]] + count
            for column, values in zip(columns, rows.T, strict=True):
                column.append(values.astype(np.uint64))
        spans[name] = slice(count, count := count + len(examples))
    found = large.zeros(count, np.uint64)
    if len(owners := columns[_EXAMPLE].finish()):
        prompts, is_trained, sequels, systems = (column.finish() for column in columns[_PROMPT:])
        is_answered = large.isin(prompts, large.compute(np.extract, is_trained, prompts))
        is_greeting = _has_many(prompts, sequels, _MANY)
        usable = large.where(
            lambda answered, greets, sequel: answered & ~(greets & (sequel > 0)), is_answered, is_greeting, sequels
        )
        shortest = large.take(usable, large.where(np.asarray, is_new(large.take(owners, usable))))
        owners, prompts, systems = (large.take(column, shortest) for column in (owners, prompts, systems))
        is_instruction = _has_many(prompts, systems, max(_MANY, count / 10))
        keys = large.compute(lambda prompt, system, both: prompt ^ system * both, prompts, systems, is_instruction)
        large.put(found, large.copy(owners, np.int64), keys)
    return {name: found[span] for name, span in spans.items()}


def _has_many(prompts: Ints, values: Ints, least: float) -> Bools:
    """Whether each entry's prompt occurs with at least so many different values, apart from 0."""
    if not len(given := large.where(np.asarray, values)):
        return np.broadcast_to(False, len(prompts))
    firsts = large.take(given, large.first_of_each(large.take(prompts, given), large.take(values, given)))
    listed = large.take(prompts, firsts)
    ends = large.run_ends(listed)
    return large.isin(prompts, large.compute(lambda end, n: listed[end - 1][n >= least], ends, large.differences(ends)))


@frozen
class _PromptReader:
    reader: TextReader

    def __call__(self, batch: ScannedTokens) -> Ints:
        """A row of `_COLUMNS` for each answer that has a prompt, in order.

        The sequel is the example's next prompt if this one is short enough to be a greeting, or else 0.
        """
        roles = self.reader.roles(batch)
        answers, sizes, owners = runs_of(has_trait(roles, Trait.OUTPUT), batch.lengths)
        if not len(answers) or batch.tokens.mask is None:
            return np.zeros((0, len(_COLUMNS)), np.int64)
        said = np.flatnonzero(has_trait(roles, Trait.INPUT, but_not=Trait.BOILERPLATE))
        # What is said before each answer, since the one before it or since the example's start.
        is_first, stops = is_new(owners), np.searchsorted(said, answers)
        starts = np.where(is_first, np.searchsorted(said, starts_of(batch.lengths)[owners]), np.roll(stops, 1))
        ids = take_spans(batch.tokens.ids[said], starts, stops - starts)
        texts = self.reader.token_bytes.spell(ids, stops - starts)[0].translate(None, _WHITE_SPACE)
        data = np.frombuffer(texts, np.uint8)
        ends = np.flatnonzero(data == ord(END))
        lengths = np.diff(ends, prepend=-1) - 1
        turns = ramps(np.diff(np.flatnonzero(is_first), append=len(owners)))

        def so_far(values: Ints) -> Ints:
            sums = np.cumsum(values)
            return np.asarray(sums - (sums - values)[np.arange(len(values)) - turns])

        prompts = so_far(hashes.of_columns(hashes.of_spans(data, ends - lengths, lengths), turns) * (lengths > 0))
        if len(batch.image_ids):
            prompts += batch.image_hashes(starts_of(batch.lengths)[owners], answers)
        sequels = np.roll(prompts * ~is_first, -1) * (so_far(lengths) <= _GREETING_BYTES)
        is_trained = batch.tokens.mask[answers + sizes - 1]
        counts = run_sums(is_system := roles == Role.SYSTEM, batch.lengths)
        systems = (hashes.of_ids(batch.tokens.ids[is_system], counts) * (counts > 0))[owners]
        columns = owners + batch.first, prompts, is_trained, sequels, systems
        return np.asarray(np.stack([column.astype(np.int64) for column in columns], axis=1)[prompts != NO_PROMPT])


def piece_prompts(examples: WholeExamples, prompts: Ints) -> Ints:
    """For each piece its example's prompt, or its own hash if that has none."""
    having = large.where(np.asarray, prompts)
    pieces, counts = examples.pieces_of(having)
    found = large.copy(examples.pieces.hash)
    large.put(found, pieces, large.repeat(large.take(prompts, having), counts))
    return found
