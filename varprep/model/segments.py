"""An example is a list of segments: spans of its tokens, each with a role and a parent.

    a text    TEXT
    a chat    TEMPLATE ─ SYSTEM ─ TEMPLATE ─ USER ─ TEMPLATE ─ HEADER ─ ANSWER ─ STOP ─ TEMPLATE ─ USER ─ ...
    a pair    USER ┬ ANSWER ─ STOP        the chosen answer
                   └ ANSWER ─ STOP        the rejected one

The segments of an example lie end to end, depth first. The model sees one sequence for each leaf of the tree: see
`sequences`. A cut leaves fewer and shorter segments, and a gap before those that no longer follow their neighbour.
"""

import dataclasses
import enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import Bools, Ints, ends_of, ramps, run_sums, span_indexes, starts_of
from varprep.base.frozen import frozen


class Trait(enum.Flag):
    """What cutting and curating need to know of a role."""

    INPUT = enum.auto()
    """It is part of a message that the model is given, and so parts one answer from the next."""
    FROM_USER = enum.auto()
    """It is known to be the user's. A window keeps the latest turn that has any."""
    REQUEST = enum.auto()
    """Its words state the task."""
    OUTPUT = enum.auto()
    """It is part of an answer."""
    UNKNOWN = enum.auto()
    """It may hold a request, an answer or both."""
    MARKUP = enum.auto()
    """The template writes it."""
    WORDLESS = enum.auto()
    """Its tokens spell none of the record's words."""
    BOILERPLATE = enum.auto()
    """Unlike examples may well have the same tokens there."""
    SHORTENABLE = enum.auto()
    """In the prompt of preference data, it may lose its middle."""
    SHOWS_TURNS = enum.auto()
    """Only an example whose messages were found has it."""


class Role(enum.IntEnum):
    """What a segment holds: a number, which is stored and so never changes, and the role's traits."""

    traits: Trait

    def __new__(cls, number: int, traits: Trait) -> "Role":
        role = int.__new__(cls, number)
        role._value_, role.traits = number, traits
        return role

    TEXT = 0, Trait.UNKNOWN
    """Nothing more is known: plain text, anything in rows, and whole exchanges in formats 1 and 2."""
    PROMPT = 1, Trait.INPUT | Trait.REQUEST | Trait.SHORTENABLE
    """Not part of an answer, and not known to be any of those below."""
    ANSWER = 2, Trait.OUTPUT | Trait.SHORTENABLE
    STOP = 3, Trait.OUTPUT
    """The last token of an answer."""
    TEMPLATE = 4, Trait.MARKUP | Trait.WORDLESS | Trait.BOILERPLATE | Trait.SHOWS_TURNS
    """What the chat template writes around the messages. That includes the definitions of tools."""
    HEADER = 5, Trait.MARKUP | Trait.WORDLESS | Trait.BOILERPLATE
    """What the template opens an answer with, such as its generation prompt. Some templates have none."""
    SYSTEM = 6, Trait.INPUT | Trait.BOILERPLATE | Trait.SHOWS_TURNS
    """Standing instructions: a system prompt, the template's variables, or the fixed text of `--prompt-format`."""
    USER = 7, Trait.INPUT | Trait.FROM_USER | Trait.REQUEST | Trait.SHORTENABLE | Trait.SHOWS_TURNS
    RESULT = 8, Trait.INPUT | Trait.SHORTENABLE
    """What a tool returned."""
    IMAGE = 9, Trait.INPUT | Trait.FROM_USER | Trait.WORDLESS | Trait.BOILERPLATE
    """All the tokens that stand for one image. No cut parts them."""


def has_trait(roles: Ints | Role, any_of: Trait, *, but_not: Trait | None = None) -> Bools:
    """For each of these roles, whether it has any of the traits."""
    found = np.zeros(np.shape(roles), bool)
    for role in Role:  # a few comparisons of bytes are faster than one lookup in a table
        if role.traits & any_of and not (but_not and role.traits & but_not):
            found |= roles == int(role)
    return found


SEGMENT_DTYPES = {
    "length": "int32",
    "role": "int8",
    "parent": "int32",
    "gap": "int32",
    "skip": "int32",
    "image": "int64",
}
_DEFAULTS = {"role": Role.TEXT, "parent": 1, "gap": 0, "skip": 0, "image": 0}


class Kept(NamedTuple):
    """The result of a cut: the segments that remain, and what was removed before each example's first one."""

    segments: "Segments"
    gap: Ints
    skip: Ints


@frozen
class Segments:
    """The segments of some examples, in memory. Each column has an entry for each segment."""

    counts: Ints
    """How many segments each example has. Only in `Pieces.listed_segments` may it be 0, for plain text."""
    length: Ints
    role: Ints
    parent: Ints
    """How many segments back its parent is: 1 unless the example forks there. A root points before the example."""
    gap: Ints
    """How many tokens of the uncut example were cut away between the segment before and this one."""
    skip: Ints
    """How many of those are still in the stored tokens, to be passed over."""
    image: Ints
    """The id of the image that it stands for, or 0."""

    @classmethod
    def of(cls, counts: Ints, length: Ints, **columns: Ints | int) -> "Segments":
        """A column may be one number. By default the segments are text, and follow one another."""
        given = {**_DEFAULTS, **columns, "length": length}
        return cls(
            counts, **{name: _compact(given[name], dtype, len(length)) for name, dtype in SEGMENT_DTYPES.items()}
        )

    @classmethod
    def whole(cls, lengths: Ints, role: Role = Role.TEXT) -> "Segments":
        """One segment for each example."""
        return cls.of(np.ones(len(lengths), np.int64), lengths, role=role)

    @classmethod
    def around_answers(
        cls,
        lengths: Ints,
        counts: Ints,
        starts: Ints,
        ends: Ints,
        role: Role | Ints = Role.ANSWER,
        rest: Role = Role.PROMPT,
    ) -> "Segments":
        """For examples that have `counts` answers each, from `starts` to `ends`. All else has the role `rest`.

        With a `role` for each, some of those spans may be other parts than answers.
        """
        firsts = starts_of(lengths)
        shift = np.repeat(firsts, counts)
        stops = np.maximum(ends - has_trait(role, Trait.OUTPUT | Trait.UNKNOWN), starts)
        edges = np.stack([starts + shift, stops + shift, ends + shift], axis=1).ravel()
        roles = np.tile(np.array([rest, 0, Role.STOP], np.int8), len(starts))
        roles[1::3] = role
        places = 3 * ends_of(counts)
        edges, roles = np.insert(edges, places, firsts + lengths), np.insert(roles, places, rest)
        sizes = np.diff(np.maximum.accumulate(edges), prepend=0)  # two answers may share a token
        is_filled = sizes > 0
        return cls.of(run_sums(is_filled, 3 * counts + 1), sizes[is_filled], role=roles[is_filled])

    def __len__(self) -> int:
        return len(self.length)

    @property
    def columns(self) -> dict[str, Ints]:
        return {name: getattr(self, name) for name in SEGMENT_DTYPES}

    def replace(self, **columns: Ints | int) -> "Segments":
        compacted = {name: _compact(value, SEGMENT_DTYPES[name], len(self)) for name, value in columns.items()}
        return dataclasses.replace(self, **compacted)

    @cached_property
    def firsts(self) -> Ints:
        """The index of each example's first segment."""
        return starts_of(self.counts)

    @cached_property
    def is_first(self) -> Bools:
        marks = np.zeros(len(self), bool)
        marks[self.firsts] = True
        return marks

    @cached_property
    def starts(self) -> Ints:
        """Where each segment starts among the tokens that its example holds."""
        return self._sums_before(self.length)

    @property
    def offsets(self) -> Ints:
        """Where each segment starts in the uncut example, counted from the first token that is held."""
        return np.asarray(self._sums_before(self.length + self.gap) + self.gap)

    @property
    def addresses(self) -> Ints:
        """Where each segment is stored, counted from its example's first token."""
        return np.asarray(self._sums_before(self.length + self.skip) + self.skip)

    def _sums_before(self, values: Ints) -> Ints:
        sums = starts_of(values)
        return np.asarray(sums - self.repeated(sums[self.firsts]))

    def repeated(self, values: Ints) -> Ints:
        """A value for each example, once for each of its segments."""
        return np.repeat(values, self.counts, axis=0)

    def per_token(self, values: Ints) -> Ints:
        """A value for each segment, once for each of its tokens."""
        return np.repeat(values, self.length)

    def take(self, examples: Ints) -> "Segments":
        chosen = span_indexes(self.firsts[examples], self.counts[examples])
        return Segments.of(self.counts[examples], **{name: values[chosen] for name, values in self.columns.items()})

    def only_for(self, marked: Bools) -> "Segments":
        """The segments of the marked examples. The others get none, which `Pieces` takes for plain text."""
        return (
            self
            if marked.all()
            else dataclasses.replace(self.take(np.flatnonzero(marked)), counts=self.counts * marked)
        )

    def keep(self, starts: Ints, stops: Ints) -> Kept:
        """Only some spans of each example: a row of `starts` and `stops` lists them in rising order.

        A segment whose parent is gone hangs from its nearest remaining ancestor. An example that loses everything
        keeps one empty segment.
        """
        begins = self.starts[:, None]
        low = np.maximum(self.repeated(starts), begins)
        sizes = np.maximum(np.minimum(self.repeated(stops), begins + self.length[:, None]) - low, 0)
        is_kept = sizes > 0
        is_kept[self.length == 0, 0] = True  # such as a blank answer, which is still a side of its pair
        is_kept[self.firsts[run_sums(is_kept.any(axis=1), self.counts) == 0], 0] = True
        origin, parts = np.nonzero(is_kept)[0], is_kept.sum(axis=1)
        length = sizes[is_kept]
        within = np.where(length > 0, (low - begins)[is_kept], 0)
        kept = Segments.of(run_sums(parts, self.counts), length, role=self.role[origin], image=self.image[origin])

        def distances(places: Ints) -> tuple[Ints, Ints]:
            """Between neighbours, and before each example's first segment."""
            begin = places[origin] + within
            return np.where(kept.is_first, 0, begin - np.roll(begin + length, 1)), begin[kept.firsts]

        (gap, first_gap), (skip, first_skip) = distances(self.offsets), distances(self.addresses)
        parent = self._parents_of_parts(parts, kept) if self.has_forks else 1
        return Kept(kept.replace(gap=gap, skip=skip, parent=parent), first_gap, first_skip)

    def _parents_of_parts(self, parts: Ints, kept: "Segments") -> Ints:
        """The `parent` column once each segment has become so many parts."""
        none = len(self)  # an extra entry stands for the parent of a root
        parents = np.where(self.parent > ramps(self.counts), none, np.arange(len(self)) - self.parent)
        nearest = np.append(np.where(parts > 0, np.arange(len(self)), parents), none)
        while not np.array_equal(further := nearest[nearest], nearest):
            nearest = further
        ancestors, first_parts = nearest[parents][parts > 0], starts_of(parts)[parts > 0]
        last_parts = np.append(ends_of(parts) - 1, 0)[ancestors]
        result = np.ones(len(kept), np.int32)
        result[first_parts] = np.where(ancestors == none, ramps(kept.counts)[first_parts] + 1, first_parts - last_parts)
        return result

    @property
    def has_forks(self) -> bool:
        return bool((self.parent != 1).any())

    @property
    def has_images(self) -> bool:
        return bool(self.image[:1].any() if large.is_uniform(self.image) else self.image.any())

    def shrink_to_whole_images(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """Spans as `keep` takes them, made shorter where they begin or end inside an image."""
        images = np.flatnonzero(self.image)
        owners = self.repeated(np.arange(len(self.counts)))[images]
        low, high = self.starts[images, None], (self.starts + self.length)[images, None]
        moved = []
        for edges, beside in ((starts, high), (stops, low)):
            inside, spans = np.nonzero((low < edges[owners]) & (edges[owners] < high))
            moved.append(np.array(edges))
            moved[-1][owners[inside], spans] = beside[inside, 0]
        return moved[0], np.maximum(*moved)

    def image_hashes(self) -> Ints:
        """For each example, a hash of its images in their order. 0 if it has none."""
        return hashes.of_lists(self.image[self.image != 0], run_sums(self.image != 0, self.counts))

    def forked(self, sides: int, shared: Ints) -> "Segments":
        """Each run of `sides` uncut examples as one, which holds their first `shared` tokens once."""
        count = len(shared)
        trunk_and_sides = (sides * np.arange(count)[:, None] + np.append(0, np.arange(sides))).ravel()
        starts, stops = np.zeros((count, sides + 1), np.int64), np.full((count, sides + 1), 2**31)
        stops[:, 0], starts[:, 1:] = shared, shared[:, None]
        parts = self.take(trunk_and_sides).keep(starts.reshape(-1, 1), stops.reshape(-1, 1)).segments
        firsts, parent = parts.firsts.reshape(count, sides + 1), np.ones(len(parts), np.int32)
        parent[firsts[:, 1:]] = firsts[:, 1:] - firsts[:, 1:2] + 1
        counts = parts.counts.reshape(count, sides + 1).sum(axis=1)
        return Segments.of(counts, parts.length, role=parts.role, parent=parent, image=parts.image)

    def without_roles(self) -> "Segments":
        """The fewest segments that keep every gap, fork and image. The others are text."""
        begins = self.is_first | (self.gap > 0)
        if has_images := self.has_images:
            begins |= (self.image != 0) | (np.roll(self.image, 1) != 0)
        forks = np.flatnonzero(self.parent != 1)
        parents = forks - self.parent[forks]
        begins[forks] = begins[parents + 1] = True
        merged = self._merged(begins)
        if has_images:
            merged = merged.replace(image=self.image[begins], role=np.where(self.image[begins], Role.IMAGE, Role.TEXT))
        if not len(forks):
            return merged
        numbers, parent = np.cumsum(begins), np.ones(len(merged), np.int32)
        parent[numbers[forks] - 1] = numbers[forks] - numbers[parents + 1] + 1
        return merged.replace(parent=parent)

    def merged_between_cuts(self) -> "Segments":
        """The fewest spans of the uncut examples that hold the same tokens, whatever their roles and parents."""
        return self._merged(self.is_first | (self.gap > 0) | (self.skip > 0))

    def _merged(self, begins: Bools) -> "Segments":
        firsts = np.flatnonzero(begins)
        lengths = run_sums(self.length, np.diff(firsts, append=len(self)))
        return Segments.of(run_sums(begins, self.counts), lengths, gap=self.gap[firsts], skip=self.skip[firsts])

    def last_turn_end(self, limit: int) -> Ints:
        """For each example, the end of the last answer within its first `limit` tokens, or 0."""
        ends = self.starts + self.length
        return np.maximum.reduceat(np.where((self.role == Role.STOP) & (ends <= limit), ends, 0), self.firsts)

    def last_answer_start(self, mask: Bools) -> Ints:
        """For each example, where its last run of trained tokens within one answer starts, or its length."""
        is_trained = mask & self.per_token(has_trait(self.role, Trait.OUTPUT | Trait.UNKNOWN))
        follows = np.roll(is_trained, 1)
        is_break = self.is_first | (self.gap > 0) | (np.roll(self.role, 1) == Role.STOP)
        follows[starts_of(self.length)[is_break & (self.length > 0)]] = False
        lengths = run_sums(self.length, self.counts)
        run_starts = np.append(-1, np.flatnonzero(is_trained & ~follows))
        last = run_starts[np.searchsorted(run_starts, ends_of(lengths)) - 1] - starts_of(lengths)
        return np.where(last >= 0, last, lengths)


def _compact(value: Ints | int, dtype: str, count: int) -> Ints:
    """A column of this type. If its entries are all the same, it is a broadcast view, which takes no memory."""
    array = np.asarray(value, dtype)
    if array.ndim and (not count or large.is_uniform(array) or (array != array[0]).any()):
        return array
    return np.ndarray((count,), dtype, array.flat[0].tobytes(), strides=(0,))
