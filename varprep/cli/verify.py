"""`varprep verify`."""

import json
import logging
from typing import Any

import click

import varprep
from varprep.base import files, words
from varprep.cli.build import command, dataset_argument
from varprep.options.job import STANDARD_STREAM
from varprep.options.verify import VerifyOptions


def _call(dataset: str, as_json: bool, **given: Any) -> None:
    if dataset == STANDARD_STREAM and given.get("source") not in (None, "sample", "all"):
        dataset, given["source"] = given["source"], "sample"  # in `verify --source out`, the flag took the dataset
    result = varprep.verify(dataset, **given)
    problems = result["problems"]
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        from varprep.verification.result import summary

        for line in summary(result):
            click.echo(words.printable(files.redact(line)))
    if problems:
        more = f" ({words.counted(len(problems) - 1, 'more problem')})" if len(problems) > 1 else ""
        logging.getLogger("varprep").error(problems[0]["message"] + more)
        raise click.exceptions.Exit(2 if "error" in result else 1)


def _value_optional(flag: click.Parameter) -> click.Parameter:
    assert isinstance(flag, click.Option)
    return click.Option(
        flag.opts, is_flag=False, flag_value="sample", type=flag.type, metavar=flag.metavar, help=flag.help
    )


COMMAND = command(
    "verify",
    VerifyOptions,
    "varprep verify out --source --min-fill 0.95 --max-dropped 0.01 --seq-len 2048 --world-size 8",
    [
        dataset_argument("[DATASET]"),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ],
    _call,
)
COMMAND.params = [_value_optional(param) if param.name == "source" else param for param in COMMAND.params]
