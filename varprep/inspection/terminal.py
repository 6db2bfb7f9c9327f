"""Standard output as a place for text."""

import sys


def emit(text: str) -> None:
    """What the locale can't encode is spelt out."""
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
