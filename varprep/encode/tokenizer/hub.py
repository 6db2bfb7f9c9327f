"""A model's small files from the Hugging Face Hub. huggingface_hub does the requests, the retries and the cache."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from varprep.base.files import redact
from varprep.errors import VarprepError

_LISTING_TIMEOUT = 5


def fetch_model(
    name: str, revision: str | None, patterns: Sequence[str], meanwhile: Callable[[Path], object]
) -> tuple[Path | None, tuple[str, ...]]:
    """The folder in the cache with the model's files that match `patterns`, if it has any, and warnings.

    A cached copy counts if it has the first of `patterns`. `meanwhile` gets its folder while the Hub is being asked.
    """
    api = HfApi()
    try:
        cached = Path(api.snapshot_download(name, revision=revision, allow_patterns=patterns[0], local_files_only=True))
    except (OSError, ValueError):
        cached = None
    cached = cached if cached and (cached / patterns[0]).is_file() else None
    with ThreadPoolExecutor(8) as pool:
        asked = pool.submit(api.model_info, name, revision=revision, timeout=_LISTING_TIMEOUT)
        if cached:
            meanwhile(cached)
        if not asked.exception():
            listed = [file.rfilename for file in asked.result().siblings or ()]
            # Asking by commit needs no request for a cached file, but doesn't record which commit a branch names.
            revision = cached.name if cached and cached.name == asked.result().sha else revision
        elif cached:
            stale = f"{name}: can't reach the Hub, so the cached copy is used. It may be out of date."
            return cached, () if constants.HF_HUB_OFFLINE else (stale,)
        else:  # the Hub limits its listings more tightly than its downloads
            listed = [pattern.replace("*", "tool_use") for pattern in patterns]
        wanted = [file for file in listed if any(fnmatchcase(file, pattern) for pattern in patterns)]
        folders = list(pool.map(functools.partial(_download, api, name, revision), wanted))
    return next(filter(None, folders), None), ()


def _download(api: HfApi, name: str, revision: str | None, file: str) -> Path | None:
    """The folder that the file was put under, or None if the model has no such file."""
    try:
        return Path(api.hf_hub_download(name, file, revision=revision)).parents[file.count("/")]
    except Exception as error:  # the library lets the errors of its HTTP client through
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise VarprepError(redact(f"{name}: {_explain(error, revision)}")) from error


def _explain(error: Exception, revision: str | None) -> str:
    if constants.HF_HUB_OFFLINE:
        return "not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
    if isinstance(error, errors.GatedRepoError):
        return "this model is gated. Accept its terms on the Hub, then log in with `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the Hub has no revision {revision!r} of this model. Check --revision."
    responses = (getattr(one, "response", None) for one in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses):
        return "no such file, folder or model on the Hub. Check the name; a private model needs `hf auth login`."
    cause = " ".join(str(error.__cause__ or error).split())[:200]
    return f"the download failed ({cause}), and no copy is cached. Run again, or give a folder."
