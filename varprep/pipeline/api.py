"""The stages as Python functions. Each takes the options of its command as keyword arguments."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from varprep.errors import UsageError
from varprep.options import curating, stages
from varprep.options.declare import PathLike
from varprep.options.export import ExportOptions
from varprep.options.function import public
from varprep.options.job import LINKED, STANDARD_STREAM, ConvertOptions
from varprep.options.steps import step_range
from varprep.pipeline.dataset import Dataset, DatasetLike, as_dataset, loading_inputs, transform

if TYPE_CHECKING:
    from varprep.model.contents import Contents
    from varprep.runtime.resources import Resources


def _as_list(given: Any) -> list[Any]:
    items = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not items:
        raise UsageError("no input was given. Name at least one.")
    return items


def _tokenize(inputs: PathLike | Iterable[Any], options: stages.TokenizeOptions) -> Dataset:
    from varprep.encode.tokenizer import compiling

    compiling.start(options.tokenizer)
    from varprep.pipeline import driver
    from varprep.read import find_inputs
    from varprep.read.from_memory import as_inputs
    from varprep.stages.tokenize import tokenize
    from varprep.store.publish.output import job_resources

    if options.layout == LINKED and options.output not in (None, STANDARD_STREAM):
        raise UsageError("--layout linked stores no tokens, and `tokenize` makes new ones. Pass --layout indexed.")
    found = find_inputs(as_inputs(inputs), options)
    with job_resources(options, resumable=not found.has_stream) as (resources, output):
        output.protect(found.paths_read(options))
        streams = output.is_pipe and not options.source_column  # whose sources are known only at the end
        contents = tokenize(found, options, resources, stream=streams)
        done = driver.summarize(contents, output) if streams else driver.deliver(contents, resources, output)
        return as_dataset(done, resources, output, [])


def _apply_all(datasets: DatasetLike | Sequence[DatasetLike], options: stages.StageOptions) -> Dataset:
    from varprep.pipeline import driver

    driver.module_of(options)  # imported now, while the stage before it in a pipe is still starting
    given = _as_list(datasets)
    return transform(
        given,
        options,
        lambda loaded, resources: driver.apply(loaded, options, resources),
        lambda manifest: driver.check(manifest, options),
    )


def _apply(dataset: DatasetLike, options: stages.StageOptions) -> Dataset:
    return _apply_all([dataset], options)


def _convert(dataset: DatasetLike, options: ConvertOptions) -> Dataset:
    return transform([dataset], options, lambda loaded, resources: loaded[0].with_manifest(recipe_key=None))


def _join(datasets: DatasetLike | Sequence[DatasetLike], options: stages.JoinOptions) -> Dataset:
    from varprep.pipeline import driver

    given = _as_list(datasets)
    ranges = [step_range(item) if isinstance(item, str) and item else None for item in given]
    places = [steps.location if steps else item for steps, item in zip(ranges, given, strict=True)]
    distinct = list(dict.fromkeys(places))  # a run of which several ranges are taken is read once

    def work(loaded: "list[Contents]", resources: "Resources") -> "Contents":
        parts = [loaded[distinct.index(place)] for place in places]
        return driver.apply([p.replace(chosen_steps=s) for p, s in zip(parts, ranges, strict=True)], options, resources)

    return transform(distinct, options, work)


def _export(dataset: DatasetLike, options: ExportOptions) -> None:
    from varprep.exports import write
    from varprep.pipeline.driver import draw_if_mixed, summarize

    with loading_inputs([dataset], options, lambda head: write.check(head, options)) as (
        (contents,),
        resources,
        output,
    ):
        output.protect(contents.read_from)
        summarize(write.write(draw_if_mixed(contents, resources), options, resources, output), output)


tokenize = public("tokenize", stages.TokenizeOptions, _tokenize)
truncate = public("truncate", stages.TruncateOptions, _apply)
filter = public("filter", curating.FilterOptions, _apply)
dedup = public("dedup", curating.DedupOptions, _apply)
decontaminate = public("decontaminate", curating.DecontaminateOptions, _apply)
sort = public("sort", stages.SortOptions, _apply)
split = public("split", stages.SplitOptions, _apply)
mix = public("mix", stages.MixOptions, _apply_all)
pack = public("pack", stages.PackOptions, _apply)
pad = public("pad", stages.PadOptions, _apply)
repeat_epochs = public("repeat_epochs", stages.RepeatEpochsOptions, _apply)
convert = public("convert", ConvertOptions, _convert)
join = public("join", stages.JoinOptions, _join)
export = public("export", ExportOptions, _export)
