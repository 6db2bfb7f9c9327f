"""Imports the data readers of the trainers in requirements/readers.txt, whose dependencies are not installed."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

FOLDER = Path(sys.prefix, "readers")

_UNUSED = (
    *("google.api_core", "google.auth", "google.cloud"),  # cached_path's cloud clients
    *("brotli", "snappy", "zstd", "streaming.multimodal", "streaming.text", "streaming.vision"),
    *("megatron.bridge.training", "megatron.bridge.utils.common_utils"),  # ranks and logging
)
"""Imported by a reader, and never called for local, uncompressed tokens."""
_NOT_INITIALIZED = ("megatron.bridge", "megatron.bridge.data", "megatron.bridge.data.builders")
"""Packages whose `__init__` imports every model."""


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name in _NOT_INITIALIZED or any(f"{name}.".startswith(f"{unused}.") for unused in _UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        if module.__name__ in _NOT_INITIALIZED:
            module.__path__ = [str(FOLDER.joinpath(*module.__name__.split(".")))]
        else:
            module.__getattr__ = _stand_in


def _stand_in(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


@contextlib.contextmanager
def importable():
    """Import the readers within this. Afterwards no other library finds a stand-in, and takes it to be installed."""
    assert FOLDER.exists(), f"{FOLDER} is missing. Run tests/trainers/run."
    sys.path.append(str(FOLDER))
    sys.meta_path.insert(0, finder := _StandIns())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in ("brotli", "snappy", "zstd"):
            sys.modules.pop(name, None)
