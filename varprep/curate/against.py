"""The records of test sets, as the texts to look for."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from varprep.base import digests
from varprep.encode.records.field_values import key_for, listed
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import Source, find_inputs

_READING_REMEDY = re.compile(r"\. [^.]* --(?!against)[a-z]")
_SYSTEM_ROLES = ("system", "developer")


@dataclass
class Records:
    """The records of all the files, in order."""

    texts: list[list[str]] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    """The content hashes of the test files that were read."""


@contextlib.contextmanager
def _without_reading_flags() -> Iterator[None]:
    """The readers' remedies name flags that only `tokenize` has."""
    try:
        yield
    except VarprepError as error:
        if not (remedy := _READING_REMEDY.search(str(error))):
            raise
        cause = str(error)[: remedy.start()]
        raise type(error)(f"{cause}. Give --against the test set's own files, such as JSON Lines in UTF-8.") from None


@_without_reading_flags()
def find_test_sets(paths: Sequence[str]) -> list[Source]:
    return find_inputs(paths, ReadOptions()).train


@_without_reading_flags()
def read_test_sets(sources: Sequence[Source], columns: Sequence[str]) -> Records:
    """Each file needs one of `columns`, and each of `columns` a file. With none, all columns are read."""
    found, seen = Records(), dict[str, None]()
    for file, source in enumerate(sources):
        before, keys, first = 0, dict[str, None](), len(found.texts)
        for block in source.blocks():
            loaded = block.load()
            records = loaded.parse()
            for fault in records.bad:
                raise VarprepError(f"{source.name} {source.unit} {before + fault.line}: {fault.message}")
            for record in records.values:
                keys |= dict.fromkeys(record)
                chosen = [key for column in columns if (key := key_for(column, record))] if columns else record
                found.texts.append(_telling(list(_strings({key: record[key] for key in chosen}))))
            found.files += [file] * len(records.values)
            found.lines += (records.lines + before).tolist()
            found.digests.append(digests.of_values(file, loaded.digest, loaded.parsing))
            before += records.span
        if keys and columns and not any(key_for(column, keys) for column in columns):
            raise UsageError(f"--against-column {columns[0]}: {source.name} has no such column. It has {listed(keys)}.")
        if not any(found.texts[first:]):
            raise VarprepError(f"{source.name} has no text to look for. Check that it is the right file and column.")
        seen |= keys
    for column in columns:
        if not key_for(column, seen):
            raise UsageError(f"--against-column {column}: no test set has such a column. They have {listed(seen)}.")
    return found


def _strings(value: Any) -> Iterator[str]:
    """Every text in a value, but for a chat's system prompt, which training data may well share."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict) and value.get("role", value.get("from")) not in _SYSTEM_ROLES:
        for key, item in value.items():
            if key not in ("system", "role", "from") or len(value) == 1:
                yield from _strings(item)


def _telling(texts: list[str]) -> list[str]:
    """Without ids, labels and the like, which no training example would quote, unless there is nothing else."""
    texts = [text for text in texts if any(map(str.isalnum, text))]
    return [text for text in texts if not text.isascii() or len(text.split(maxsplit=1)) > 1] or texts
