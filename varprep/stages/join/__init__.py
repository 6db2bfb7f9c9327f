"""`join`: concatenate runs, or the parts of a tokenized source."""

from collections.abc import Sequence

from varprep.errors import UsageError
from varprep.model.contents import Contents
from varprep.options.stages import JoinOptions
from varprep.runtime.resources import Resources
from varprep.stages.join.examples import join_examples
from varprep.stages.join.runs import join_runs


def apply(datasets: Sequence[Contents], options: JoinOptions, resources: Resources) -> Contents:
    others = [dataset for dataset in datasets if dataset.manifest.run is None]
    if not others:
        return join_runs([dataset.as_run() for dataset in datasets], options)
    has_steps = any(d.chosen_steps and (d.chosen_steps.start or d.chosen_steps.stop is not None) for d in others)
    if len(others) < len(datasets) or has_steps or any(dataset.manifest.rows for dataset in others):
        raise UsageError(
            f"{others[0].location or 'an input'} is not a run. Give `join` either runs, which `repeat-epochs` makes, "
            "or examples."
        )
    return join_examples(datasets)
