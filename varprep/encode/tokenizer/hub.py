"""A model's small files from the Hugging Face Hub. huggingface_hub does the requests, the retries and the cache."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from varprep.base.files import redact
from varprep.errors import VarprepError


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_model(name: str, revision: str | None, patterns: Sequence[str], meanwhile: Callable[[Path], object]) -> Path:
    """The folder in the cache with the model's files that match `patterns`.

    If a copy of the first of `patterns` is cached, `meanwhile` gets its folder while the Hub is being asked.
    """
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(_newest_copy, name, revision, list(patterns))
        with contextlib.suppress(OSError, ValueError):
            if isinstance(cached := try_to_load_from_cache(name, patterns[0], revision=revision), str):
                meanwhile(Path(cached).parent)
        try:
            return asked.result()
        except Exception as error:  # the library lets the errors of its HTTP client through
            raise VarprepError(redact(f"{name}: {_explain(error, revision)}")) from error


def _newest_copy(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The Hub's files, or the cached ones if it doesn't answer.

    `snapshot_download` waits for the Hub with no timeout, so it goes online only once the Hub has answered.
    """
    snapshot = functools.partial(snapshot_download, name, revision=revision, allow_patterns=patterns, tqdm_class=_NoBar)
    if constants.HF_HUB_OFFLINE:
        return Path(str(snapshot(local_files_only=True)))
    cached = None
    with contextlib.suppress(OSError):
        cached = Path(str(snapshot(local_files_only=True)))
    try:
        model = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if cached is None or isinstance(error, errors.RevisionNotFoundError):
            raise
        return cached
    listed = (file.rfilename for file in model.siblings or ())
    wanted = (file for file in listed if any(fnmatch(file, pattern) for pattern in patterns))
    if cached and cached.name == model.sha and all((cached / file).is_file() for file in wanted):
        return cached
    return Path(str(snapshot()))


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
