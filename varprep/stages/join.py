"""`join`: datasets one after another, as one."""

from collections.abc import Sequence

from varprep.data.contents import Contents
from varprep.errors import UsageError
from varprep.options.stages import JoinOptions
from varprep.runtime.resources import Resources
from varprep.stages.phases import join_runs


def apply(datasets: Sequence[Contents], options: JoinOptions, resources: Resources) -> Contents:
    others = [dataset for dataset in datasets if dataset.manifest.run is None]
    if not others:
        return join_runs(datasets)
    raise UsageError(
        f"{others[0].location or 'an input'} is no run. Give `join` the output of `repeat-epochs`, "
        "or join examples with `varprep mix`."
    )
