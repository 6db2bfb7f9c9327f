"""Runs a stage from its input to its output."""

import dataclasses
import importlib
import logging
from collections.abc import Sequence
from types import ModuleType

from varprep.base import digests
from varprep.data.contents import Contents
from varprep.data.manifest import Manifest, Stage
from varprep.errors import UsageError
from varprep.formats import save
from varprep.formats.job import Job
from varprep.formats.load import load
from varprep.options.job import STANDARD_STREAM
from varprep.options.stages import MixOptions, StageOptions

_log = logging.getLogger("varprep")


def _module(options: StageOptions) -> ModuleType:
    return importlib.import_module(f"varprep.stages.{options.NAME.replace('-', '_')}")


def check(manifest: Manifest, options: StageOptions) -> None:
    if manifest.rows and options.NAME != "repeat-epochs":
        made_by = "pack" if manifest.rows.packed else "pad"
        is_second = options.NAME in ("pack", "pad")
        remedy = f"Give it what `{made_by}` was given." if is_second else f"Put it before `{made_by}`."
        raise UsageError(f"`{options.NAME}` takes examples, and these are rows. {remedy}")
    if stage_check := getattr(_module(options), "check", None):
        stage_check(manifest, options)


def apply(inputs: Sequence[str | Contents], options: StageOptions, job: Job) -> Contents:
    """The result of any stage but `tokenize`, on datasets in memory or at these locations."""
    if sum(item == STANDARD_STREAM for item in inputs) > 1:
        raise UsageError("standard input can be read only once. Write the other datasets to folders.")
    if isinstance(options, MixOptions) and options.weights and len(options.weights) != len(inputs):
        raise UsageError(f"--weights has {len(options.weights)} numbers for {len(inputs)} datasets. Give one for each.")
    loaded = [load(item, job, lambda head: check(head, options)) if isinstance(item, str) else item for item in inputs]
    for contents in loaded:
        job.protect(contents.read_from)
        check(contents.manifest, options)
    if isinstance(options, MixOptions):
        result = _module(options).apply(loaded, options, [item if isinstance(item, str) else None for item in inputs])
    else:
        result = _module(options).apply(loaded[0], options)
    return recorded(result, options, [contents.manifest.fingerprint for contents in loaded])


def recorded(contents: Contents, options: StageOptions, fingerprints: Sequence[str]) -> Contents:
    stage = Stage(options.NAME, options.recorded())
    return contents.declaring(
        stages=(*contents.manifest.stages, stage),
        fingerprint=digests.of_values(fingerprints, dataclasses.asdict(stage)),
        recipe_key=None,
    )


def deliver(contents: Contents, job: Job) -> Contents:
    """Write the result where the job wants it, if anywhere, and give its summary."""
    if job.destination:
        contents = save.to_folder(contents, job)
    elif job.to_pipe:
        contents = save.to_pipe(contents, job)
    return summarize(contents, job)


def summarize(contents: Contents, job: Job) -> Contents:
    for level, line in contents.remarks:
        if level > logging.INFO or not job.options.quiet:
            _log.log(level, line)
    return contents.replace(remarks=())
