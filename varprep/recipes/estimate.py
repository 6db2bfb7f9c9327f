"""`--dry-run`: the real stages on a model of the data, scaled up. Small data is its own model, and the result exact."""

import collections
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from varprep.base import words
from varprep.data import history
from varprep.data.ledger import HARMLESS, Ledger
from varprep.data.manifest import TRAIN
from varprep.formats.save import stored_size
from varprep.options.curating import CuratingOptions, DecontaminateOptions, DedupOptions
from varprep.options.job import INDEXED, LINKED
from varprep.options.stages import MixOptions, RepeatEpochsOptions, SplitOptions, StageOptions
from varprep.plan.steps.run import MOST_EPOCHS
from varprep.read import Inputs
from varprep.recipes import sampling
from varprep.recipes.build import after_inputs, named
from varprep.recipes.model import Model, blended, enlarged, is_small
from varprep.recipes.phases import build_phases
from varprep.recipes.recipe import Recipe
from varprep.runtime.resources import Resources
from varprep.stages import driver

_log = logging.getLogger("varprep")


@dataclass(frozen=True)
class _Result:
    model: Model
    """Of one epoch, unless the run was planned in full."""
    repeats: float = 1
    """How many times the run holds the model's dataset."""
    rows: int | None = None
    steps: int | None = None
    epochs: float | None = None


def estimate(recipe: Recipe, found: Sequence[Inputs | None], resources: Resources) -> dict[str, Any]:
    models, cache_bytes, bad_records = [], 0.0, 0
    for entry, inputs in zip(recipe.inputs, found, strict=True):
        if entry.tokenize and inputs:
            model = sampling.of_files(inputs, entry.tokenize, resources)
            train = model.contents.train
            cache_bytes += train.tokens.bytes_in_files * model.scale
            bad_records += sum(count for reason, count in train.ledger.skipped.items() if reason not in HARMLESS)
        else:
            model = sampling.of_datasets(entry, resources)
        model = dataclasses.replace(model, contents=named(model.contents, entry))
        models.append(_through(model, entry.stages, resources))
    if recipe.phases:
        figures = _of_phases(recipe, models, resources)
    else:
        model = blended(models, recipe.mix, resources) if recipe.mix else enlarged(models[0])
        figures = _figures(_result(model, recipe.stages, resources), recipe.job.layout)
        if recipe.mix and not model.is_exact:
            _warn_of_passes({source.name: source.passes for source in model.contents.manifest.sources}, recipe.mix)
        if not figures["exact"] and (figures["epochs"] or 0) > MOST_EPOCHS:
            _log.warning(f"the run will be refused: it has over {MOST_EPOCHS:,} epochs. Ask for a shorter one.")
        if figures["exact"] and recipe.mix and recipe.mix.weights:  # its weights may yet be corrected
            unlisted = [
                dataclasses.replace(s, rejects=None) if isinstance(s, CuratingOptions) else s for s in recipe.stages
            ]
            built = after_inputs(
                dataclasses.replace(recipe, stages=tuple(unlisted)), [m.contents for m in models], resources
            )
            figures = _figures(_planned(Model(built)), recipe.job.layout)
    stages = [*filter(None, [recipe.mix]), *recipe.stages]
    if not figures["exact"] and any(getattr(stage, "after", ()) for stage in stages):
        _log.warning("the estimate includes what `after` has trained")
    return figures | {"cache_bytes": round(cache_bytes), "bad_records": bad_records}


def _of_phases(recipe: Recipe, models: Sequence[Model], resources: Resources) -> dict[str, Any]:
    """Each phase is estimated as if it were the first. If all turn out small, they are planned."""
    each, passes, sizes = [], collections.Counter[str](), dict[str, float]()
    layout = LINKED if recipe.job.layout == INDEXED else recipe.job.layout  # the phases share their tokens
    for phase in recipe.phases:
        parts = [_through(models[index], phase.stages, resources) for index in phase.inputs]
        for part in parts:
            sizes |= part.source_bytes()
        model = blended([dataclasses.replace(part, is_exact=False) for part in parts], phase.mix, resources)
        # A phase of so many steps or tokens gets a blend of its own length, so its rows aren't spread.
        run = phase.run if phase.run.epochs else dataclasses.replace(phase.run, remainder="repeat")
        result = _result(model, [phase.rows, run], resources)
        each.append(_figures(result, layout))
        # The history lists what each later phase could choose from, and what each earlier one trained.
        listed = (phase is not recipe.phases[0]) * sum(part.examples for part in parts) * _entry_bytes(history.POOL)
        listed += (
            (phase is not recipe.phases[-1]) * result.model.examples * result.repeats * _entry_bytes(history.TRAINED)
        )
        each[-1]["bytes"] += round(listed)
        passes.update({source["name"]: source["passes"] for source in each[-1]["sources"]})
    sums = {key: sum(figures[key] for figures in each) for key in ("tokens", "rows", "steps", "bytes")}
    examples, tokens = sum(model.examples for model in models), sum(model.tokens for model in models)
    if all(model.is_exact for model in models) and is_small(examples, max(tokens, sums["tokens"])):
        built = build_phases(recipe.phases, [model.contents for model in models], resources)
        return _figures(_planned(Model(built)), recipe.job.layout)
    if recipe.job.layout == INDEXED:
        sums["bytes"] += round(sum(min(count, 1) * sizes.get(name, 0) for name, count in passes.items()))
    _warn_of_passes(passes, recipe.phases[-1].mix)
    sources = [{"name": name, "passes": count} for name, count in passes.items()]
    return (
        each[0]
        | sums
        | {"exact": False, "examples": round(examples), "epochs": sums["tokens"] / tokens, "sources": sources}
    )


def _entry_bytes(types: Mapping[str, str]) -> int:
    return sum(np.dtype(dtype).itemsize for dtype in types.values())


def _warn_of_passes(passes: Mapping[str, float], mix: MixOptions) -> None:
    for name, count in passes.items():
        if mix.max_passes and count > mix.max_passes:
            _log.warning(
                f"the blend will be refused: it passes over {name} about {words.decimal(count)} times, and max-passes "
                f"is {words.decimal(mix.max_passes)}. Lower its weight, or shorten the blend."
            )


def _figures(result: _Result, layout: str) -> dict[str, Any]:
    contents, scale = result.model.contents, result.model.scale
    ledger = contents.train.ledger
    return {
        "exact": result.model.is_exact,
        "examples": round((ledger.kept.examples - ledger.extra_pieces) * scale),
        "tokens": round(ledger.stored.tokens * scale * result.repeats),
        "rows": result.rows,
        "steps": result.steps,
        "epochs": result.epochs,
        "sources": [{"name": s.name, "passes": s.epochs * result.repeats} for s in contents.manifest.sources],
        "bytes": round(stored_size(contents, layout, result.repeats) * scale)
        + sum(map(len, contents.attachments.values())),
    }


def _result(model: Model, stages: Sequence[StageOptions], resources: Resources) -> _Result:
    """Only the last `repeat-epochs` counts, and a `filter` after it leaves its rows and steps as they are."""
    runs = [stage for stage in stages if isinstance(stage, RepeatEpochsOptions)]
    first = stages.index(runs[0]) if runs else 0
    model, stages = _through(model, stages[:first], resources), stages[first:]
    manifest, epoch = model.contents.manifest, _one_epoch(model)
    if runs:
        driver.check(manifest, runs[-1])
        result = _run(epoch, runs[-1])
    elif run := manifest.run:
        result = _Result(epoch, run.epochs, manifest.splits[TRAIN].rows, run.steps, run.epochs)
    else:
        return _planned(_through(model, stages, resources))
    if model.is_exact and is_small(epoch.examples * result.repeats, epoch.tokens * result.repeats):
        return _planned(_through(model, stages, resources))
    rest = [stage for stage in stages if stage not in runs]
    return dataclasses.replace(result, model=_through(dataclasses.replace(epoch, is_exact=False), rest, resources))


def _planned(model: Model) -> _Result:
    manifest = model.contents.manifest
    rows = round(len(model.contents.train) * model.scale) if manifest.rows else None
    return _Result(model, 1, rows, *((manifest.run.steps, manifest.run.epochs) if manifest.run else ()))


def _one_epoch(model: Model) -> Model:
    """A stored run's rows stand for those of one of its epochs."""
    manifest, train = model.contents.manifest, model.contents.train
    if manifest.run is None:
        return model
    rows = train.part(0, len(train))
    ledger = train.ledger if train.ledger.kept == train.ledger.stored else Ledger(read=rows.pieces.count())
    sources = tuple(dataclasses.replace(s, epochs=s.epochs / manifest.run.epochs) for s in manifest.sources)
    contents = model.contents.replace(splits={TRAIN: rows.replace(ledger=ledger, epochs=None)})
    return Model(contents.declaring(run=None, sources=sources), model.scale / manifest.run.epochs, False)


def _run(epoch: Model, options: RepeatEpochsOptions) -> _Result:
    """The length of a run, by the rules of `plan.steps`, without planning it."""
    manifest, train = epoch.contents.manifest, epoch.contents.train
    assert manifest.rows is not None
    step, rows = options.batch_size * options.world_size * options.grad_accum, len(train) * epoch.scale
    is_shuffled = options.order == "shuffle" or not (options.order or manifest.sort)
    if is_shuffled and manifest.rows.strategy == "best" and not options.remainder:
        rows = math.ceil(rows / step) * step
    epochs = options.epochs or int(options.tokens or 0) / (train.ledger.stored.tokens * epoch.scale)
    whole_steps = math.floor if options.epochs and options.remainder == "drop" else math.ceil
    steps = int(options.steps or max(whole_steps(round(epochs * rows / step, 6)), 1))
    return _Result(epoch, steps * step / rows, steps * step, steps, steps * step / rows)


def _through(model: Model, stages: Sequence[StageOptions], resources: Resources) -> Model:
    """A sample can't tell what the whole holds twice, and a dry run lists no rejects."""
    for stage in stages:
        if isinstance(stage, DedupOptions | DecontaminateOptions) and model.scale != 1:
            _log.warning(f"the estimate includes what `{stage.NAME}` will remove")
            continue
        if isinstance(stage, SplitOptions) and not model.is_exact:
            stage = dataclasses.replace(stage, after=())
        if isinstance(stage, CuratingOptions):
            stage = dataclasses.replace(stage, rejects=None)
        if isinstance(stage, SplitOptions) and not model.is_exact:
            stage = dataclasses.replace(stage, after=())
        if isinstance(stage, SplitOptions) and stage.validation >= 1:
            stage = dataclasses.replace(stage, validation=math.ceil(stage.validation / model.scale))
        model = dataclasses.replace(model, contents=driver.apply([model.contents], stage, resources))
    return model
