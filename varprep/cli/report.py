"""`varprep report`."""

import sys

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.errors import UsageError
from varprep.options.job import STANDARD_STREAM
from varprep.options.report import ReportOptions


def _report(dataset: str, output: str = STANDARD_STREAM) -> None:
    if output == STANDARD_STREAM and sys.stdout.isatty():
        raise UsageError("the report is a web page. Pass -o report.html.")
    varprep.report(dataset, output=output)


COMMAND = command("report", ReportOptions, "varprep report run -o report.html", [dataset_argument()], _report)
