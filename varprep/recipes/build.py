"""A recipe's stages, composed in memory: only the last one's result is written."""

import contextlib
import dataclasses
from collections.abc import Sequence

from varprep.base import files
from varprep.data.contents import Contents
from varprep.data.privacy import upgraded
from varprep.formats.load import load
from varprep.options.stages import JoinOptions
from varprep.read import Inputs
from varprep.recipes.blends import blend_through, through
from varprep.recipes.messages import about, naming
from varprep.recipes.phases import build_phases
from varprep.recipes.recipe import Input, Recipe
from varprep.runtime.resources import Resources
from varprep.stages import driver
from varprep.stages.shares import warning_of_moves


def stored(entry: Input, resources: Resources) -> Contents:
    """An input's `dataset`. Several are joined as one source."""
    datasets = [upgraded(load(path, resources)).replace(location=files.redact(path)) for path in entry.paths]
    if len(datasets) == 1 and not datasets[0].manifest.part:
        return datasets[0].replace(location=None)
    return driver.apply(datasets, JoinOptions(), resources)


def named(contents: Contents, entry: Input) -> Contents:
    """With the name that the recipe gives it, unless it is itself a blend."""
    sources = contents.manifest.sources
    return (
        contents
        if len(sources) > 1
        else contents.declaring(sources=(dataclasses.replace(sources[0], name=entry.name),))
    )


def build_inputs(
    recipe: Recipe, found: Sequence[Inputs | None], resources: Resources, cache: str | None
) -> list[Contents]:
    """Each input, after its own stages. The start of every input is tried before any is tokenized."""
    if any(found):
        from varprep.stages.tokenize import tokenize, try_first_records

    entries, parts = list(zip(recipe.inputs, found, strict=True)), []
    for entry, inputs in entries[1:]:
        if entry.tokenize and inputs:
            with naming(entry.name):
                try_first_records(inputs, entry.tokenize)
    for entry, inputs in entries:
        with naming(entry.name) if len(entries) > 1 else contextlib.nullcontext():
            if entry.tokenize and inputs:
                contents = tokenize(inputs, entry.tokenize, resources, cache=cache)
            else:
                contents = stored(entry, resources)
            contents = through(named(contents, entry), entry.stages, resources)
        remarks = tuple((level, about(entry.name, line)) for level, line in contents.remarks)
        parts.append(contents.replace(remarks=remarks) if len(entries) > 1 else contents)
    return parts


def build(recipe: Recipe, found: Sequence[Inputs | None], resources: Resources, cache: str | None) -> Contents:
    return after_inputs(recipe, build_inputs(recipe, found, resources, cache), resources)


def after_inputs(recipe: Recipe, parts: list[Contents], resources: Resources) -> Contents:
    if recipe.phases:
        return build_phases(recipe.phases, parts, resources)
    if recipe.mix is None:
        return through(parts.pop(), recipe.stages, resources)
    names = [stage.NAME for stage in recipe.stages]
    before_run = names.index("repeat-epochs") if "repeat-epochs" in names else len(names)
    contents = blend_through(parts, recipe.mix, recipe.stages[:before_run], resources)
    for stage in recipe.stages[before_run:]:
        contents = warning_of_moves([contents], driver.apply([contents], stage, resources))
    return contents
