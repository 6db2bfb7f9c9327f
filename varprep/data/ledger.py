"""The count of every record and token of one split."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

EMPTY, ZERO_WEIGHT = "empty", "weight 0"
HARMLESS = (EMPTY, ZERO_WEIGHT)
"""The reasons to skip a record that don't make it a bad one."""
"""The reason for skipping a record that has no text. Every other reason is a fault."""
TOO_LONG, NO_WHOLE_TURN, NO_TRAINED_TOKEN = "too long", "no whole turn fits", "no trained token"
"""Reasons for dropping an example."""
FILTERED, CONTAMINATED = "filtered out", "contaminated"
DUPLICATE, NEAR_DUPLICATE, SAME_PROMPT, IN_VALIDATION = "duplicate", "near duplicate", "same prompt", "in validation"
"""Reasons for which `filter`, `decontaminate` and `dedup` remove one."""


@dataclass(frozen=True)
class Count:
    """Some examples and their tokens. Once an example is split, each of its pieces counts as one."""

    examples: int = 0
    tokens: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.examples + other.examples, self.tokens + other.tokens)

    def __sub__(self, other: "Count") -> "Count":
        return Count(self.examples - other.examples, self.tokens - other.tokens)

    def __bool__(self) -> bool:
        return bool(self.examples or self.tokens)


@dataclass(frozen=True)
class Ledger:
    """Ledgers add up field by field, so a stage reports what it did as a ledger of its own."""

    records: int = 0
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Records that gave no example, by reason."""
    read: Count = Count()
    extra_examples: int = 0
    """Of those read, the second and later ones of a record, which `--train-on each` makes."""
    split: Count = Count()
    """Examples that became several pieces. They lost nothing."""
    extra_pieces: int = 0
    cut: Count = Count()
    """Examples that were shortened, and the tokens that they lost."""
    dropped: Mapping[str, Count] = field(default_factory=dict)
    held_out: Count = Count()
    """The examples and tokens that the `split` stage moved out of this split."""
    received: Count = Count()
    """The examples and tokens that the `split` stage moved into this split."""
    copied: Count = Count()
    """Second and later copies in a blend."""
    unused: Count = Count()
    """What a blend had no room for, and its repeats of what `split` then held out."""
    repeated: Count = Count()
    """Second and later appearances in a run."""
    unscheduled: Count = Count()
    """What a run of less than one epoch leaves out."""

    def __add__(self, other: "Ledger") -> "Ledger":
        return Ledger(**{f.name: _add(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)})

    @property
    def all_dropped(self) -> Count:
        return sum(self.dropped.values(), Count())

    @property
    def kept(self) -> Count:
        """What one epoch holds."""
        gained = self.read + self.received + self.copied + Count(self.extra_pieces, 0)
        return gained - self.all_dropped - self.held_out - self.unused - Count(0, self.cut.tokens)

    @property
    def stored(self) -> Count:
        """What the split holds."""
        return self.kept + self.repeated - self.unscheduled


def _add(first: Any, second: Any) -> Any:
    if not isinstance(first, Mapping):
        return first + second
    merged = dict(first)
    for reason, count in second.items():
        merged[reason] = merged[reason] + count if reason in merged else count
    return dict(sorted(merged.items()))
