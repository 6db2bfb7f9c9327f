"""What the model sees of an example: one sequence for each leaf of its segments, from the root down.

A text or a chat is one sequence. A pair is two, which both begin with the prompt. With `--share-prefixes`, the
sequences of a whole row are such a tree too.
"""

from functools import cached_property

import numpy as np

from varprep.base.arrays import Ints, ramps, run_sums, starts_of
from varprep.base.frozen import frozen
from varprep.model.segments import Segments


@frozen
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
        return np.asarray(self.shared + self.own) if self.shared.any() else self.own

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

    @cached_property
    def parents(self) -> Ints:
        """For each sequence that shares tokens, the one whose own tokens hold the last of those."""
        parents, open_ones = np.maximum(np.arange(len(self.own)) - 1, 0), np.flatnonzero(self.shared)
        while len(open_ones := open_ones[self.shared[parents[open_ones]] >= self.shared[open_ones]]):
            if not parents[open_ones].all():
                raise ValueError("the first sequence shares tokens")
            parents[open_ones] = parents[parents[open_ones]]
        return parents

    def spans(self, chosen: Ints | slice = slice(None), skipped: Ints | None = None) -> tuple[Ints, Ints]:
        """The start and length of the spans that, end to end, are the chosen sequences. Some may be empty.

        Each sequence may lack so many `skipped` tokens at its start.
        """
        at = np.arange(len(self.own))[chosen]
        starts, lengths, wanted = [self.starts[at]], [self.own[at]], self.shared[at]
        while wanted.any():
            at = np.where(wanted > 0, self.parents[at], at)
            taken = np.maximum(wanted - self.shared[at], 0)
            starts.insert(0, self.starts[at])
            lengths.insert(0, taken)
            wanted = wanted - taken
        start, length = np.stack(starts, axis=1), np.stack(lengths, axis=1)
        if skipped is not None:
            passed = np.clip(skipped[:, None] - (length.cumsum(axis=1) - length), 0, length)
            start, length = start + passed, length - passed
        return start.ravel(), length.ravel()

    def subtree_ends(self) -> Ints:
        """For each token, where the tokens end that come after it in any sequence."""
        at, top, end = np.arange(len(self.own)), self.lengths, self.starts + self.own
        fork, found = np.append(self.shared[1:], 0), []
        # Where a sequence ends, so do the subtrees of all its tokens that the next one doesn't share.
        while len(at):
            low = np.maximum(self.shared[at], fork)
            found.append((self.starts[at] + low - self.shared[at], top - low, end))
            goes_on = low > fork
            at, top, end, fork = self.parents[at[goes_on]], low[goes_on], end[goes_on], fork[goes_on]
        starts, lengths, ends = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(starts, kind="stable")
        return np.repeat(ends[order].astype(np.int32), lengths[order])
