"""`varprep diff`."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import click

import varprep
from varprep.base import words
from varprep.cli.build import command
from varprep.options.searching import DiffOptions

_CHANGES = {
    "came": "added",
    "went": "removed",
    "cut": "cut differently",
    "mask": "with another loss mask",
    "values": "with other weights or token columns",
}


def _lines(result: dict[str, Any], unit: str) -> Iterator[str]:
    for entry in result["options"]:
        yield f"{entry['option']}: {' -> '.join(json.dumps(entry[side], ensure_ascii=False) for side in 'ab')}"
    for name, split in result["splits"].items():
        for change, said in _CHANGES.items():
            count, listed = split[change]["examples"], split[change]["first"]
            if count:
                yield f"{name}: {words.counted(count, 'example')} {said}"
            yield from (f"  {place['file']} line {place['line']}" for place in listed)
            if count > len(listed):
                yield f"  and {count - len(listed):,} more"
        if split["first_different_row"] is not None:
            yield f"{name}: the first {unit} that differs is {split['first_different_row']}"
    if result["same"]:
        yield "no difference"
    elif result["same_examples"]:
        yield "the examples and their order are the same. --ignore-options compares only those."


def _diff(a: str, b: str, as_json: bool, **given: Any) -> None:
    from varprep.inspection.terminal import emit

    result = varprep.diff(a, b, **given)
    unit = "example" if given.get("ignore_options") else "row"
    emit((json.dumps(result, indent=2) if as_json else "\n".join(map(words.printable, _lines(result, unit)))) + "\n")
    sys.stdout.flush()
    raise click.exceptions.Exit(0 if result["same"] else 1)


COMMAND = command(
    "diff",
    DiffOptions,
    "varprep diff examples clean",
    [
        *(click.Argument([name], type=click.Path(readable=False, allow_dash=True)) for name in "ab"),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ],
    _diff,
)
