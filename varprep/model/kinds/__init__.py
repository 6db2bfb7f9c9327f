"""The kinds of example. A new one is a subclass of `ExampleKind` in a module here, and a line in `KINDS`."""

import functools
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from varprep.model.kinds.base import ExampleKind

# By name, since reading a manifest must not import NumPy.
KINDS = {
    "text": "text:Text",
    "supervised": "supervised:Supervised",
    "tokenized": "supervised:Tokenized",
    "pairs": "preference:Pairs",
    "unpaired": "preference:Unpaired",
}


@functools.cache
def kind_named(name: str) -> "ExampleKind":
    kind: ExampleKind = pkgutil.resolve_name(f"{__name__}.{KINDS[name]}")()
    return kind
