"""Which files of a folder are data."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass

from varprep.base import files
from varprep.options.reading import ReadOptions
from varprep.read import compression, encodings, formats
from varprep.read.opening import reading

_METADATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json|dataset_dict\.json"
    r"|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_BINARY_SUFFIX = re.compile(r"\.(png|jpe?g|gif|webp|ico|pdf|zip|whl|tar|tgz|xlsx|docx|pyc|so|bin|npy|pt|wav|mp[34])")


@dataclass(frozen=True)
class Chosen:
    names: list[str]
    are_documents: bool
    """They are loose text files, to be read as text whatever their suffix, and their names say nothing of splits."""
    notes: list[str]


def choose_files(folder: str, shown: str, names: Collection[str], options: ReadOptions) -> Chosen:
    """The data among `names`, which lie below `folder`. A note names what is left out."""
    candidates = [name for name in names if not is_metadata(name)]
    records = [name for name in candidates if formats.named_by(name) not in (None, "text")]
    as_documents = options.format == "text" or (options.format is None and options.text_unit == "file")
    if records and not (as_documents and (options.format or len(records) < len(candidates))):
        data = [name for name in candidates if formats.named_by(name) or _is_shard(name)]
        are_documents = False
    else:
        data = [name for name in candidates if formats.named_by(name) or not _is_binary(files.join(folder, name))]
        are_documents = as_documents
    notes = left_out_note(shown, sorted(set(candidates) - set(data)) + sorted(set(names) - set(candidates)))
    if are_documents and records and not options.format:
        notes.append(f"{shown}: read {some(records)} as plain text, because of --text-unit file.")
    return Chosen(data, are_documents, notes)


def is_metadata(path: str) -> bool:
    return _METADATA.fullmatch(posixpath.basename(path)) is not None


def left_out_note(shown: str, names: list[str]) -> list[str]:
    return [f"{shown}: left out {some(names)} as not data. Name a file to read it."] if names else []


def some(names: list[str]) -> str:
    """A few of the names, and how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _is_shard(name: str) -> bool:
    """A compressed file with no other suffix, such as `part-0001.gz`."""
    return name.lower().endswith(compression.SUFFIXES) and not formats.suffix_of(name)


def _is_binary(path: str) -> bool:
    if _BINARY_SUFFIX.fullmatch(formats.suffix_of(path)):
        return True
    if files.is_url(path):  # a request for each file would cost more than reading them
        return False
    with reading(path, path):
        head = files.read(path, 0, 1024)
    return encodings.is_binary(head) and not compression.codec_of(head) and not formats.marked_by(head)
