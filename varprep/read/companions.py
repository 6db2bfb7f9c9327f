"""Files that belong to a data file and are found by its name: its index and its loss mask."""

import posixpath
import re
from collections.abc import Callable, Collection, Sequence

from varprep.base import files
from varprep.errors import VarprepError

MEGATRON_INDEX, DATATROVE_INDEX, OLMO_INDEX = ".idx", ".ds.index", ".csv.gz"
MDS_INDEX = "index.json"
_TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")

# Each rule is a pattern of a file's name, and what takes its place in the name of the file beside it.
_Rules = Sequence[tuple[str, str]]
_INDEXES = ((r"\.bin$", MEGATRON_INDEX), (r"\.ds$", DATATROVE_INDEX), (r"\.npy$", OLMO_INDEX))
_MASKS = (
    (r"\.ds$", ".ds.loss"),  # datatrove
    (r"(?<![^/])data(-[^/]*\.npy)$", r"mask\1"),  # varprep's export for OLMo
    (r"token_ids(_part_\d+\.npy)$", r"labels_mask\1"),  # Open Instruct
    (r"input_ids(\.npy)$", r"label_mask\1"),  # the first OLMo
)
_METADATA = ((r"$", ".metadata"),)
_MEGATRON_DATA = ((r"\.idx$", ".bin"),)


def exists(path: str) -> bool:
    return files.size(path) is not None


def has_token_suffix(path: str) -> bool:
    return path.lower().endswith(_TOKEN_SUFFIXES)


def is_megatron_index(path: str) -> bool:
    return path.lower().endswith(MEGATRON_INDEX)


def _beside(path: str, rules: _Rules, is_there: Callable[[str], bool]) -> str | None:
    """The first file that a rule names, in lower or in upper case."""
    names = (
        re.sub(pattern, spelling, path, flags=re.IGNORECASE)
        for pattern, replacement in rules
        if re.search(pattern, path, re.IGNORECASE)
        for spelling in (replacement, replacement.upper())
    )
    return next(filter(is_there, names), None)


def index_of(path: str, is_there: Callable[[str], bool] = exists) -> str | None:
    """The file that says where the documents of a file of tokens lie."""
    return _beside(path, _INDEXES, is_there) if has_token_suffix(path) else None


def mask_of(path: str, is_there: Callable[[str], bool] = exists) -> str | None:
    """The file that says, with a byte for each token, whether it is trained."""
    return _beside(path, _MASKS, is_there)


def data_file_of(path: str) -> str:
    """Megatron's datasets also go by the name of their index. The file may be missing."""
    if not is_megatron_index(path):
        return path
    return _beside(path, _MEGATRON_DATA, exists) or path[: -len(MEGATRON_INDEX)] + ".bin"


def mds_index_of(path: str) -> str:
    return path[: path.rfind("/") + 1] + MDS_INDEX


def companions_of(path: str, is_there: Callable[[str], bool] = exists) -> list[str]:
    if _MDS_SHARD.search(path):
        return list(filter(is_there, [mds_index_of(path)]))
    if not has_token_suffix(path):
        return []
    return [found for rules in (_INDEXES, _MASKS, _METADATA) if (found := _beside(path, rules, is_there))]


def require_alike(paths: Collection[str], find: Callable[[str], str | None], what: str) -> None:
    """Of the token files in a folder, all have a companion or none does. Otherwise one was lost in a copy."""
    first_seen: dict[tuple[str, str], dict[bool, str]] = {}
    for path in paths:
        if has_token_suffix(path):
            seen = first_seen.setdefault((posixpath.dirname(path), posixpath.splitext(path)[1].lower()), {})
            seen.setdefault(find(path) is not None, path)
            if len(seen) == 2:
                raise VarprepError(
                    f"{files.redact(seen[False])} has no {what}, though {posixpath.basename(files.redact(seen[True]))} "
                    f"beside it has one. Download or copy its {what} again, or name only files that are alike."
                )


def companions_among(paths: Collection[str]) -> set[str]:
    """Those of these files that belong to another of them."""
    listed = set(paths)
    return {companion for path in listed for companion in companions_of(path, listed.__contains__)}
