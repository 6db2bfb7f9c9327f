"""Whether a column of labels holds verdicts, which call an unpaired answer good or bad."""

from collections.abc import Sequence

from varprep.encode.records.field_values import fold
from varprep.model.kinds.preference import Unpaired

LABELS = ("label", "kto_tag")
_ZERO, _MINUS_ONE = ("0", "0.0"), ("-1", "-1.0")
_NEUTRAL = ("neutral", "okay", "ok", "tie", "unsure", "0.5", "")
_VERDICTS = {spelling: bool(number) for spelling, number in Unpaired.labels.items()}


def verdict_of(value: object) -> bool | None:
    return _VERDICTS.get(fold(value)) if isinstance(value, str | int | float) else None


def neutral_spellings(values: Sequence[object]) -> tuple[str, ...]:
    """Beside -1, a 0 means neither good nor bad. Beside 0, a -1 means that there is no label."""
    first = next((word for word in map(fold, values) if word in _ZERO + _MINUS_ONE), None)
    return () if first is None else _MINUS_ONE if first in _ZERO else _ZERO


def are_verdicts(values: Sequence[object]) -> bool:
    words = set(map(fold, values))
    if not words.isdisjoint(["true", "false"]):
        return True
    return words <= _VERDICTS.keys() and words.isdisjoint(neutral_spellings(values))


def are_classes(values: Sequence[object]) -> bool:
    """Whether labels name topics or classes, and say nothing of how good an answer is."""
    words = set(map(fold, values))
    return words.isdisjoint(["true", "false", "good", "bad", "-1"]) and not words <= {*_VERDICTS, *_NEUTRAL}
