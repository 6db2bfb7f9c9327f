"""A recipe's stages, composed in memory: only the last one's result is written."""

import dataclasses
from collections.abc import Sequence

from varprep.data.contents import Contents
from varprep.formats.load import load
from varprep.options.stages import StageOptions
from varprep.read import Inputs
from varprep.recipes.recipe import Input, Recipe
from varprep.runtime.resources import Resources
from varprep.stages import driver
from varprep.stages.tokenize import tokenize


def through(contents: Contents, stages: Sequence[StageOptions], resources: Resources) -> Contents:
    for stage in stages:
        contents = driver.apply([contents], stage, resources)
    return contents


def named(contents: Contents, entry: Input) -> Contents:
    """With the name that the recipe gives it, unless it is itself a blend."""
    sources = contents.manifest.sources
    return (
        contents
        if len(sources) > 1
        else contents.declaring(sources=(dataclasses.replace(sources[0], name=entry.name),))
    )


def build(recipe: Recipe, found: Sequence[Inputs | None], resources: Resources, cache: str | None) -> Contents:
    parts = []
    for entry, inputs in zip(recipe.inputs, found, strict=True):
        if entry.tokenize and inputs:
            contents = tokenize(inputs, entry.tokenize, resources, cache=cache)
        else:
            contents = load(entry.paths[0], resources)
        parts.append(through(named(contents, entry), entry.stages, resources))
    return through(driver.apply(parts, recipe.mix, resources) if recipe.mix else parts.pop(), recipe.stages, resources)
