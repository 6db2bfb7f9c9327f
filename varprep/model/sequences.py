"""What the model sees of an example: one sequence for each leaf of its segments, from the root down.

A text or a chat is one sequence. A pair is two, which both begin with the prompt.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from varprep.base.arrays import Ints, ramps, run_sums, starts_of
from varprep.model.segments import Segments


@dataclass(frozen=True)
class Sequences:
    """The sequences of some examples, whose tokens lie end to end.

    A sequence is its `shared` first tokens, which it has in common with the one before it, and then its `own`.
    """

    counts: Ints
    """How many sequences each example has."""
    shared: Ints
    own: Ints

    @classmethod
    def single(cls, lengths: Ints) -> "Sequences":
        return cls(np.broadcast_to(np.int64(1), len(lengths)), np.broadcast_to(np.int32(0), len(lengths)), lengths)

    @classmethod
    def of(cls, segments: Segments) -> "Sequences":
        begins = segments.is_first | (segments.parent != 1)
        firsts, numbers = np.flatnonzero(begins), np.cumsum(begins) - 1
        own = run_sums(segments.length, np.diff(firsts, append=len(segments)))
        has_parent = segments.parent[firsts] <= ramps(segments.counts)[firsts]
        parents = (firsts - segments.parent[firsts])[has_parent]
        from_parent = segments.starts[parents] + segments.length[parents] - segments.starts[firsts[numbers[parents]]]
        shared = np.zeros(len(firsts), np.int64)
        # Each round settles one more level of forks.
        while not np.array_equal(deeper := shared[numbers[parents]] + from_parent, shared[has_parent]):
            shared[has_parent] = deeper
        return cls(run_sums(begins, segments.counts), shared, own)

    @cached_property
    def lengths(self) -> Ints:
        return self.own if self.are_single else np.asarray(self.shared + self.own)

    @property
    def are_single(self) -> bool:
        return len(self.own) == len(self.counts)

    @cached_property
    def starts(self) -> Ints:
        """Where each sequence's own tokens start."""
        return starts_of(self.own)

    def by_example(self, values: Ints, reduce: np.ufunc = np.add) -> Ints:
        """A value for each sequence, summed or otherwise reduced to one for each example."""
        return values if self.are_single else np.asarray(reduce.reduceat(values, starts_of(self.counts)))

    def spans(self, chosen: Ints | slice = slice(None)) -> tuple[Ints, Ints]:
        """The start and length of the spans that, end to end, are the chosen sequences. Some may be empty."""
        at = np.arange(len(self.own))[chosen]
        starts, lengths, wanted = [self.starts[at]], [self.own[at]], self.shared[at]
        while wanted.any():
            at = at - (wanted > 0)
            taken = np.maximum(wanted - self.shared[at], 0)
            starts.insert(0, self.starts[at])
            lengths.insert(0, taken)
            wanted = wanted - taken
        return np.stack(starts, axis=1).ravel(), np.stack(lengths, axis=1).ravel()
