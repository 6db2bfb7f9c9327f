"""Numbers and data as they appear in messages."""

import re
from collections.abc import Collection, Iterable, Sequence

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def counted(number: float, noun: str) -> str:
    """A number with its noun, as in "1 row", "1,113 rows" or "2.5 epochs"."""
    shown = decimal(number)
    return f"{shown} {noun}{'' if shown == '1' else 's'}"


def decimal(number: float) -> str:
    if isinstance(number, int) or number.is_integer():
        return f"{int(number):,}"
    return f"{number:.2g}" if abs(number) < 0.1 else f"{number:,.2f}".rstrip("0").rstrip(".")


def percent(part: float, whole: float) -> str:
    """A share that reads as 0% or 100% only when it is exactly that."""
    if part in (0, whole):
        return "100%" if part else "0%"
    share = 100 * part / whole
    if share < 0.05:
        return "under 0.1%"
    return f"{min(share, 99.99):.2f}%" if 99.9 < share < 100 else f"{share:.1f}%"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def either(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} or {last}" if first else last


def some(names: Sequence[str], most: int = 3) -> str:
    """A few names, as in "a, b and c" or "a, b and 7 more"."""
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(first)} and {last}" if first else last


def suggestion(given: str, known: Collection[str]) -> str:
    import difflib

    if close := difflib.get_close_matches(given.lower(), known, 1, 0.6):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(sorted(known)[:60])}{', ...' if len(known) > 60 else '.'}"


def printable(text: str) -> str:
    """`text` with control and direction characters spelt out, so that data can't drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
