"""Runs a stage from its input to its output."""

import importlib
import logging
from collections.abc import Callable, Sequence
from types import ModuleType

from varprep.base import files
from varprep.errors import UsageError
from varprep.model.contents import Contents
from varprep.model.manifest import Manifest
from varprep.options.job import STANDARD_STREAM
from varprep.options.stages import StageOptions
from varprep.runtime.resources import Resources
from varprep.store import save
from varprep.store.open_store import open_store
from varprep.store.publish.output import Output
from varprep.transforms.recording import record_stage

_log = logging.getLogger("varprep")


def module_of(options: StageOptions) -> ModuleType:
    return importlib.import_module(f"varprep.stages.{options.NAME.replace('-', '_')}")


def check(manifest: Manifest, options: StageOptions) -> None:
    if manifest.part and not options.TAKES_PARTS:
        raise UsageError(
            f"this is part {manifest.part.index}/{manifest.part.count}. Give all parts to `varprep join` first."
        )
    if manifest.rows and not options.TAKES_ROWS:
        made_by = "pack" if manifest.rows.packed else "pad"
        is_second = options.NAME in ("pack", "pad")
        remedy = f"Give it what `{made_by}` was given." if is_second else f"Put it before `{made_by}`."
        raise UsageError(f"`{options.NAME}` takes examples, and these are rows. {remedy}")
    if stage_check := getattr(module_of(options), "check", None):
        stage_check(manifest, options)


def load_inputs(
    inputs: Sequence[str | Contents], check: Callable[[Manifest], object], resources: Resources, output: Output
) -> list[Contents]:
    """Datasets in memory or at these locations. `check` sees each manifest before any data is read."""
    if sum(item == STANDARD_STREAM for item in inputs) > 1:
        raise UsageError("standard input can be read only once. Write the other datasets to folders.")

    def check_head(manifest: Manifest, read_from: Sequence[str]) -> None:
        output.protect(read_from)
        save.check_input(manifest, output)
        check(manifest)

    def loaded(item: str | Contents) -> Contents:
        takes_parts = getattr(output.options, "TAKES_PARTS", False)
        contents = open_store(item, resources, check_head, may_be_empty=takes_parts).load(resources)
        is_named = isinstance(item, str) and item != STANDARD_STREAM
        return contents.replace(location=files.redact(str(item))) if is_named else contents

    return list(map(loaded, inputs))


def apply(datasets: Sequence[Contents], options: StageOptions, resources: Resources) -> Contents:
    """The result of any stage but `tokenize`."""
    for contents in datasets:
        check(contents.manifest, options)
    given = [contents if _keeps_draw(contents.manifest, options) else _undo_draw(contents) for contents in datasets]
    with resources.stage(options.NAME):
        result = module_of(options).apply(given if options.TAKES_SEVERAL else given[0], options, resources)
    earlier = sum(len(contents.messages) for contents in datasets)
    own = sorted(result.messages[earlier:], key=lambda message: message[0])  # the result first, then the warnings
    result = result.replace(messages=(*result.messages[:earlier], *own))
    fingerprints = [contents.manifest.fingerprint for contents in datasets]
    fingerprints += [steps.trained for steps in result.manifest.history]
    fingerprints += [f"{c.chosen_steps.start}:{c.chosen_steps.stop}" for c in datasets if c.chosen_steps]
    return record_stage(result.replace(location=None), options, fingerprints)


def _keeps_draw(manifest: Manifest, options: StageOptions) -> bool:
    """A stage takes a saved blend's examples once each. But `filter` promises to leave the other rows as they are."""
    is_blend = manifest.is_weighted and not manifest.is_undrawn and manifest.run is None
    return not is_blend or (manifest.rows is not None and options.NAME == "filter")


def _undo_draw(contents: Contents) -> Contents:
    from varprep.transforms.planner.undoing import undo_draw

    return undo_draw(contents)


def draw_if_mixed(contents: Contents, resources: Resources) -> Contents:
    """The dataset as it is saved or read. A mixture that is not planned into a run yet is one epoch of it."""
    if not contents.manifest.is_undrawn:
        return contents
    from varprep.transforms.planner.results import drawn_blend

    return drawn_blend(contents, resources)


def deliver(contents: Contents, resources: Resources, output: Output) -> Contents:
    """Write the result to the output, if there is one, and log its summary."""
    output.protect(contents.read_from)
    if output.destination:
        with resources.stage("saving"):
            contents = save.to_folder(draw_if_mixed(contents, resources), resources, output)
    elif output.is_pipe:
        contents = save.to_pipe(contents, resources, output)
    return summarize(contents, output)


def summarize(contents: Contents, output: Output) -> Contents:
    for level, line in contents.messages:
        if level > logging.INFO or not output.options.quiet:
            _log.log(level, line)
    return contents.replace(messages=())
