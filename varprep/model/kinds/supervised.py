"""Chats, and prompts with an answer: one sequence, of which a mask says what is trained."""

import numpy as np

from varprep.base.arrays import Bools, Ints
from varprep.model.kinds.example_kind import Cut, Divided, ExampleKind, gather_batches, leading_bos, without_start
from varprep.model.pieces import Pieces, Span
from varprep.model.row_schema import LABELS
from varprep.model.tokens import Tokens


class Supervised(ExampleKind):
    noun = "supervised examples"
    overflow_rules: tuple[str, ...] = (
        "truncate",
        "window",
        "truncate-prompt",
        "turns",
        "truncate-left",
        "drop",
        "error",
    )
    dividing_rule = "window"
    has_mask = mixes_with_text = True
    example_columns = (*ExampleKind.example_columns, LABELS)

    def describe_default_overflow(self, *, has_images: bool) -> str:
        return "A longer example is truncated, and dropped if no trained token is left. Plain text is split."

    def divide(self, pieces: Pieces, is_long: Bools, cut: Cut) -> Divided:
        from varprep.model.kinds.windows import in_windows

        return in_windows(pieces, is_long, cut, self)

    def shorten(self, pieces: Pieces, cut: Cut) -> Pieces:
        pieces = self._with_last_answer(pieces, cut.tokens)  # format 1 stored the prompt of an answer that was cut away
        if cut.rule == "turns":
            shorter = pieces.keep((0, pieces.segments.last_turn_end(cut.width)))
        elif cut.rule == "truncate-left":
            shorter = without_start(pieces, pieces.length - cut.width, pieces.prompt, cut)
        else:
            shorter = trim_prompt_first(pieces, cut, cut.width)
        return self.recount(shorter, cut.tokens)

    def recount(self, pieces: Pieces, tokens: Tokens) -> Pieces:
        return super().recount(self._with_last_answer(pieces, tokens), tokens)

    def _with_last_answer(self, pieces: Pieces, tokens: Tokens) -> Pieces:
        """Where a cut removed a chat's last answer, `prompt` becomes the start of the last answer that remains."""
        prompt = np.array(pieces.prompt)
        for chosen, some, held in gather_batches(pieces, pieces.prompt == pieces.length, tokens):
            mask = self.loss_mask(some, held.mask)
            assert mask is not None
            prompt[chosen] = some.segments.last_answer_start(mask)
        return pieces.replace(prompt=prompt)


class Tokenized(Supervised):
    """Only at the start of a pipe. Once all the records are read, they turn out to be text or supervised examples."""

    noun = "tokenized records"
    overflow_rules = ("split", *Supervised.overflow_rules)


def trim_prompt_first(pieces: Pieces, cut: Cut, width: Ints | int) -> Pieces:
    """Shorten the prompt from its start, as far as the rule allows, and then each sequence from its end."""
    if cut.rule == "truncate":
        least_prompt: Ints | int = pieces.prompt
    elif cut.rule == "truncate-prompt":
        least_prompt = width // 2
    else:
        least_prompt = leading_bos(pieces, cut) + 1
    excess, ends = _trim_prompt_first_cuts(pieces, width, least_prompt)
    return without_start(pieces, excess, pieces.prompt, cut, *ends)


def _trim_prompt_first_cuts(pieces: Pieces, width: Ints | int, least_prompt: Ints | int) -> tuple[Ints, list[Span]]:
    """How many tokens each prompt loses at its start, and the span that each sequence then loses at its end."""
    excess = np.maximum(np.minimum(pieces.longest_sequence - width, pieces.prompt - least_prompt), 0)
    sequences = pieces.sequences
    beyond = np.clip(sequences.lengths - np.repeat(width + excess, sequences.counts), 0, sequences.own)
    stops = sequences.own.reshape(len(pieces), -1).cumsum(axis=1)
    return excess, list(zip((stops - beyond.reshape(len(pieces), -1)).T, stops.T, strict=True))
