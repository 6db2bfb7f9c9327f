"""The cache of tokenized blocks. Its files are named by their content's digest, so none can be stale."""

import contextlib
import os
from typing import Any

from varprep.base import files
from varprep.options.declare import PathLike
from varprep.options.run import CacheOptions


def cache_home(chosen: PathLike | None) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "varprep")
    home = os.fspath(chosen or os.environ.get("VARPREP_CACHE") or default)
    return home if files.is_url(home) else os.path.abspath(os.path.expanduser(home))


def blocks_folder(chosen: PathLike | None) -> str:
    """All that varprep caches is in here, so clearing never touches what else the user keeps in the cache's folder."""
    return files.join(cache_home(chosen), "tokenized-blocks")


def cache(*, clear: bool = False, cache_dir: PathLike | None = None) -> dict[str, Any]:
    """The cache's `path`, and the `blocks` and `bytes` that it holds. With `clear`, those are then deleted."""
    options = CacheOptions(clear=clear, cache_dir=cache_dir)
    folder, names = blocks_folder(options.cache_dir), []
    with contextlib.suppress(FileNotFoundError):
        names = files.list_files(folder)
    held = {
        "path": files.redact(cache_home(options.cache_dir)),
        "blocks": sum(name.endswith(".json") for name in names),
        "bytes": sum(files.size(files.join(folder, name)) or 0 for name in names),
    }
    if options.clear:
        files.remove(folder)
    return held
