"""What `pack --share-prefixes` would give at a width. It depends on the tokens, so large data is judged by a sample."""

import dataclasses
import math
from typing import Any

import numpy as np

from varprep.base.arrays import span_indexes, starts_of, total
from varprep.inspection.opened import Opened
from varprep.model import row_costs
from varprep.model.contents import Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import LENGTH, TRAIN, Manifest, RowShape
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens, scaled_down
from varprep.transforms import overflow, packing

_SAMPLE_TOKENS, _SAMPLE_EXAMPLES = 2**22, 2**14
_STRETCHES = 8
"""A sample is a few long stretches of examples, since those of one chat stand together."""


def can_share(manifest: Manifest) -> bool:
    return manifest.has_mask and not (manifest.example_kind.why_not_packed or manifest.images)


class SharingForecast:
    def __init__(self, opened: Opened) -> None:
        self._manifest, facts = opened.manifest, opened.manifest.splits[TRAIN]
        channels = self._manifest.channels
        wanted = min(scaled_down(_SAMPLE_TOKENS, channels) * facts.rows // facts.tokens, _SAMPLE_EXAMPLES)
        rows = np.arange(min(wanted, facts.rows))
        if wanted < facts.rows:
            firsts = np.arange(_STRETCHES) * facts.rows // _STRETCHES
            rows = np.unique(span_indexes(firsts, np.full(_STRETCHES, max(wanted // _STRETCHES, 1))))
        batches = [batch for _, batch in opened.store.tokens(TRAIN, rows)]
        tokens = Tokens([batch.tokens for batch in batches], channels)
        pieces = Pieces.join(
            batch.pieces.with_extras(None).gathered_at(base + starts_of(batch.pieces.length))
            for base, batch in zip(tokens.bases, batches, strict=True)
        )
        self._sample, self._scale = Split(pieces, tokens, Ledger()), facts.tokens / total(pieces.length)

    def at(self, width: int, rule: str | None) -> dict[str, Any]:
        """With this `--overflow`."""
        strategy = "ordered" if self._manifest.sort and self._manifest.sort.by != LENGTH else "best"
        shape = RowShape("hf", width, width, strategy, share_prefixes=True)
        manifest, is_exact = dataclasses.replace(self._manifest, mixture=None).with_rows(shape), self._scale == 1
        limit = overflow.Limit(width, rule, f"a width of {width}", "split")
        pieces = overflow.fit_some(self._sample.pieces, self._sample, limit, manifest)[0]
        if not len(pieces):
            return {"rows": 0, "fill": None, "saved_share": 0.0, "trained_share": 0.0, "exact": is_exact}
        rows = packing.arrange_in_rows(self._sample.replace(pieces=pieces), manifest, 0, TRAIN)[0]
        filled = rows.row_sums(row_costs.filled_cells(rows.pieces, manifest))
        # The whole has one row that is partly empty, not one for each sample's worth of it.
        count = len(rows) if is_exact else math.ceil(self._scale * (len(rows) - 1 + filled.min() / width))
        return {
            "rows": count,
            "fill": self._scale * total(filled) / (count * width),
            "saved_share": 1 - total(filled) / total(pieces.sequence_tokens),
            "trained_share": total(pieces.trained) / total(self._sample.pieces.trained),
            "exact": is_exact,
        }
