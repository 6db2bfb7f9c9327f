"""Effort, counted in work and never read from the clock, so that a slow machine finds the same packing."""

from dataclasses import dataclass


@dataclass
class SearchBudget:
    """The work left. A unit is about a microsecond of one core."""

    left: int

    @classmethod
    def for_tokens(cls, tokens: int) -> "SearchBudget":
        """Enough for a small dataset's linear program, and beyond that a few hundredths of the cost of tokenizing."""
        return cls(min(700_000 + tokens // 1000, 3_000_000))
