"""The interface of a target: the columns that one trainer reads, and how pieces become them."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from varprep.model.contents import Batch, PlacedPieces
from varprep.model.manifest import Manifest
from varprep.model.tokens import TokenArrays

Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class Rendering:
    """One way to store pieces as columns, and the way back."""

    render: Callable[[Batch, Manifest], Columns]
    """Columns in new arrays, whose bytes depend only on the batch and the manifest."""
    invert: Callable[[pa.RecordBatch, PlacedPieces], TokenArrays]
    """The pieces' tokens, end to end. The mask may be None where every token is trained."""
    token_columns: int
    """How many int32 values one cell of a row becomes. It sizes the shards."""
    pads: bool = True


@dataclass(frozen=True)
class Target:
    """The columns that one trainer reads."""

    rendering: Callable[[Manifest], Rendering]
    """Raises `UsageError`, naming what works, for rows that this trainer would misread."""
    settings: Callable[[Manifest], list[str]]
    """How to give this dataset to the trainer, in lines for the summary and the card."""
    trains_on_padding: bool = False
    """Its rows are packed by `concat`, and a last row that isn't full is dropped."""
    carries_columns: bool = False
    """`varprep.integrations` can hand its trainer the columns of `carried`."""
