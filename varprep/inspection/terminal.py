"""Standard output as a place for text."""

import os
import shutil
import sys
import unicodedata


def emit(text: str) -> None:
    """Print a text, with escapes for the characters that the locale can't encode."""
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def columns() -> int | None:
    """The width of the terminal, if standard output is one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wants_color(choice: str) -> bool:
    if choice != "auto":
        return choice == "always"
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def wrap_line(line: str, width: int) -> list[str]:
    """`line` in parts of at most `width` cells, cut after a space where there is one. No character is lost."""
    parts, start, used = [], 0, 0
    for place, character in enumerate(line):
        if used + (size := _cells(character)) > width:
            after_space = line.rfind(" ", start, place) + 1
            cut = after_space if after_space > (start + place) // 2 else place
            parts.append(line[start:cut])
            start, used = cut, sum(map(_cells, line[cut:place]))
        used += size
    return [*parts, line[start:]]


def _cells(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
