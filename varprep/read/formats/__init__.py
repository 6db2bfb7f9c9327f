"""One module for each entry of `varprep.options.reading.FORMATS`, with a function `cut(opened)`.

It gives the file's blocks: a list if they only name parts of the file, and an iterator if they carry its bytes.
"""

import importlib
import os
import re
from collections.abc import Iterable

from varprep.errors import VarprepError
from varprep.options.reading import FORMATS
from varprep.read import compression, encodings
from varprep.read.blocks import Block
from varprep.read.opening import Opened

_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def suffix_of(name: str) -> str:
    """The last suffix of a file's name before that of its compression, in lower case."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix


def named_by(name: str) -> str | None:
    """The format that a file's name stands for."""
    return _BY_SUFFIX.get(suffix_of(name))


def marked_by(head: bytes) -> str | None:
    """The binary format whose files start like `head`."""
    return next((name for name, format in FORMATS.items() if head.startswith(format.magic)), None)


def recognise(opened: Opened) -> str:
    """The file's format. If that is a kind of text, the stream is made ready for it."""
    options = opened.options
    name = marked_by(opened.stream.peek()) or options.format or named_by(opened.name)
    if name and FORMATS[name].magic:
        return name
    opened.as_text()
    if name in (None, "text") and options.text_unit == "file":
        return "text"
    head = opened.stream.peek()
    if encodings.is_binary(head):
        raise VarprepError(f"{opened.name}: this is not text, nor a format that varprep reads ({', '.join(FORMATS)}).")
    encodings.require_utf8(head, opened.name)
    if options.format or name not in (None, "text") or options.text_unit != "line":
        return name or "text"
    found = _by_content(head, opened)
    if name == "text" and found != "text":
        raise VarprepError(
            f"{opened.name}: named as plain text, but it looks like {found.upper()}. "
            f"Pass --format {found} or --format text."
        )
    return found


def cut(opened: Opened, format: str) -> Iterable[Block]:
    blocks: Iterable[Block] = importlib.import_module(f"{__name__}.{format}").cut(opened)
    return blocks


def _by_content(head: bytes, opened: Opened) -> str:
    from varprep.read.csv_dialect import looks_like_table

    objects = len(re.findall(rb'^\{ *"', head, re.MULTILINE))
    if re.match(rb'\s*(\[\s*){0,2}\{\s*"|\s*\[\s*\]\s*\Z', head) or (objects and 2 * objects >= head.count(b"\n")):
        return "json"
    return "csv" if looks_like_table(opened) else "text"
