"""Which records `tokenize` reads, and how."""

import codecs
import functools
import os
from collections.abc import Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.options.declare import (
    SIZE,
    Kind,
    Options,
    PathLike,
    choice,
    comma_list,
    option,
    path,
    several,
    text,
    whole,
)


@frozen
class InputFormat:
    suffixes: tuple[str, ...]
    unit: str = "line"
    """What a record's position counts: "line", or "row" or "document" where a file has no lines."""
    magic: tuple[bytes, ...] = ()
    """How its files start, if that tells them from all others."""

    @property
    def is_binary(self) -> bool:
        return self.unit != "line"


FORMATS = {
    "json": InputFormat((".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson")),
    "csv": InputFormat((".csv", ".tsv", ".tab")),
    "parquet": InputFormat((".parquet", ".parq", ".pq"), "row", (b"PAR1\x15",)),
    "arrow": InputFormat((".arrow", ".arrows", ".feather", ".ipc"), "row", (b"ARROW1\0\0", b"\xff\xff\xff\xff")),
    "excel": InputFormat((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "row"),
    "text": InputFormat((".txt", ".text")),
    "mds": InputFormat((".mds",), "row"),
    "tokens": InputFormat((".ds",), "document"),
}
"""Every file format. Its reader is the function `cut` of the module `varprep.read.from_NAME`."""
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMAT_OF_SUFFIX = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes}


@functools.lru_cache(maxsize=2**16)
def suffix_of(name: str) -> str:
    """The last suffix of a file's name before that of its compression, in lower case."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSION_SUFFIXES else suffix


def format_named_by(name: str) -> str | None:
    return _FORMAT_OF_SUFFIX.get(suffix_of(name))


def format_marked_by(head: bytes) -> str | None:
    """The binary format whose files start like `head`."""
    return next((format for format, known in FORMATS.items() if head.startswith(known.magic)), None)


def _encoding(value: Any) -> str:
    try:
        "a".encode(value)
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise ValueError("the name of a text encoding, such as cp1252 or gb18030") from None


def _separator(value: Any) -> str:
    character = "\t" if value in ("tab", r"\t") else value
    if not isinstance(character, str) or len(character) != 1 or character in '"\r\n':
        raise ValueError("one character, or the word tab")
    return character


@frozen(kw_only=True)
class FileOptions(Options):
    """How any files become records: the inputs of `tokenize`, and the test sets of `decontaminate`."""

    subset: str | None = option(text("NAME"), "The subset of a Hub or saved dataset.")
    split: str | None = option(text("NAME"), "The split to read. Needed when the input has several.")
    format: str | None = option(choice(*FORMATS), "The file format, where the suffix doesn't tell.")
    field: str | None = option(
        text("KEY"), "The key of a JSON file under which its records are. Default: that of its only list of records."
    )
    sheet: str | None = option(text("NAME"), "The sheet of a workbook that has several.")
    token_type: str | None = option(
        choice("uint8", "uint16", "uint32", "uint64", "int32", "int64"),
        "The type of the ids in a flat file of tokens. Default: uint16 for a vocabulary that fits it, or else uint32.",
    )
    text_unit: str = option(choice("line", "paragraph", "file"), "What one document of a plain text file is.", "line")
    encoding: str | None = option(Kind("NAME", _encoding), "The encoding of text files. Default: UTF-8.")
    csv_separator: str | None = option(Kind("CHAR", _separator), "What separates CSV cells. Default: detected.")
    csv_quotes: str = option(
        choice("parse", "text"), "Whether quotes enclose a CSV cell or are part of its text.", "parse"
    )
    csv_columns: Sequence[str] | None = option(
        comma_list(text("NAME"), "NAME,..."), "The column names of a CSV file or a sheet that has no header."
    )
    max_record_size: int | str = option(SIZE, "Refuse a record that is larger.", 256_000_000)
    on_bad_record: str = option(choice("error", "skip"), "Stop at a bad record, or count it and go on.", "error")

    def format_of(self, name: str) -> str | None:
        """The format that these options or the file's suffix give it."""
        return self.format or format_named_by(name) or self.implied_format

    @property
    def implied_format(self) -> str | None:
        """The format that one of its own options was given for. It holds where a file's suffix names none."""
        if self.field:
            return "json"
        if self.token_type:
            return "tokens"
        if self.sheet:
            return "excel"
        if self.csv_separator or self.csv_columns or self.csv_quotes != "parse":
            return "csv"
        return None if self.text_unit == "line" else "text"


@frozen(kw_only=True)
class ReadOptions(FileOptions):
    validation_split: str | None = option(text("NAME"), "The split of the input that becomes `validation`.")
    validation_input: PathLike | Sequence[PathLike] = option(
        several(path("FILE")), "Records that become the `validation` split. May be repeated.", ()
    )
    limit: int | None = option(whole(scaled=True), "Read only the first N training records.")
