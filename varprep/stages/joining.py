"""Several splits of examples as one."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import starts_of
from varprep.data.contents import Split
from varprep.data.ledger import Ledger
from varprep.data.manifest import Manifest
from varprep.data.pieces import TURNS, Pieces
from varprep.data.tokens import Tokens


def join(splits: Sequence[Split], manifest: Manifest) -> Split:
    """The splits end to end, with the columns that `manifest` says the whole has."""
    shifts = starts_of(np.array([split.tokens.end for split in splits]))
    tokens = Tokens(
        [segment for split in splits for segment in split.tokens.segments],
        manifest.channels,
        np.concatenate([split.tokens.bases + shift for split, shift in zip(splits, shifts, strict=True)]),
    )
    pieces = [
        split.pieces.replace(start=split.pieces.start + shift).with_extras(_extras(split.pieces, manifest))
        for split, shift in zip(splits, shifts, strict=True)
    ]
    return Split(Pieces.join(pieces), tokens, sum((split.ledger for split in splits), Ledger()))


def _extras(pieces: Pieces, manifest: Manifest) -> pa.Table | None:
    present = {} if pieces.extras is None else dict(zip(pieces.extras.column_names, pieces.extras.columns, strict=True))
    columns = {name: present[name] for name in manifest.kept_columns}
    if manifest.has_mask:
        no_turns = arrow.ragged(np.zeros(0, np.int32), np.zeros(len(pieces), np.int32))
        columns[TURNS] = present.get(TURNS, no_turns)
    return pa.Table.from_arrays(list(columns.values()), list(columns)) if columns else None
