"""The count of every record and token of one split, in all and for each source."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from typing import Any

from varprep.base.frozen import frozen

EMPTY, ZERO_WEIGHT, MAPPED_OUT = "empty", "weight 0", "left out by --map"
HARMLESS = (EMPTY, ZERO_WEIGHT, MAPPED_OUT)
"""The reasons to skip a record that don't make it a bad one."""
TOO_LONG, NO_WHOLE_TURN, NO_TRAINED_TOKEN = "too long", "no whole turn fits", "no trained token"
"""Reasons for dropping an example."""
FILTERED, CONTAMINATED = "filtered out", "contaminated"
DUPLICATE, NEAR_DUPLICATE, SAME_PROMPT = "duplicate", "near duplicate", "same prompt"
IN_VALIDATION, IN_TRAINING = "in validation", "trained"
ON_REQUEST = (FILTERED, CONTAMINATED, DUPLICATE, NEAR_DUPLICATE, SAME_PROMPT, IN_VALIDATION, IN_TRAINING)
"""The reasons for which the user wants an example gone. Any other drop is a loss."""


@frozen
class Count:
    """Some examples and their tokens. Once an example is split, each of its pieces counts as one."""

    examples: int = 0
    tokens: int = 0
    trained: int = field(default=0, compare=False)
    """How many of the tokens are trained. Formats 1 and 2 lack it, so two counts are equal without it."""

    def __add__(self, other: "Count") -> "Count":
        return Count(self.examples + other.examples, self.tokens + other.tokens, self.trained + other.trained)

    def __sub__(self, other: "Count") -> "Count":
        return Count(self.examples - other.examples, self.tokens - other.tokens, self.trained - other.trained)

    def __bool__(self) -> bool:
        return bool(self.examples or self.tokens)

    def positive(self) -> "Count":
        """With 0 in place of each negative number."""
        return Count(max(self.examples, 0), max(self.tokens, 0), max(self.trained, 0))

    def at_most(self, limit: "Count") -> "Count":
        return self - (self - limit).positive()


@frozen
class Ledger:
    """Ledgers add up field by field, so a stage reports what it did as a ledger of its own."""

    records: int = 0
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Records that gave no example, by reason."""
    read: Count = Count()
    extra_examples: int = 0
    """Of those read, the second and later ones of a record."""
    listed_again: Count = Count()
    """Examples that were read for another source, and are in this one too."""
    split: Count = Count()
    """Examples that became several pieces. That alone loses nothing."""
    extra_pieces: int = 0
    context: Count = Count()
    """The extra pieces that are windows, and the tokens that they hold again without training them."""
    lost_answers: int = 0
    """Answers that fit in no window. Their tokens are among those cut or dropped."""
    cut: Count = Count()
    """Examples that were shortened, and the tokens that they lost."""
    dropped: Mapping[str, Count] = field(default_factory=dict)
    held_out: Count = Count()
    """What was moved out of this split, to validation."""
    received: Count = Count()
    """What was moved into this split."""
    copied: Count = Count()
    """Second and later copies in a saved blend."""
    unused: Count = Count()
    """What a saved blend had no room for, and the sources of weight 0."""
    repeated: Count = Count()
    """Second and later appearances in a run."""
    unscheduled: Count = Count()
    """What a run does not reach."""
    sources: Mapping[int, "Ledger"] = field(default_factory=dict, compare=False, metadata={"sparse": True})
    """The part of all this that belongs to each source. Ask `by_source` for it."""

    @staticmethod
    def of_sources(ledgers: Mapping[int, "Ledger"]) -> "Ledger":
        """The sum of these sources' ledgers."""
        own = {source: ledger.flat() for source, ledger in sorted(ledgers.items())}
        return dataclasses.replace(sum(own.values(), Ledger()), sources=own)

    @staticmethod
    def sum(ledgers: list["Ledger"]) -> "Ledger":
        """In halves, so that the work doesn't grow with the square of the sources."""
        if len(ledgers) < 2:
            return ledgers[0] if ledgers else Ledger()
        return Ledger.sum(ledgers[: len(ledgers) // 2]) + Ledger.sum(ledgers[len(ledgers) // 2 :])

    @staticmethod
    def of_counts(counts: Mapping[int, Count], entry: Callable[[Count], "Ledger"]) -> "Ledger":
        """One entry for each source's count, as in `of_counts(counts, lambda count: Ledger(cut=count))`."""
        return Ledger.of_sources({source: entry(count) for source, count in counts.items() if count})

    def by_source(self, sources: int) -> list["Ledger"]:
        """The ledger of each of so many sources. A lone source has all of it."""
        return [self.flat()] if sources == 1 else [self.sources.get(source, Ledger()) for source in range(sources)]

    def replace_sources(self, ledgers: list["Ledger"]) -> "Ledger":
        """With these in place of `by_source`. What belongs to no source, such as a record that had none, stays."""
        rest = self.flat() - sum(self.by_source(len(ledgers)), Ledger())
        return Ledger.of_sources(dict(enumerate(ledgers))) + rest

    def flat(self) -> "Ledger":
        """The totals alone."""
        return dataclasses.replace(self, sources={}) if self.sources else self

    def __add__(self, other: "Ledger") -> "Ledger":
        return _combine(self, other, 1)

    def __sub__(self, other: "Ledger") -> "Ledger":
        return _combine(self, other, -1)

    @property
    def all_dropped(self) -> Count:
        return sum(self.dropped.values(), Count())

    @property
    def removed(self) -> Count:
        """The drops that the user asked for."""
        return sum((count for reason, count in self.dropped.items() if reason in ON_REQUEST), Count())

    @property
    def lost(self) -> Count:
        """What was cut or dropped though the user didn't ask for it. Only dropped examples count as examples."""
        return self.all_dropped - self.removed + Count(0, self.cut.tokens, self.cut.trained)

    @property
    def wanted(self) -> Count:
        """All that the user meant to keep: what `lost` is a share of."""
        return self.read + self.listed_again + self.received - self.held_out - self.removed

    @property
    def lost_share(self) -> float:
        """The share of the trained tokens that were lost. Formats 1 and 2 count only tokens."""
        lost, wanted = self.lost, self.wanted
        return lost.trained / wanted.trained if wanted.trained else lost.tokens / max(wanted.tokens, 1)

    @property
    def bad_records(self) -> int:
        return sum(count for reason, count in self.skipped.items() if reason not in HARMLESS)

    @property
    def kept(self) -> Count:
        """What one pass over the split holds. The first token of each extra piece of text is no longer trained."""
        extra = Count(self.extra_pieces, self.context.tokens, self.context.examples - self.extra_pieces)
        return self.wanted - self.lost + extra + self.copied - self.unused

    @property
    def stored(self) -> Count:
        """What the split holds."""
        return self.kept + self.repeated - self.unscheduled

    def as_run(self, stored: Count, distinct: Count) -> "Ledger":
        """The ledger of a run that stores this much, of which so much is no repeat."""
        unscheduled = (self.kept - distinct.at_most(stored)).positive()
        return dataclasses.replace(self, unscheduled=unscheduled, repeated=stored - self.kept + unscheduled)

    def as_blend(self, stored: Count, distinct: Count) -> "Ledger":
        """The same for a blend, in place of any earlier one."""
        whole = dataclasses.replace(self, copied=Count(), unused=Count(), repeated=Count(), unscheduled=Count())
        run = whole.as_run(stored, distinct)
        return dataclasses.replace(whole, copied=run.repeated, unused=run.unscheduled)


def ledger_of_dropped(reason: str, counts: Mapping[int, Count]) -> Ledger:
    return Ledger.of_counts(counts, lambda count: Ledger(dropped={reason: count}))


_NAMES = [entry.name for entry in fields(Ledger)]


def _combine(first: Ledger, second: Ledger, sign: int) -> Ledger:
    return Ledger(**{name: _sum(getattr(first, name), getattr(second, name), sign) for name in _NAMES})


def _sum(first: Any, second: Any, sign: int) -> Any:
    if not isinstance(first, dict):
        return first + second if sign > 0 else first - second
    merged = dict(first)
    for key, value in second.items():
        merged[key] = _sum(merged.get(key, type(value)()), value, sign)
    return {key: value for key, value in sorted(merged.items()) if value}
