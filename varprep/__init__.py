"""Tokenize, pack and repeat datasets offline into Arrow shards of uniform shape.

The names in `__all__` are the public interface. Each is imported when it is first used, which keeps the command quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from varprep.errors import UsageError, VarprepError
from varprep.version import __version__

if TYPE_CHECKING:
    from varprep.inspection.diff import diff
    from varprep.inspection.find import find
    from varprep.inspection.report import report
    from varprep.inspection.show import show
    from varprep.inspection.stats import stats
    from varprep.pipeline.api import (
        convert,
        decontaminate,
        dedup,
        export,
        filter,
        join,
        mix,
        pack,
        pad,
        repeat_epochs,
        sort,
        split,
        tokenize,
        truncate,
    )
    from varprep.pipeline.dataset import Dataset, open
    from varprep.plan.packing import assign_rows
    from varprep.recipes.caching import cache
    from varprep.recipes.run import run
    from varprep.verification import verify

# The modules of the names that are not in `api`.
_HOMES = {
    "Dataset": "pipeline.dataset",
    "assign_rows": "plan.packing",
    "cache": "recipes.caching",
    "diff": "inspection.diff",
    "find": "inspection.find",
    "open": "pipeline.dataset",
    "report": "inspection.report",
    "run": "recipes.run",
    "show": "inspection.show",
    "stats": "inspection.stats",
    "verify": "verification",
}

__all__ = [
    "Dataset",
    "UsageError",
    "VarprepError",
    "__version__",
    "assign_rows",
    "cache",
    "convert",
    "decontaminate",
    "dedup",
    "diff",
    "export",
    "filter",
    "find",
    "join",
    "mix",
    "open",
    "pack",
    "pad",
    "repeat_epochs",
    "report",
    "run",
    "show",
    "sort",
    "split",
    "stats",
    "tokenize",
    "truncate",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'varprep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"varprep.{_HOMES.get(name, 'pipeline.api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
