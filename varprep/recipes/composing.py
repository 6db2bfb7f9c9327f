"""A recipe's stages, composed in memory: only the last one's result is written."""

import contextlib
import dataclasses
from collections.abc import Sequence

from varprep.base import files
from varprep.model.contents import Contents
from varprep.model.manifest import TRAIN, Portion
from varprep.model.privacy import public_manifest
from varprep.options.stages import JoinOptions, MixOptions, StageOptions
from varprep.options.steps import StepRange
from varprep.pipeline import driver
from varprep.read import Inputs
from varprep.recipes.build_log import BuildLog, errors_about
from varprep.recipes.recipe import PhasePlan, Recipe, RecipeInput
from varprep.runtime.resources import Resources
from varprep.stages import mix
from varprep.store.open_store import open_store
from varprep.transforms.planner.continuing import add_history
from varprep.transforms.planner.undoing import undo_draw
from varprep.transforms.recording import record_stage
from varprep.transforms.source_summary import MANY_PASSES, many_passes_warning, often_repeated


def load_dataset_input(entry: RecipeInput, resources: Resources) -> Contents:
    """An input's `dataset`. Several are joined as one source."""
    stores = ((path, open_store(path, resources, may_be_empty=True)) for path in entry.paths)
    datasets = [store.load(resources).replace(location=files.redact(path)) for path, store in stores]
    if len(datasets) == 1 and not datasets[0].manifest.part:
        return datasets[0].replace(location=None)
    return driver.apply(datasets, JoinOptions(), resources)


def with_recipe_name(contents: Contents, entry: RecipeInput) -> Contents:
    """With the name that the recipe gives it. An input of several sources is a group of that name."""
    sources = contents.manifest.sources
    if len(sources) == 1 and sources[0].value is None:
        contents = contents.with_manifest(sources=(dataclasses.replace(sources[0], name=entry.name),))
    return contents.replace(manifest=public_manifest(contents.manifest))


def through(contents: Contents, stages: Sequence[StageOptions], resources: Resources) -> Contents:
    for stage in stages:
        contents = driver.apply([contents], stage, resources)
    return contents


def build_inputs(
    recipe: Recipe, found: Sequence[Inputs | None], resources: Resources, cache: str | None, log: BuildLog
) -> list[Contents]:
    """Each input, after its own stages. The start of every input is tried before any is tokenized."""
    if any(found):
        from varprep.stages.tokenize import tokenize, try_first_records

    entries, parts = list(zip(recipe.inputs, found, strict=True)), []
    for entry, inputs in entries[1:]:
        if entry.tokenize and inputs:
            with errors_about(entry.name):
                try_first_records(inputs, entry.tokenize)
    for entry, inputs in entries:
        with errors_about(entry.name) if len(entries) > 1 else contextlib.nullcontext():
            if entry.tokenize and inputs:
                contents = tokenize(inputs, entry.tokenize, resources, cache=cache)
            else:
                contents = load_dataset_input(entry, resources)
            contents = through(with_recipe_name(contents, entry), entry.stages, resources)
        parts.append(log.take(contents, "inputs", entry.name if len(entries) > 1 else None))
    return parts


def build(recipe: Recipe, parts: Sequence[Contents], resources: Resources, log: BuildLog) -> Contents:
    """The recipe's result, from its inputs."""
    contents, inputs = mix_inputs(recipe, parts, resources)
    for stage in recipe.stages:
        contents = driver.apply([log.take(contents, "stages")], stage, resources)
    runs: list[Contents] = []
    contents = log.take(contents, "stages" if recipe.phases else "result")
    for phase in recipe.phases:
        with errors_about(f"phase {phase.name}"):
            after = [StepRange(runs[-1].location or "", held=runs[-1], may_be_unrelated=True)] if runs else []
            pool = phase_pool(add_history(contents, after, resources), inputs, phase, resources)
            run = through(pool, [phase.rows, phase.run], resources)
        if len(recipe.phases) == 1:
            return log.take(run, "result").replace(location=None)
        run = log.take(_without_passes_warning(run), "phases", f"phase {phase.name}")
        runs.append(run.replace(location=phase.name))
    if not runs:
        return contents
    return log.take(_with_phases_repeats(driver.apply(runs, JoinOptions(), resources), runs), "result")


def _without_passes_warning(phase: Contents) -> Contents:
    """The whole run gives it once."""
    if not (many := often_repeated(phase.manifest)):
        return phase
    return phase.replace(
        messages=tuple(message for message in phase.messages if message[1] != many_passes_warning(many))
    )


def _with_phases_repeats(joined: Contents, phases: Sequence[Contents]) -> Contents:
    """A phase that filters or cuts a source may repeat its part often, though the source's average is low."""
    if often_repeated(joined.manifest):
        return joined
    averages, parts = {source.name: source.passes_in_all or 0 for source in joined.manifest.sources}, {}
    for phase in phases:
        for name, passes in often_repeated(phase.manifest).items():
            parts[name if averages[name] > MANY_PASSES else f"what phase {phase.location} keeps of {name}"] = passes
    if not parts:
        return joined
    return joined.with_warning(many_passes_warning(dict(sorted(parts.items(), key=lambda entry: -entry[1]))))


def mix_inputs(recipe: Recipe, parts: Sequence[Contents], resources: Resources) -> tuple[Contents, list[Portion]]:
    """All inputs as one dataset. With phases, each of those sets its own weights, by the inputs that are given too."""
    if recipe.mix is None:
        return parts[0], []
    located = [part.replace(location=entry.name) for part, entry in zip(parts, recipe.inputs, strict=True)]
    if not recipe.phases:
        return driver.apply(located, recipe.mix, resources), []
    for part in parts:
        driver.check(part.manifest, recipe.mix)
    contents, inputs = mix.together(list(map(undo_draw, located)))
    contents = add_history(contents, recipe.mix.after, resources)
    fingerprints = [*(part.manifest.fingerprint for part in parts), *(s.trained for s in contents.manifest.history)]
    return record_stage(contents, MixOptions(after=recipe.mix.after), fingerprints), inputs


def phase_pool(contents: Contents, inputs: Sequence[Portion], phase: PhasePlan, resources: Resources) -> Contents:
    """What a phase draws from, with its weights. Its own stages leave validation as it is."""
    chosen = through(contents.replace(splits={TRAIN: contents.train}), phase.stages, resources)
    chosen = mix.with_mixture(
        chosen.replace(splits={**contents.splits, TRAIN: chosen.train}), inputs, phase.mix, by_phase=True
    )
    return record_stage(chosen, phase.mix, [chosen.manifest.fingerprint, *(s.trained for s in chosen.manifest.history)])
