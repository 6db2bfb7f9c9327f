"""What a mixture's weights come to for each source, given the sources' sizes."""

from collections.abc import Sequence

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.manifest import Manifest, Portion
from varprep.model.pieces import Pieces
from varprep.plan.mixing import Amounts, Quotas

ONE_EXAMPLE = 2**20
"""An example's size where shares are of examples, so that its pieces can have whole fractions of it."""
_ROUNDING = 0.004


def sizes_of(pieces: Pieces, by: str) -> Ints:
    """What each piece counts towards its source's share."""
    if by != "examples":
        return pieces.length if by == "tokens" else pieces.trained
    if not large.total(lambda some: some.is_one_of_several, pieces):
        return np.broadcast_to(np.int32(ONE_EXAMPLE), len(pieces))
    example, counts = large.number_keys(pieces.source, pieces.example, pieces.copy)
    tokens = large.bincount(example, len(counts), pieces.length)
    return large.compute(lambda some, length: ONE_EXAMPLE * length.astype(int) // tokens[some], example, pieces.length)


def by_source(pieces: Pieces, values: Ints, sources: int) -> Amounts:
    """Each source's sum of a value that is given for each piece."""
    return large.bincount(pieces.source, sources, values).astype(float)


@frozen
class SourceSizes:
    """The size of one pass over each source."""

    size: Amounts
    """In the unit of the shares."""
    tokens: Amounts
    pieces: Amounts
    first_pass: Amounts
    """The size of what an earlier run left of its pass."""

    @classmethod
    def of(cls, pieces: Pieces, sizes: Ints, sources: int) -> "SourceSizes":
        size, tokens = by_source(pieces, sizes, sources), by_source(pieces, pieces.length, sources)
        return cls(size, tokens, large.bincount(pieces.source, sources).astype(float), size)

    def passes(self, amounts: Amounts) -> Amounts:
        return np.divide(amounts, self.size, out=np.zeros(len(amounts)), where=self.size > 0)

    def tokens_in(self, amounts: Amounts) -> float:
        """About how many tokens these amounts hold."""
        return float(self.passes(amounts) @ self.tokens)


def quotas_of(manifest: Manifest, sizes: SourceSizes) -> Quotas:
    """Without weights, the sources go by their size. So do those that all have their amounts in passes."""
    fixed, rates = np.zeros(len(sizes.size)), np.zeros(len(sizes.size))
    for portion in manifest.mixture.portions if manifest.mixture else ():
        if portion.passes:
            fixed += portion.passes * sizes.size[portion.members].sum() * _shares(portion, sizes.size)
        elif portion.weight:
            rates += portion.weight * _shares(portion, sizes.size)
    if not manifest.is_weighted:
        rates = sizes.size
    if not rates.any():
        fixed, rates = rates, fixed
    return Quotas(fixed, rates / rates.sum())


def _shares(portion: Portion, size: Amounts) -> Amounts:
    """How a portion is divided among the sources."""
    shares = np.zeros(len(size))
    if portion.parts and portion.parts[0].weight is not None:
        for part in portion.parts:
            shares += part.weight * _shares(part, size) if part.weight else 0
    else:
        shares[portion.members] = size[portion.members]
    if not shares.any():
        raise VarprepError(
            f"{portion.name} has nothing left that counts towards its share. Give it the weight 0, "
            "or check --by and the stages that cut or remove its examples."
        )
    return np.asarray(shares / shares.sum())


def left_out(portions: Sequence[Portion], sources: int) -> list[int]:
    """The sources that these portions give nothing."""

    def taking(portion: Portion) -> list[int]:
        if 0 in (portion.weight, portion.passes):
            return []
        return [source for part in portion.parts for source in taking(part)] + list(portion.sources)

    return sorted(set(range(sources)).difference(*map(taking, portions))) if portions else []


def length_for(tokens: float, quotas: Quotas, sizes: SourceSizes) -> float:
    """About how long the flexible part is of a blend of so many tokens."""
    if (fixed := sizes.tokens_in(quotas.fixed)) >= tokens:
        raise VarprepError(
            f"the sources whose amounts are in passes take {fixed:,.0f} tokens, and leave the others nothing of about "
            f"{tokens:,.0f}. Lower their passes, or ask for more."
        )
    return (tokens - fixed) / sizes.tokens_in(quotas.rates)


def epoch_amounts(manifest: Manifest, sizes: SourceSizes, is_incomplete: Sequence[bool], *, first: bool) -> Amounts:
    """What one epoch takes of each source. `is_incomplete` marks those of which a saved blend has left some out."""
    mixture, quotas = manifest.mixture, quotas_of(manifest, sizes)
    passes = sizes.first_pass if first else sizes.size
    if mixture is None or not mixture.portions:
        return passes
    takes = quotas.rates > 0
    if mixture.tokens:
        length = length_for(mixture.tokens, quotas, sizes)
    elif all(portion.passes or not portion.weight for portion in mixture.portions):
        length = sum((portion.passes or 0) * sizes.size[portion.members].sum() for portion in mixture.portions)
    else:
        length = float((passes[takes] / quotas.rates[takes]).max())
    # To go on would repeat what a saved blend has of such a source, while the rest of it waits elsewhere.
    limits = np.where(is_incomplete, sizes.size * [source.passes for source in manifest.sources], np.inf)
    slack = np.minimum(sizes.size / np.maximum(sizes.pieces, 1), _ROUNDING * length)
    length = min(length, float(((limits + slack)[takes] / quotas.rates[takes]).min()))
    return np.minimum(quotas.at(length), limits)
