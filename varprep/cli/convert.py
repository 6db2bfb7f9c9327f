"""`varprep convert`."""

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.options.job import ConvertOptions

COMMAND = command(
    "convert",
    ConvertOptions,
    "varprep convert run --layout rendered -o run-for-datasets",
    [dataset_argument()],
    lambda dataset, **given: varprep.convert(dataset, **given),
)
