"""Pieces, put together again as the examples that they were cut from."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property

import numpy as np

from varprep.base import large
from varprep.base.arrays import Bools, Ints, run_sums, starts_of
from varprep.base.frozen import frozen
from varprep.base.large_array import as_large_array
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens
from varprep.plan.rows import Rows

_EXAMPLE_BITS = 44


@frozen
class WholeExamples:
    """Examples in the order of their first pieces. Each of a blend's copies of an example is listed."""

    pieces: Pieces
    tokens: Tokens
    groups: Rows | None = None
    """Each example's pieces, in the order of its text. None if every piece is an example."""

    @classmethod
    def of(cls, pieces: Pieces, tokens: Tokens) -> "WholeExamples":
        pieces = pieces.with_extras(None)
        if not large.total(np.not_equal, pieces.length, pieces.full_length):
            return cls(pieces, tokens)
        keys = pieces.source, pieces.example, pieces.copy
        order = large.argsort(*keys, pieces.window_start, pieces.offset)
        groups = Rows(order, large.run_ends(*(large.take(key, order) for key in keys)))
        if len(groups) == len(pieces):
            return cls(pieces, tokens)
        earliest = large.concatenate(np.minimum.reduceat(g.order, g.ends - g.counts) for g in groups.chunks())
        return cls(pieces, tokens, groups.take(large.argsort(earliest)))

    def __len__(self) -> int:
        return len(self.pieces if self.groups is None else self.groups)

    @cached_property
    def lengths(self) -> Ints:
        return self.pieces.length if self.groups is None else self.groups.sums(self.pieces.length)

    @cached_property
    def firsts(self) -> Pieces:
        """The first piece of each example."""
        if self.groups is None:
            return self.pieces
        return self.pieces.take(large.concatenate(g.order[g.ends - g.counts] for g in self.groups.chunks()))

    def pieces_of(self, chosen: Ints) -> tuple[Ints, Ints]:
        """The indexes of these examples' pieces, end to end, and how many each example has."""
        if self.groups is None:
            return chosen, np.broadcast_to(1, len(chosen))
        groups = self.groups.take(chosen)
        return groups.order, groups.counts

    def spans(self, chosen: Ints) -> "ExampleSpans":
        indexes, counts = self.pieces_of(chosen)
        pieces = self.pieces.take(indexes)
        segments = pieces.segments
        lengths, forks = run_sums(pieces.length, counts), starts_of(segments.length)[segments.parent > 1]
        return ExampleSpans(
            *pieces.spans(), lengths, identities(pieces), segments.length, segments.role, segments.image, forks
        )

    def prompts(self) -> "WholeExamples":
        """The same examples, each cut before its last answer. Those with no prompt stay whole."""
        pieces = self.pieces
        length = large.compute(lambda some: np.where(has_prompt(some), some.prompt, some.length), pieces)
        return WholeExamples(
            Pieces.join(pieces[c].keep((0, length[c])) for c in pieces.chunks()), self.tokens, self.groups
        )


@frozen
class ExampleSpans:
    """Where some examples' tokens are stored. It is all that a task needs to know about them."""

    starts: Ints
    sizes: Ints
    lengths: Ints
    """The tokens of each example, which may be in several spans."""
    identities: Ints
    """Another layout of the same dataset may have other examples at these addresses."""
    segment_lengths: Ints
    segment_roles: Ints
    segment_images: Ints
    forks: Ints
    """The tokens at which an example's next branch begins, such as the rejected answer of a pair."""


@frozen
class CopyPairs:
    """Examples by their places, each with an earlier one that it is like."""

    later: Ints
    earlier: Ints
    similarity: Ints

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, as_large_array(getattr(self, field.name)))

    @classmethod
    def join(cls, parts: Sequence["CopyPairs"]) -> "CopyPairs":
        return cls(*(large.concatenate(getattr(part, field.name) for part in parts) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.later)

    def take(self, chosen: Ints) -> "CopyPairs":
        return CopyPairs(*(large.take(getattr(self, field.name), chosen) for field in fields(self)))

    def by_piece(self, examples: WholeExamples) -> tuple[Ints, "CopyPairs"]:
        """The pieces of the later examples, in the order of those, and the pair of each piece."""
        pairs = self.take(large.argsort(self.later))
        pieces, counts = examples.pieces_of(pairs.later)
        return as_large_array(pieces), pairs.take(large.repeat(large.arange(len(counts)), counts))

    def where(self, holds: Callable[[Ints, Ints], Bools]) -> "CopyPairs":
        """The pairs for whose later and earlier example something holds."""
        return self.take(large.where(holds, self.later, self.earlier))


def has_prompt(pieces: Pieces) -> Bools:
    return np.asarray((pieces.plain == 0) & (pieces.prompt > 0))


def identities(pieces: Pieces) -> Ints:
    """A number that the pieces and the blend's copies of one example share."""
    return np.asarray((pieces.source.astype(np.int64) << _EXAMPLE_BITS) | pieces.example)
