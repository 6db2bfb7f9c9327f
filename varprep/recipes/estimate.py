"""`--dry-run`: the real stages on a small model of the data, scaled up.

Blocks from all over each input are tokenized, and their examples repeated until every input stands to its model in
one ratio. An input that is small is read whole, and if all are, the figures are exact.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from varprep.base.arrays import total
from varprep.base.seeds import generator
from varprep.data.contents import Contents
from varprep.data.ledger import HARMLESS, Ledger
from varprep.data.manifest import TRAIN
from varprep.formats.load import load
from varprep.formats.save import stored_size
from varprep.options.curating import CuratingOptions, DecontaminateOptions, DedupOptions
from varprep.options.stages import MixOptions, RepeatEpochsOptions, SplitOptions, StageOptions
from varprep.read import Block, Inputs
from varprep.recipes.build import named, through
from varprep.recipes.recipe import Input, Recipe
from varprep.runtime.resources import Resources
from varprep.stages import driver
from varprep.stages.tokenize import tokenize

SAMPLE_BYTES = 24_000_000
MODEL_EXAMPLES = 500_000
_POINTS = 12
_FIRST_RECORDS = 20_000


def estimate(recipe: Recipe, found: Sequence[Inputs | None], resources: Resources) -> dict[str, Any]:
    samples = [_sample(entry, inputs, resources) for entry, inputs in zip(recipe.inputs, found, strict=True)]
    is_exact = all(scale == 1 for _, scale in samples)
    ratio = 1.0 if is_exact else max(1.0, sum(len(sample.train) * scale for sample, scale in samples) / MODEL_EXAMPLES)
    parts = [
        through(_resized(named(sample, entry), scale / ratio), _modelled(entry.stages, ratio, is_exact), resources)
        for entry, (sample, scale) in zip(recipe.inputs, samples, strict=True)
    ]
    contents = driver.apply(parts, _scaled(recipe.mix, ratio), resources) if recipe.mix else parts[0]
    stages = _modelled(recipe.stages, ratio, is_exact)
    last = stages.pop() if not is_exact and stages and isinstance(stages[-1], RepeatEpochsOptions) else None
    contents = through(contents, stages, resources)

    train, run = contents.train, contents.manifest.run
    steps, epochs, times = run and run.steps, run and run.epochs, ratio
    if isinstance(last, RepeatEpochsOptions):
        driver.check(contents.manifest, last)
        steps, rows = _run(last, len(train) * ratio, total(train.pieces.length) * ratio)
        times = rows / len(train)
        epochs = times / ratio
    return {
        "exact": is_exact,
        "examples": round((train.ledger.kept.examples - train.ledger.extra_pieces) * ratio),
        "tokens": round(train.ledger.stored.tokens * times),
        "rows": round(len(train) * times) if contents.manifest.rows else None,
        "steps": steps,
        "epochs": epochs,
        "bytes": round(stored_size(contents, recipe.job.layout, times / ratio) * ratio)
        + sum(map(len, contents.attachments.values())),
        "cache_bytes": round(sum(sample.train.tokens.bytes_in_files * scale for sample, scale in samples)),
        "bad_records": sum(
            count
            for sample, _ in samples
            for reason, count in sample.train.ledger.skipped.items()
            if reason not in HARMLESS
        ),
    }


def _run(options: RepeatEpochsOptions, rows: float, tokens: float) -> tuple[int, int]:
    """The steps and rows of a run over an epoch of this size."""
    step = options.batch_size * options.world_size * options.grad_accum
    epochs = options.epochs or int(options.tokens or 0) / tokens
    steps = int(options.steps or math.ceil(epochs * rows / step))
    return steps, steps * step


def _sample(entry: Input, inputs: Inputs | None, resources: Resources) -> tuple[Contents, float]:
    """Some of an input's examples, and how many times as many it has."""
    if entry.tokenize is None or inputs is None:
        return load(entry.paths[0], resources), 1
    options, size = entry.tokenize, sum(source.size or 0 for source in inputs.train)
    is_known = all(source.size is not None for source in inputs.train)
    if not is_known or size <= SAMPLE_BYTES or (options.limit and options.limit <= _FIRST_RECORDS):
        return tokenize(inputs, options, resources), 1
    chosen = list(_spread_blocks(inputs, size))
    # Lines can't be counted across the blocks that are passed over, so a bad record is counted and not named.
    options = dataclasses.replace(options, on_bad_record="skip")
    sample = tokenize(dataclasses.replace(inputs, named=()), options, resources, blocks=iter(chosen))
    scale = size / max(1, sum(block.size for _, block in chosen))
    return sample, min(scale, (options.limit or math.inf) / sample.train.ledger.records)


def _spread_blocks(inputs: Inputs, size: int) -> Iterator[tuple[int, Block]]:
    ends = np.cumsum([source.size for source in inputs.train])
    hits = np.bincount(np.searchsorted(ends, (np.arange(_POINTS) + 0.5) * size / _POINTS), minlength=len(ends))
    for file in np.flatnonzero(hits).tolist():
        source, count = inputs.train[file], int(hits[file])
        blocks = list(source.blocks() if source.splittable else itertools.islice(source.blocks(), count))
        for index in sorted({int((point + 0.5) * len(blocks) / count) for point in range(count)} if blocks else ()):
            yield file, blocks[index]


def _resized(contents: Contents, factor: float) -> Contents:
    """With `factor` times as many training examples, all counted as different ones."""
    if factor == 1:
        return contents
    train, random = contents.train, generator(0, "estimate")
    count = max(1, round(len(train) * factor))
    pieces = train.pieces.take(np.resize(random.permutation(len(train)), count))
    pieces = pieces.replace(example=np.arange(count), hash=random.integers(0, 2**63, count))
    return contents.replace(splits={TRAIN: train.replace(pieces=pieces, ledger=Ledger(read=pieces.count()))})


def _modelled(stages: Sequence[StageOptions], ratio: float, is_exact: bool) -> list[StageOptions]:
    """A sample can't tell what the whole holds twice, and a dry run lists no rejects."""
    unknown = [stage for stage in stages if isinstance(stage, DedupOptions | DecontaminateOptions) and not is_exact]
    for stage in unknown:
        logging.getLogger("varprep").warning(f"the estimate includes what `{stage.NAME}` will remove")
    known = [_scaled(stage, ratio) for stage in stages if stage not in unknown]
    return [dataclasses.replace(s, rejects=None) if isinstance(s, CuratingOptions) else s for s in known]


def _scaled(stage: StageOptions, ratio: float) -> StageOptions:
    if isinstance(stage, SplitOptions) and stage.validation >= 1:
        return dataclasses.replace(stage, validation=math.ceil(stage.validation / ratio))
    if isinstance(stage, MixOptions) and stage.tokens:
        return dataclasses.replace(stage, tokens=math.ceil(int(stage.tokens) / ratio))
    return stage
