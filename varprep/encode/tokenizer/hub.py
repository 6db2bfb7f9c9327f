"""A model's small files from the Hugging Face Hub, through its cache.

Importing huggingface_hub and asking about each file takes longer than tokenizing a small dataset. So one plain request
learns the commit and its file names, and the library is imported only when the cache lacks some of them.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import glob
from pathlib import Path

from varprep.base.files import redact
from varprep.errors import VarprepError

Files = dict[str, bytes]

_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TIMEOUT = 5
_YES = ("1", "ON", "YES", "TRUE")


@dataclass(frozen=True)
class Fetched:
    files: Files
    warnings: tuple[str, ...] = ()
    """That a cached copy could not be checked against the Hub."""


class _UnreachableError(Exception):
    """The Hub gave no answer about the model, neither yes nor no."""


def is_model_name(name: str) -> bool:
    return _MODEL_NAME.fullmatch(name) is not None


def read_folder(folder: Path, patterns: Sequence[str]) -> Files:
    names = sorted(name for pattern in patterns for name in glob(pattern, root_dir=folder))
    return {Path(name).as_posix(): (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def fetch_model(
    name: str, revision: str, patterns: Sequence[str], meanwhile: Callable[[Files], object] | None = None
) -> Fetched:
    """The model's files that match `patterns`. `meanwhile` is given the cached copy while the Hub is being asked."""
    cached = _snapshot(name, _cached_commit(name, revision), patterns)
    if (os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")).upper() in _YES:
        if not cached:
            raise VarprepError(f"{name}: not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder.")
        return Fetched(cached)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(_ask, name, revision)
        if cached and meanwhile:
            meanwhile(cached)
    try:
        commit, listed = asked.result()
    except _UnreachableError as error:
        cause = redact(f"can't reach {_endpoint()} ({error})")
        if not cached:
            raise VarprepError(f"{name}: {cause}, and no copy is cached. Go online, or give a folder.") from None
        return Fetched(cached, (f"{name}: {cause}, so the cached copy is used. It may be out of date.",))
    if not commit:
        return Fetched(_download(name, revision, [pattern for pattern in patterns if "*" not in pattern]))
    wanted = sorted(file for file in listed if any(fnmatchcase(file, pattern) for pattern in patterns))
    current = _snapshot(name, commit, patterns)
    return Fetched(current if current.keys() >= set(wanted) else _download(name, revision, wanted))


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _setting(default: str | Path, *variables: str) -> Path:
    value = next(filter(None, map(os.environ.get, variables)), default)
    return Path(os.path.expandvars(os.path.expanduser(value)))


def _home() -> Path:
    return _setting(_setting("~/.cache", "XDG_CACHE_HOME") / "huggingface", "HF_HOME")


def _cache() -> Path:
    return _setting(_home() / "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def _repository(name: str) -> Path:
    return _cache() / f"models--{name.replace('/', '--')}"


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cached_commit(name: str, revision: str) -> str:
    return _text_of(_repository(name) / "refs" / revision) or revision


def _snapshot(name: str, commit: str, patterns: Sequence[str]) -> Files:
    return read_folder(_repository(name) / "snapshots" / commit, patterns)


def _ask(name: str, revision: str) -> tuple[str, list[str]]:
    """The commit that `revision` names now, and its files. No commit if the Hub answers but won't tell."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.parse import quote
    from urllib.request import Request, urlopen

    token = os.environ.get("HF_TOKEN", "").strip() or _text_of(_setting(_home() / "token", "HF_TOKEN_PATH"))
    try:
        request = Request(f"{_endpoint()}/api/models/{quote(name)}/revision/{quote(revision, safe='')}")
        if token.isprintable() and token and os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() not in _YES:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urlopen(request, timeout=_TIMEOUT) as response:
            model = json.load(response)
        return str(model["sha"]), [file["rfilename"] for file in model["siblings"]]
    except HTTPError as error:
        error.close()
        if error.code == 429 or error.code >= 500:
            raise _UnreachableError(f"HTTP {error.code}") from None
        return "", []
    except (OSError, HTTPException) as error:
        raise _UnreachableError(getattr(error, "reason", error)) from None
    except (ValueError, LookupError, TypeError):
        raise _UnreachableError("what answered is not a model hub") from None


def _download(name: str, revision: str, names: Sequence[str]) -> Files:
    import logging

    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    def download(file: str) -> bytes | None:
        try:
            path = hf_hub_download(name, file, revision=revision, cache_dir=_cache(), endpoint=_endpoint())
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            return None
        return Path(path).read_bytes()

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    hides_bars = not are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    logger.setLevel(logging.ERROR)
    if hides_bars:
        disable_progress_bars()
    try:
        with ThreadPoolExecutor(8) as pool:
            found = dict(zip(names, pool.map(download, names), strict=True))
    except Exception as error:  # the library lets the errors of its HTTP client through
        raise VarprepError(redact(f"{name}: {_explain(error, revision)}")) from error
    finally:
        logger.setLevel(level)
        if hides_bars:
            enable_progress_bars()
    return {file: content for file, content in found.items() if content is not None}


def _explain(error: Exception, revision: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "this model is gated. Accept its terms on the Hub, then log in with `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the Hub has no revision {revision!r} of this model. Check --revision."
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses):
        return "no such file, folder or model on the Hub. Check the name; a private model needs `hf auth login`."
    return f"the download failed ({' '.join(str(error).split())[:200]}). Run again, or give a folder."
