"""`varprep stats`."""

import json
from typing import Any

import click

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.options.stats import StatsOptions


def _stats(dataset: str, as_json: bool, **given: Any) -> None:
    from varprep.inspection.stats_text import as_text
    from varprep.inspection.terminal import emit

    figures = varprep.stats(dataset, **given)
    emit(json.dumps(figures, indent=2) + "\n" if as_json else as_text(figures))


_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object, for scripts.")

COMMAND = command(
    "stats", StatsOptions, "varprep stats examples --widths 1024,2048,4096", [dataset_argument(), _JSON], _stats
)
