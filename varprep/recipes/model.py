"""A small stand-in for a dataset of any size. `--dry-run` runs the real stages on it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from varprep.base.arrays import total
from varprep.base.seeds import generator
from varprep.data.contents import Contents
from varprep.data.ledger import Count, Ledger
from varprep.data.manifest import TRAIN
from varprep.data.tokens import bytes_per_token
from varprep.errors import VarprepError
from varprep.formats.describe import source_tokens
from varprep.options.stages import MixOptions
from varprep.runtime.resources import Resources
from varprep.stages import driver

MOST_EXAMPLES = 200_000
MOST_TOKENS = 200_000_000
_FEWEST_EXAMPLES = 1000


@dataclass(frozen=True)
class Model:
    contents: Contents
    scale: float = 1
    """The dataset is this many times as large as `contents`."""
    is_exact: bool = True
    """`contents` is the dataset itself."""

    @property
    def examples(self) -> float:
        return len(self.contents.train.pieces) * self.scale

    @property
    def tokens(self) -> float:
        return total(self.contents.train.pieces.length) * self.scale

    def size(self, by: str) -> float:
        """What it counts towards its share of a blend."""
        trained = total(self.contents.train.pieces.trained) * self.scale
        return {"tokens": self.tokens, "trained-tokens": trained, "examples": self.examples}[by]

    def source_bytes(self) -> dict[str, float]:
        """What the tokens of each source take in token files, by its name."""
        manifest, train = self.contents.manifest, self.contents.train
        tokens = source_tokens(train, len(manifest.sources)) * self.scale * bytes_per_token(manifest.channels)
        return {s.name: size / s.passes for s, size in zip(manifest.sources, tokens.tolist(), strict=True) if s.passes}


def is_small(examples: float, tokens: float) -> bool:
    """Whether the real stages are quick enough on data of this size."""
    return examples <= 10 * MOST_EXAMPLES and tokens <= MOST_TOKENS


def enlarged(model: Model) -> Model:
    """A sample with its examples repeated, since a few rows' worth would pack worse than the whole."""
    if model.is_exact or model.contents.manifest.rows:
        return model
    contents = _resized(model, 1, _scale_for(model.examples, model.tokens))
    return Model(contents, model.tokens / total(contents.train.pieces.length), False)


def blended(models: Sequence[Model], options: MixOptions, resources: Resources) -> Model:
    """Each input's passes follow from the sizes and the weights, so a blend of any length costs the same."""
    for model in models:
        driver.check(model.contents.manifest, options)
    passes = _passes(models, options)
    examples = sum(count * model.examples for count, model in zip(passes, models, strict=True))
    tokens = sum(count * model.tokens for count, model in zip(passes, models, strict=True))
    if all(model.is_exact for model in models) and is_small(examples, tokens):
        return Model(driver.apply([model.contents for model in models], options, resources))
    scale = _scale_for(examples, tokens)
    parts = [_resized(model, count, scale) for count, model in zip(passes, models, strict=True)]
    contents = driver.apply(parts, MixOptions(), resources)
    return Model(contents, tokens / total(contents.train.pieces.length), False)


def _passes(models: Sequence[Model], options: MixOptions) -> list[float]:
    if not options.weights:
        return [1] * len(models)
    sizes = [model.size(options.by) for model in models]
    if 0 in sizes:
        raise VarprepError(
            f"input {sizes.index(0) + 1} has nothing that counts towards its share. Leave it out, or change --by."
        )
    rates = [weight / size for weight, size in zip([float(w) for w in options.weights], sizes, strict=True)]
    if not options.tokens:
        return [rate / min(rates) for rate in rates]
    time = int(options.tokens) / sum(rate * model.tokens for rate, model in zip(rates, models, strict=True))
    return [rate * time for rate in rates]


def _scale_for(examples: float, tokens: float) -> float:
    return max(1, examples / MOST_EXAMPLES, min(tokens / MOST_TOKENS, examples / _FEWEST_EXAMPLES))


def _resized(model: Model, passes: float, scale: float) -> Contents:
    """So many passes over a dataset, `scale` times smaller. Its examples all count as different ones."""
    contents, random = model.contents, generator(0, "estimate")
    train, count = contents.train, max(1, round(model.examples * passes / scale))
    # Taken at even steps along the lengths, few examples have the lengths of many.
    chosen = np.argsort(train.pieces.length, kind="stable")[((np.arange(count) + 0.5) * len(train) / count).astype(int)]
    pieces = train.pieces.take(np.sort(chosen) if contents.manifest.sort else random.permutation(chosen))
    pieces = pieces.replace(example=np.arange(count), sibling=0, hash=random.integers(0, 2**63, count))
    distinct = min(1, (1 - train.ledger.copied.tokens / max(train.ledger.kept.tokens, 1)) / passes)
    read = Count(math.ceil(count * distinct), math.ceil(total(pieces.length) * distinct))
    resized = train.replace(pieces=pieces, ledger=Ledger(read=read, copied=pieces.count() - read))
    sources = (
        dataclasses.replace(s, passes=s.passes * passes, epochs=s.epochs * passes) for s in contents.manifest.sources
    )
    return contents.replace(splits={TRAIN: resized}).declaring(sources=tuple(sources))
