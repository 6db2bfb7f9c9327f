"""One HTML page about a dataset. Every part of it has a limit, so its size does not grow with the data."""

import logging
import os
import sys

from varprep.base import files, words
from varprep.errors import UsageError
from varprep.inspection.opened import open_for_inspection
from varprep.inspection.report.page import page
from varprep.options.function import public
from varprep.options.job import STANDARD_STREAM
from varprep.options.report import ReportOptions
from varprep.pipeline.dataset import DatasetLike


def _report(dataset: DatasetLike, options: ReportOptions) -> str:
    output = None if options.output is None else os.fspath(options.output)
    if output not in (None, STANDARD_STREAM):
        _check_replaceable(str(output))
    with open_for_inspection(dataset) as opened:
        name = os.path.basename(opened.store.read_from[0].rstrip("/")) if opened.store.location else None
        html = page(opened, name)
        if output == STANDARD_STREAM:
            sys.stdout.buffer.write(html.encode())
        elif output:
            files.write(output, html.encode())
            logging.getLogger("varprep").info(f"wrote {files.redact(output)}: {words.size(len(html.encode()))}")
    return html


report = public("report", ReportOptions, _report)


def _check_replaceable(output: str) -> None:
    if not output.lower().endswith((".html", ".htm")) and files.size(output) is not None:
        raise UsageError(f"{files.redact(output)} exists, and a report replaces only an .html file. Choose another -o.")
