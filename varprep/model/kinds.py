"""The kinds of example. Each says what its examples consist of, and how they may be cut."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExampleKind:
    noun: str
    """What messages call such examples."""
    overflow_rules: tuple[str, ...]
    """The values of `--overflow` that apply. The first is the default."""
    piece_columns: tuple[str, ...] = ()
    """The columns of `Pieces` that it needs, beyond those that all kinds have."""
    answers: tuple[str, ...] = ()
    """For preference data, the names of the answers that follow the prompt."""
    has_mask: bool = False
    """Each token is marked as trained or not."""

    @property
    def is_preference(self) -> bool:
        return bool(self.answers)

    @property
    def has_turns(self) -> bool:
        """Whether its examples list where their turns end, so that they can be cut there."""
        return "turns" in self.overflow_rules

    @property
    def sides(self) -> int:
        """How many sequences the model sees for one example."""
        return max(1, len(self.answers))

    @property
    def has_label(self) -> bool:
        """Whether each example is judged good or bad."""
        return "label" in self.piece_columns


_CHAT_RULES = ("truncate", "truncate-prompt", "turns", "truncate-left", "drop", "error")
_PREFERENCE_RULES = ("truncate-prompt", "truncate", "truncate-left", "drop", "error")

TEXT = ExampleKind("text", ("split", "truncate", "truncate-left", "drop", "error"))
KINDS = {
    "text": TEXT,
    "supervised": ExampleKind("supervised examples", _CHAT_RULES, ("plain", "prompt"), has_mask=True),
    "pairs": ExampleKind(
        "preference pairs", _PREFERENCE_RULES, ("prompt", "tail", "tail_offset"), ("chosen", "rejected"), has_mask=True
    ),
    "unpaired": ExampleKind(
        "unpaired preferences", _PREFERENCE_RULES, ("prompt", "label"), ("completion",), has_mask=True
    ),
    # Only at the start of a pipe. Once all the records are read, they turn out to be text or supervised examples.
    "tokenized": ExampleKind("tokenized records", ("split", *_CHAT_RULES), ("plain", "prompt"), has_mask=True),
}
