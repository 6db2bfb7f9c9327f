"""Pieces, put together again as the examples that they were cut from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from varprep.base.arrays import Bools, Ints, ramps, run_sums
from varprep.data.pieces import Pieces
from varprep.data.tokens import Tokens
from varprep.plan.rows import Rows

_EXAMPLE_BITS = 44


@dataclass(frozen=True)
class Examples:
    """Examples in the order of their first pieces. Each of a blend's copies of an example is listed."""

    pieces: Pieces
    tokens: Tokens
    groups: Rows | None = None
    """Each example's pieces, in the order of its text. None if every piece is an example."""

    @classmethod
    def of(cls, pieces: Pieces, tokens: Tokens) -> "Examples":
        pieces = pieces.with_extras(None)
        if np.array_equal(pieces.length, pieces.full_length):
            return cls(pieces, tokens)
        identity = identities(pieces)
        order = np.lexsort((pieces.offset, pieces.copy, identity))
        starts = np.flatnonzero(np.diff(identity[order], prepend=-1) | np.diff(pieces.copy[order], prepend=-1))
        if len(starts) == len(pieces):
            return cls(pieces, tokens)
        groups = Rows(order, np.append(starts[1:], len(order)))
        return cls(pieces, tokens, groups.take(np.argsort(np.minimum.reduceat(order, starts))))

    def __len__(self) -> int:
        return len(self.pieces if self.groups is None else self.groups)

    @cached_property
    def lengths(self) -> Ints:
        return self.pieces.length if self.groups is None else self.groups.sums(self.pieces.length)

    @cached_property
    def firsts(self) -> Pieces:
        """The piece that each example begins with."""
        if self.groups is None:
            return self.pieces
        return self.pieces.take(self.groups.order[self.groups.ends - self.groups.counts])

    def pieces_of(self, chosen: Ints) -> tuple[Ints, Ints]:
        """The indexes of these examples' pieces, end to end, and how many each example has."""
        if self.groups is None:
            return chosen, np.ones(len(chosen), np.int64)
        ends = self.groups.ends[chosen]
        counts = ends - np.where(chosen > 0, self.groups.ends[chosen - 1], 0)
        return self.groups.order[np.repeat(ends - counts, counts) + ramps(counts)], counts

    def spans(self, chosen: Ints) -> "Spans":
        indexes, counts = self.pieces_of(chosen)
        pieces = self.pieces.take(indexes)
        return Spans(*pieces.spans(), run_sums(pieces.length, counts), identities(pieces))

    def has_prompt(self) -> Bools:
        return np.asarray((self.firsts.plain == 0) & (self.firsts.prompt > 0))

    def prompts(self) -> "Examples":
        """The same examples, each cut before its last answer. Those with no prompt stay whole."""
        pieces = self.pieces
        length = np.where((pieces.plain == 0) & (pieces.prompt > 0), pieces.prompt, pieces.length)
        return Examples(pieces.replace(length=length, tail=0, tail_skip=0), self.tokens, self.groups)


@dataclass(frozen=True)
class Spans:
    """Where some examples' tokens are stored. It is all that a task needs to know about them."""

    starts: Ints
    sizes: Ints
    lengths: Ints
    """The tokens of each example, which may be in several spans."""
    identities: Ints
    """Another layout of the same dataset may have other examples at these addresses."""


@dataclass(frozen=True)
class Pairs:
    """Examples by their places, each with an earlier one that it is like."""

    later: Ints
    earlier: Ints
    similarity: Ints

    @classmethod
    def join(cls, parts: Sequence["Pairs"]) -> "Pairs":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, chosen: Ints | Bools) -> "Pairs":
        return Pairs(self.later[chosen], self.earlier[chosen], self.similarity[chosen])


def identities(pieces: Pieces) -> Ints:
    """A number that the pieces and the blend's copies of one example share."""
    return np.asarray((pieces.source.astype(np.int64) << _EXAMPLE_BITS) | pieces.example)


def sorted_unique(values: Ints) -> Ints:
    """Sorts `values` in place. Several times faster than `np.unique` on large integers."""
    values.sort()
    return np.asarray(values[is_new(values)])


def is_new(values: Ints) -> Bools:
    """Whether each value differs from the one before it."""
    new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=new[1:])
    return new


def first_of_run(values: Ints, new: Bools) -> Ints:
    """For each entry, the value at the start of its run. `new` marks where runs start."""
    starts = np.flatnonzero(new)
    return np.repeat(values[starts], np.diff(starts, append=len(values)))
