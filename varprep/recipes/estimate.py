"""`--dry-run`: the planner's own amounts for the sources' estimated sizes, and a short blend to see how they pack.

Small data is simply planned, and the result is exact.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.model import history, mixture
from varprep.model.contents import Contents
from varprep.model.manifest import TRAIN, Manifest, Mixture, Portion
from varprep.model.tokens import bytes_per_token
from varprep.options.curating import CuratingOptions, DecontaminateOptions, DedupOptions
from varprep.options.job import INDEXED, LINKED
from varprep.options.stages import RepeatEpochsOptions, SplitOptions, StageOptions
from varprep.pipeline import driver
from varprep.plan.mixing import Amounts
from varprep.plan.steps import MOST_EPOCHS, RunRequest
from varprep.read import Inputs
from varprep.recipes import composing, sampling
from varprep.recipes.build_log import BuildLog
from varprep.recipes.recipe import Recipe
from varprep.recipes.sampling import InputSample
from varprep.runtime.resources import Resources
from varprep.stages.repeat_epochs import request_of
from varprep.store.save import stored_size

MOST_EXAMPLES, MOST_TOKENS = 200_000, 200_000_000
"""The size of the blend that shows how the data packs. A run of up to ten times as many examples is planned."""
_HISTORY_BYTES = sum(np.dtype(dtype).itemsize for dtype in (*history.TRAINED.values(), *history.POOL.values()))

_log = logging.getLogger("varprep")


@frozen
class _Estimate:
    """What a run, a phase or a blend will hold."""

    tokens: float
    pieces: float
    rows: int | None
    steps: int | None
    epochs: float | None
    passes: Amounts
    sizes: mixture.SourceSizes
    bytes: float
    """Without token files."""
    keeps_all: bool
    """An indexed folder has the tokens that the run doesn't reach too."""


def estimate(recipe: Recipe, found: Sequence[Inputs | None], resources: Resources) -> dict[str, Any]:
    recipe, samples, cache_bytes, bad_records = _without_rejects(recipe), [], 0.0, 0
    for entry, inputs in zip(recipe.inputs, found, strict=True):
        if entry.tokenize and inputs:
            sample = sampling.of_files(inputs, entry.tokenize, resources)
            cache_bytes += sample.contents.train.tokens.bytes_in_files * sample.scale
            bad_records += sample.contents.train.ledger.bad_records
        else:
            sample = sampling.of_datasets(entry, resources)
        contents = composing.through(
            composing.with_recipe_name(sample.contents, entry), _on_sample(entry.stages, [sample]), resources
        )
        samples.append(dataclasses.replace(sample, contents=contents))
    figures = _from_samples(recipe, samples, resources)
    is_small = figures.pop("pieces") <= 10 * MOST_EXAMPLES and figures["tokens"] <= MOST_TOKENS
    if is_small and all(sample.is_exact for sample in samples):
        built = composing.build(recipe, [sample.contents for sample in samples], resources, BuildLog())
        figures = _exactly(driver.draw_if_mixed(built, resources), recipe.job.layout)
    elif recipe.after:
        _log.warning("the estimate includes what `after` has trained")
    return figures | {"cache_bytes": round(cache_bytes), "bad_records": bad_records}


def _without_rejects(recipe: Recipe) -> Recipe:
    def unlisted(stages: Sequence[StageOptions]) -> tuple[StageOptions, ...]:
        return tuple(dataclasses.replace(s, rejects=None) if isinstance(s, CuratingOptions) else s for s in stages)

    inputs = tuple(dataclasses.replace(entry, stages=unlisted(entry.stages)) for entry in recipe.inputs)
    phases = tuple(dataclasses.replace(phase, stages=unlisted(phase.stages)) for phase in recipe.phases)
    return dataclasses.replace(recipe, inputs=inputs, stages=unlisted(recipe.stages), phases=phases)


def _on_sample(stages: Sequence[StageOptions], samples: Sequence[InputSample]) -> list[StageOptions]:
    """A sample can't tell what the whole holds twice, nor what an earlier run has trained of it."""
    if all(sample.is_exact for sample in samples):
        return list(stages)
    sizes = [len(sample.contents.train.pieces) for sample in samples]
    scale, usable = float(np.average([sample.scale for sample in samples], weights=sizes)), list[StageOptions]()
    for stage in stages:
        if isinstance(stage, DedupOptions | DecontaminateOptions):
            _log.warning(f"the estimate includes what `{stage.NAME}` will remove")
        elif isinstance(stage, SplitOptions):
            held = math.ceil(stage.validation / scale) if stage.validation >= 1 else stage.validation
            usable.append(dataclasses.replace(stage, validation=held, after=()))
        else:
            usable.append(stage)
    return usable


def _from_samples(recipe: Recipe, samples: Sequence[InputSample], resources: Resources) -> dict[str, Any]:
    scales = np.concatenate([np.full(len(each.contents.manifest.sources), each.scale) for each in samples])
    blend = recipe.mix and dataclasses.replace(recipe.mix, after=())
    pool, inputs = composing.mix_inputs(
        dataclasses.replace(recipe, mix=blend), [s.contents for s in samples], resources
    )
    runs = [stage for stage in recipe.stages if isinstance(stage, RepeatEpochsOptions)]
    if stored := pool.manifest.run:  # its rows stand for those of its epochs
        scales = scales / stored.epochs
        steps = {key: getattr(stored, key) for key in ("steps", "batch_size", "world_size", "grad_accum")}
        runs, pool = runs or [RepeatEpochsOptions(**steps)], sampling.as_rows(pool)
    pool = composing.through(pool, _on_sample([s for s in recipe.stages if s not in runs], samples), resources)
    layout = recipe.job.layout
    estimates = [] if recipe.phases else [_estimate_sizes(pool, scales, runs[-1] if runs else None, layout, resources)]
    for phase in recipe.phases:
        own = composing.through(composing.phase_pool(pool, inputs, phase, resources), [phase.rows], resources)
        estimates.append(_estimate_sizes(own, scales, phase.run, layout, resources))
    passes = sum(part.passes for part in estimates)
    sizes = np.max([part.sizes.tokens for part in estimates], axis=0)
    _warn_of_refusals(recipe, pool.manifest, np.asarray(passes), estimates)
    size = sum(part.bytes for part in estimates) + sum(map(len, pool.attachments.values()))
    size += _HISTORY_BYTES * sum(each.pieces for number in range(len(estimates)) for each in estimates[:number])
    if layout == INDEXED:
        held = sizes if estimates[0].keeps_all and len(estimates) == 1 else np.minimum(passes, 1) * sizes
        size += held.sum() * (bytes_per_token(pool.manifest.channels) - 7 / 8 * pool.manifest.has_mask)
    for split in (split for name, split in pool.splits.items() if name != TRAIN):
        size += stored_size(pool.replace(splits={"validation": split}), layout) * scales.mean()
    tokens, ledgers = sum(each.tokens for each in estimates), pool.train.ledger.by_source(len(scales))
    return {
        "exact": False,
        "examples": round(scales @ [each.kept.examples - each.extra_pieces for each in ledgers]),
        "tokens": round(tokens),
        "pieces": sum(part.pieces for part in estimates),
        "rows": sum(part.rows or 0 for part in estimates) or None,
        "steps": sum(part.steps or 0 for part in estimates) or None,
        "epochs": estimates[0].epochs if len(estimates) == 1 else tokens / sizes.sum(),
        "sources": [
            {"name": s.name, "passes": float(n)} for s, n in zip(pool.manifest.sources, np.asarray(passes), strict=True)
        ],
        "bytes": round(size),
    }


def _estimate_sizes(
    pool: Contents, scales: Amounts, run: RepeatEpochsOptions | None, layout: str, resources: Resources
) -> _Estimate:
    manifest, pieces = pool.manifest, pool.train.pieces
    by = manifest.mixture.by if manifest.mixture else "tokens"
    sampled = mixture.SourceSizes.of(pieces, mixture.sizes_of(pieces, by), len(scales))
    sizes = mixture.SourceSizes(*(scales * column for column in vars(sampled).values()))
    epoch, quotas = (
        mixture.epoch_amounts(manifest, sizes, [False] * len(scales), first=False),
        mixture.quotas_of(manifest, sizes),
    )
    request, amounts, epoch_tokens = run and request_of(manifest, run), epoch, sizes.tokens_in(epoch)
    if manifest.rows and request and request.epochs is None:
        about = request.tokens or (request.steps or 0) * request.step_rows * manifest.rows.width
        amounts = quotas.at(mixture.length_for(about, quotas, sizes))
    blend = _short_blend(pool, by, amounts, sampled, sizes.tokens_in(amounts), resources)
    held, tokens = blend.train.pieces.count(), epoch_tokens
    row_count = round(tokens * len(blend.train) / held.tokens) if manifest.rows else None
    if request:
        row_count, tokens = _length(request, manifest, epoch_tokens, held.tokens / len(blend.train))
    return _Estimate(
        tokens,
        held.examples * tokens / held.tokens,
        row_count,
        row_count // request.step_rows if request and row_count else None,
        tokens / epoch_tokens if request else None,
        sizes.passes(amounts) * tokens / sizes.tokens_in(amounts),
        sizes,
        stored_size(blend, LINKED if layout == INDEXED else layout) * tokens / held.tokens,
        not manifest.is_weighted,
    )


def _short_blend(
    pool: Contents, by: str, amounts: Amounts, sampled: mixture.SourceSizes, most_tokens: float, resources: Resources
) -> Contents:
    """The sample in the shares of these amounts, repeated until it packs as well as the whole would."""
    passes = sampled.passes(amounts)
    scale = min(
        MOST_EXAMPLES / float(passes @ sampled.pieces),
        min(MOST_TOKENS, most_tokens) / sampled.tokens_in(amounts),
        MOST_EPOCHS / 2 / passes.max(),
    )
    portions = tuple(Portion("", float(amount), sources=(number,)) for number, amount in enumerate(amounts))
    weights = Mixture(portions, by, math.ceil(scale * sampled.tokens_in(amounts)))
    train = pool.train.replace(ledger=sampling.ledger_of(pool.train.pieces))
    alone = pool.replace(splits={TRAIN: train}).with_manifest(
        mixture=weights, history=(), earlier_sources=(), sort=None
    )
    return driver.draw_if_mixed(alone, resources)


def _length(request: RunRequest, manifest: Manifest, epoch_tokens: float, row_tokens: float) -> tuple[int, float]:
    """A run's rows and tokens."""
    step, epoch_rows = request.step_rows, epoch_tokens / row_tokens
    if request.repack and not request.remainder and not manifest.is_weighted:  # each epoch is spread to end on a step
        epoch_rows = math.ceil(epoch_rows / step) * step
    epochs = request.epochs or (request.tokens or 0) / epoch_tokens
    whole_steps = math.floor if request.epochs and request.remainder == "drop" else math.ceil
    steps = request.steps or max(whole_steps(round(epochs * epoch_rows / step, 6)), 1)
    return steps * step, steps * step / epoch_rows * epoch_tokens


def _warn_of_refusals(recipe: Recipe, manifest: Manifest, passes: Amounts, estimates: Sequence[_Estimate]) -> None:
    mix, most = recipe.phases[-1].mix if recipe.phases else recipe.mix, int(passes.argmax())
    if mix and mix.max_passes and passes[most] > 1.01 * mix.max_passes:
        _log.warning(
            f"the run will be refused: it passes over {manifest.sources[most].name} about "
            f"{words.decimal(passes[most])} times, and max-passes is {words.decimal(mix.max_passes)}. "
            "Lower its weight, or shorten the run."
        )
    elif any(part.passes.max() > MOST_EPOCHS for part in estimates):
        _log.warning(f"the run will be refused: it has over {MOST_EPOCHS:,} epochs of a source. Ask for a shorter one.")


def _exactly(built: Contents, layout: str) -> dict[str, Any]:
    manifest, ledger = built.manifest, built.train.ledger
    return {
        "exact": True,
        "examples": ledger.kept.examples - ledger.extra_pieces,
        "tokens": ledger.stored.tokens,
        "rows": len(built.train) if manifest.rows else None,
        "steps": manifest.run and manifest.run.steps,
        "epochs": manifest.run and manifest.run.epochs,
        "sources": [{"name": s.name, "passes": s.passes_in_all or s.epochs} for s in manifest.sources],
        "bytes": stored_size(built, layout) + sum(map(len, built.attachments.values())),
    }
