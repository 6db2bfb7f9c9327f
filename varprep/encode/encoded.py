"""The examples that a block of records gives, with the counts of what was skipped or warned about."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, TypeVar

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import RecordError
from varprep.model.manifest import ImageSettings
from varprep.model.segments import Segments

Result = TypeVar("Result")


@frozen
class Encoded:
    """The examples of a block. Every record gives some, or is bad, empty, weightless or left out by the map."""

    ids: Ints
    """All examples end to end. A pair is its prompt, the chosen answer and the rejected one. Any integer type."""
    lengths: Ints
    records: Ints
    """The index of each example's record, rising. A chat or a map may make several examples of one record."""
    labels: Ints | None = None
    """The id, or -100 where it is not trained. None for text, where all are."""
    prompt: Ints | None = None
    """The tokens before the last trained answer; for preference data, before the answer that is judged."""
    segments: Segments | None = None
    """None for text."""
    label: Ints | None = None
    """Each example's number among `ExampleKind.labels`, if its kind has any."""
    channels: dict[str, Ints] = field(default_factory=dict)
    """Beside `ids`, by name: the token columns, and the weights if any trained token's differs from 1."""
    images: ImageSettings | None = None
    """If any of them has an image."""
    kept: dict[str, list[Any]] = field(default_factory=dict)
    bad: list[tuple[int, str, str]] = field(default_factory=list)
    """Record index, reason and message, in the order of the records."""
    empty: list[int] = field(default_factory=list)
    weightless: list[int] = field(default_factory=list)
    """The records of weight 0."""
    left_out: int = 0
    """How many records `--map` gave nothing for."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many records each warning of `counted_warnings` applies to."""


@frozen
class Tally:
    """The records of a block that give no example, and the warnings about those that do."""

    bad: dict[int, RecordError] = field(default_factory=dict)
    empty: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def attempt(self, step: Callable[[int], Result], indexes: Iterable[int]) -> dict[int, Result]:
        """What `step` gives for each of these records. One for which it raises RecordError becomes a bad one."""
        results = {}
        for index in indexes:
            try:
                results[index] = step(index)
            except RecordError as error:
                self.bad[index] = error
            except RecursionError:
                self.bad[index] = too_deep()
        return results


def too_deep() -> RecordError:
    return RecordError("nested too deeply", "JSON in one of its texts is too deep. Flatten it.")
