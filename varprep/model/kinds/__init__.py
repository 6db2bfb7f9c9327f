"""The kinds of example. A new one is a subclass of `ExampleKind` in a module here, and a line in `KINDS`."""

import functools
import pkgutil
from typing import TYPE_CHECKING

from varprep.options.encoding import KINDS

if TYPE_CHECKING:  # reading a manifest must not import NumPy
    from varprep.model.kinds.example_kind import ExampleKind

__all__ = ["KINDS", "kind_named"]


@functools.cache
def kind_named(name: str) -> "ExampleKind":
    kind: ExampleKind = pkgutil.resolve_name(f"{__name__}.{KINDS[name]}")()
    return kind
