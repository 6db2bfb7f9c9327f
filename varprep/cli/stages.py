"""The commands that make a dataset. Each is its function in `varprep`, writing to standard output by default."""

import sys
from typing import Any

import click

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.options.job import STANDARD_STREAM
from varprep.options.stages import STAGES

_ANY_PATH = click.Path(readable=False, allow_dash=True)
_ARGUMENTS = {
    "tokenize": click.Argument(["inputs"], nargs=-1, metavar="INPUT...", type=_ANY_PATH),
    "mix": click.Argument(["datasets"], nargs=-1, required=True, metavar="IN...", type=_ANY_PATH),
}


def stage_command(name: str) -> click.Command:
    def call(**given: Any) -> None:
        if given.get("inputs") == () and not sys.stdin.isatty():
            given["inputs"] = [STANDARD_STREAM]
        getattr(varprep, name.replace("-", "_"))(**{"output": STANDARD_STREAM, **given})

    return command(name, STAGES[name], STAGES[name].EXAMPLE, [_ARGUMENTS.get(name) or dataset_argument()], call)
