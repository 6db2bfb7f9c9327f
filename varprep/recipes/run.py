"""`varprep.run`."""

import dataclasses
import importlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from varprep.base import digests, files, words
from varprep.errors import UsageError, VarprepError
from varprep.options.declare import PathLike
from varprep.options.function import public
from varprep.options.job import LINKED
from varprep.options.run import RunOptions
from varprep.pipeline.dataset import Dataset, saved_at
from varprep.read import Inputs, find_inputs
from varprep.recipes import freshness
from varprep.recipes.caching import blocks_folder
from varprep.recipes.recipe import Recipe, load
from varprep.store.publish.staging import tidy

if TYPE_CHECKING:
    from varprep.model.contents import Contents

_log = logging.getLogger("varprep")
_IMAGES_FOLLOW = "+"
"""In a recipe's key. Records may only name their images, so that just tokenizing shows if those have changed."""
_ABANDONED = 600  # seconds, after which a half-written file in the cache can't be that of a run that is still going


def _run(recipe: PathLike, options: RunOptions) -> Dataset | dict[str, Any]:
    loaded = load(os.fspath(recipe), options)
    found = [find_inputs(entry.paths, entry.tokenize) if entry.tokenize else None for entry in loaded.inputs]
    if loaded.job.layout == LINKED and any(found):
        raise UsageError(
            f"{recipe}: `layout: linked` stores no tokens, and this recipe tokenizes files. Use `layout: indexed`, "
            "or give each input as the `dataset` that `tokenize --layout indexed` wrote."
        )
    if options.dry_run:
        return _dry_run(loaded, found)
    output, stamps = str(loaded.job.output), freshness.stamps(loaded, found)
    there = freshness.existing_manifest(output)
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(freshness.recipe_key, loaded, found)
        if there is None:  # it will be built whatever the key, so start up while the inputs are hashed
            _start_up(loaded)
        key = hashing.result()
    of_records, _, of_images = ((there and there.recipe_key) or "").partition(_IMAGES_FOLLOW)
    is_current = of_records == key and (not of_images or of_images == _images_key_now(loaded, found, options))
    if there and is_current and freshness.is_whole(output, there, read_all=options.overwrite or options.no_cache):
        tidy(output, None if loaded.job.temp_dir is None else str(loaded.job.temp_dir))
        if not loaded.job.quiet:
            size = (
                words.counted(there.run.steps, "step")
                if there.run
                else words.counted(there.splits["train"].tokens, "token")
            )
            _log.info(f"{files.redact(output)} is up to date ({size})")
        return _as_json(output, None) if options.json else saved_at(output)
    if there and not loaded.job.overwrite and not files.is_url(output):
        raise VarprepError(
            f"{output} {'is damaged' if is_current else 'was made from other inputs or options'}. To replace it, pass "
            "--overwrite or add `overwrite: true` to the recipe."
        )
    if there:
        _start_up(loaded)
    messages = _build(loaded, found, options, lambda: key if freshness.stamps(loaded, found) == stamps else None)
    return _as_json(output, messages) if options.json else saved_at(output)


def _images_key(inputs: "Sequence[Contents]") -> str:
    """Empty unless images were looked for."""
    manifests = [contents.manifest for contents in inputs]
    if not any(each.images or any(source.options.get("with_images") for source in each.sources) for each in manifests):
        return ""
    return digests.of_values([manifest.fingerprint for manifest in manifests])


def _images_key_now(recipe: Recipe, found: list[Inputs | None], options: RunOptions) -> str:
    from varprep.recipes.build_log import BuildLog
    from varprep.recipes.composing import build_inputs
    from varprep.store.publish.output import read_only_resources

    job = dataclasses.replace(recipe.job, output=None, scheduler=None, temp_dir=None)
    with read_only_resources(job) as resources:
        return _images_key(build_inputs(recipe, found, resources, _cache_of(recipe, options), BuildLog()))


def _cache_of(recipe: Recipe, options: RunOptions) -> str | None:
    """A cluster's workers share the output's storage, but seldom the caller's home folder."""
    is_cached = not options.no_cache and (options.cache_dir or not recipe.job.scheduler)
    return blocks_folder(options.cache_dir) if is_cached else None


def _as_json(output: str, messages: list[dict[str, str]] | None) -> dict[str, Any]:
    from varprep.inspection.stats import stats

    head = {"output": files.redact(output), "up_to_date": messages is None, "messages": messages or []}
    return head | stats(output)


def _start_up(recipe: Recipe) -> None:
    """Compile the tokenizers in the background, and import what builds a recipe."""
    from varprep.encode.tokenizer import compiling

    for name in {entry.tokenize.tokenizer for entry in recipe.inputs if entry.tokenize}:
        compiling.start(name)
    importlib.import_module("varprep.recipes.composing")


def _build(
    recipe: Recipe, found: list[Inputs | None], options: RunOptions, key: Callable[[], str | None]
) -> list[dict[str, str]]:
    """`key` is asked for once the inputs are read: if they changed meanwhile, the output is up to date with none."""
    from varprep.pipeline.driver import draw_if_mixed, summarize
    from varprep.recipes.build_log import BuildLog
    from varprep.recipes.composing import build, build_inputs
    from varprep.store.publish.output import job_resources
    from varprep.store.save import to_folder
    from varprep.transforms.source_summary import loss_lines

    if cache := _cache_of(recipe, options):
        files.sweep(cache, older_than=_ABANDONED)
    is_resumable = not any(inputs and inputs.has_stream for inputs in found)
    with job_resources(recipe.job, resumable=is_resumable) as (resources, output):
        for entry, inputs in zip(recipe.inputs, found, strict=True):
            output.protect(inputs.paths_read(entry.tokenize) if inputs and entry.tokenize else entry.paths)
        log = BuildLog()
        tokenized = build_inputs(recipe, found, resources, cache, log)
        images_key, contents = _images_key(tokenized) if any(found) else "", build(recipe, tokenized, resources, log)
        del tokenized
        contents = log.take(draw_if_mixed(contents, resources), "result")
        output.protect(contents.read_from)
        if (recipe_key := key()) and images_key:
            recipe_key += _IMAGES_FOLLOW + images_key
        contents = log.take(to_folder(contents.with_manifest(recipe_key=recipe_key), resources, output), "output")
        summarize(contents.replace(messages=log.summary(contents, len(recipe.inputs))), output)
    said = [(message.level, message.text) for message in log.messages]
    said += [(logging.INFO, line) for line in loss_lines(contents)]
    return [{"level": logging.getLevelName(level).lower(), "text": text} for level, text in said]


def _dry_run(recipe: Recipe, found: list[Inputs | None]) -> dict[str, Any]:
    from varprep.recipes.estimate import estimate
    from varprep.store.publish.output import read_only_resources

    with read_only_resources(dataclasses.replace(recipe.job, output=None, scheduler=None, temp_dir=None)) as resources:
        return estimate(recipe, found, resources)


run = public("run", RunOptions, _run)
