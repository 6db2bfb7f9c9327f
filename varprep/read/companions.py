"""Files that belong to a data file and are found by its name: its index and its loss mask."""

import posixpath
import re
from collections.abc import Callable, Collection

from varprep.base import files
from varprep.errors import VarprepError

MEGATRON_INDEX, DATATROVE_INDEX, OLMO_INDEX = ".idx", ".ds.index", ".csv.gz"
MDS_INDEX = "index.json"
TOKEN_SUFFIXES = (".bin", ".npy", ".ds")

_INDEXES = {".bin": MEGATRON_INDEX, ".ds": DATATROVE_INDEX, ".npy": OLMO_INDEX}
_MASKS = (
    (r"\.ds$", ".ds.loss"),  # datatrove
    (r"(?<![^/])data(-[^/]*\.npy)$", r"mask\1"),  # varprep's export for OLMo
    (r"token_ids(_part_\d+\.npy)$", r"labels_mask\1"),  # Open Instruct
    (r"input_ids\.npy$", "label_mask.npy"),  # the first OLMo
)


def exists(path: str) -> bool:
    return files.size(path) is not None


def index_of(path: str, is_there: Callable[[str], bool] = exists) -> str | None:
    """The file that says where the documents of a file of tokens lie."""
    beside = (path.removesuffix(suffix) + index for suffix, index in _INDEXES.items() if path.endswith(suffix))
    return next(filter(is_there, beside), None)


def mask_of(path: str, is_there: Callable[[str], bool] = exists) -> str | None:
    """The file that says, with a byte for each token, whether it is trained."""
    beside = (re.sub(pattern, mask, path) for pattern, mask in _MASKS if re.search(pattern, path))
    return next(filter(is_there, beside), None)


def data_file_of(path: str) -> str:
    """Megatron's datasets also go by the name of their index."""
    return path.removesuffix(MEGATRON_INDEX) + ".bin" if path.endswith(MEGATRON_INDEX) else path


def mds_index_of(path: str) -> str:
    return path[: path.rfind("/") + 1] + MDS_INDEX


def companions_of(path: str, is_there: Callable[[str], bool] = exists) -> list[str]:
    if re.search(r"\.mds(\.\w+)?$", path):
        found = [mds_index_of(path)]
    elif path.endswith(TOKEN_SUFFIXES):
        found = list(filter(None, [index_of(path, is_there), mask_of(path, is_there), f"{path}.metadata"]))
    else:
        return []
    return list(filter(is_there, found))


def require_alike(paths: Collection[str], find: Callable[[str], str | None], what: str) -> None:
    """Of the token files in a folder, all have a companion or none does. Otherwise one was lost in a copy."""
    first_seen: dict[tuple[str, str], dict[bool, str]] = {}
    for path in paths:
        if path.endswith(TOKEN_SUFFIXES):
            seen = first_seen.setdefault((posixpath.dirname(path), posixpath.splitext(path)[1]), {})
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
