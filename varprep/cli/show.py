"""`varprep show`."""

from typing import Any

from varprep.cli.build import command, dataset_argument
from varprep.options.show import ShowOptions


def _show(dataset: str, **given: Any) -> None:
    options = ShowOptions(**given)

    from varprep.inspection.show import paragraphs
    from varprep.inspection.terminal import columns, emit

    for paragraph in paragraphs(dataset, options, columns()):
        emit(paragraph)


COMMAND = command("show", ShowOptions, "varprep show run --step 0", [dataset_argument()], _show)
