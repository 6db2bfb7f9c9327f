"""The stages as Python functions. Each takes the options of its command as keyword arguments."""

import os
from collections.abc import Sequence
from typing import Any

from varprep.dataset import Dataset, DatasetLike, resolve, result
from varprep.errors import UsageError
from varprep.options import stages
from varprep.options.declare import PathLike
from varprep.options.export import ExportOptions
from varprep.options.function import public


def _listed(given: Any) -> list[Any]:
    items = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not items:
        raise UsageError("no input was given. Name at least one.")
    return items


def _tokenize(inputs: PathLike | Sequence[PathLike], options: stages.TokenizeOptions) -> Dataset:
    from varprep.formats.job import open_job
    from varprep.read import find_inputs
    from varprep.stages import driver
    from varprep.stages.tokenize import tokenize

    given = _listed(inputs)
    if not all(isinstance(name, str | os.PathLike) for name in given):
        raise UsageError("`tokenize` takes paths. Save records as JSON Lines, or a dataset with `save_to_disk`.")
    names = [os.fspath(name) for name in given]
    with open_job(options) as job:
        contents = tokenize(find_inputs(names, options), options, job, stream=job.to_pipe)
        return result((driver.summarize if job.to_pipe else driver.deliver)(contents, job), job, [])


def _apply_all(datasets: DatasetLike | Sequence[DatasetLike], options: stages.StageOptions) -> Dataset:
    from varprep.formats.job import open_job
    from varprep.stages import driver

    given = _listed(datasets)
    with open_job(options) as job:
        contents = driver.apply([resolve(dataset) for dataset in given], options, job)
        return result(driver.deliver(contents, job), job, given)


def _apply(dataset: DatasetLike, options: stages.StageOptions) -> Dataset:
    return _apply_all([dataset], options)


def _export(dataset: DatasetLike, options: ExportOptions) -> None:
    from varprep.formats.exports import write
    from varprep.formats.job import open_job
    from varprep.formats.load import load
    from varprep.stages.driver import summarize

    given = resolve(dataset)
    with open_job(options) as job:
        contents = load(given, job, lambda head: write.check(head, options)) if isinstance(given, str) else given
        job.protect(contents.read_from)
        summarize(write.write(contents, options, job), job)


tokenize = public("tokenize", stages.TokenizeOptions, _tokenize)
truncate = public("truncate", stages.TruncateOptions, _apply)
sort = public("sort", stages.SortOptions, _apply)
split = public("split", stages.SplitOptions, _apply)
mix = public("mix", stages.MixOptions, _apply_all)
pack = public("pack", stages.PackOptions, _apply)
pad = public("pad", stages.PadOptions, _apply)
repeat_epochs = public("repeat_epochs", stages.RepeatEpochsOptions, _apply)
export = public("export", ExportOptions, _export)
