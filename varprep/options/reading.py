"""Which records `tokenize` reads, and how."""

from collections.abc import Sequence
from dataclasses import dataclass

from varprep.options.declare import SIZE, Options, PathLike, choice, option, path, several, text, whole


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    subset: str | None = option(text("NAME"), "The subset of a Hub or saved dataset.")
    split: str | None = option(text("NAME"), "The split to train on. Needed when the input has several.")
    validation_split: str | None = option(text("NAME"), "The split of the input that becomes `validation`.")
    validation_input: PathLike | Sequence[PathLike] = option(
        several(path("FILE")), "Records that become the `validation` split. May be repeated.", ()
    )
    limit: int | None = option(whole(scaled=True), "Read only the first N training records.")
    format: str | None = option(
        choice("json", "csv", "parquet", "arrow", "text"), "The file format, where the name and content don't tell."
    )
    text_unit: str = option(choice("line", "paragraph", "file"), "What one document of a plain text file is.", "line")
    encoding: str | None = option(text("NAME"), "The encoding of text files that are not UTF-8 or UTF-16.")
    max_record_size: int | str = option(SIZE, "Refuse a record that is larger.", 256_000_000)
    on_bad_record: str = option(choice("error", "skip"), "Stop at a bad record, or count it and go on.", "error")
