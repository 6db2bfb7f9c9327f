"""`varprep find`."""

import json
from typing import Any

import click

import varprep
from varprep.base import words
from varprep.cli.build import command
from varprep.options.searching import FindOptions

_MOST_NUMBERS = 12


def _find(dataset: str, text: str, as_json: bool, **given: Any) -> None:
    from varprep.inspection.terminal import emit

    result = varprep.find(dataset, text, **given)
    if as_json:
        emit(json.dumps(result, indent=2) + "\n")
        return
    for match in result["matches"]:
        noun, numbers = ("step", match["steps"]) if match["steps"] else ("row", match["rows"])
        shown = ", ".join(map(str, numbers[:_MOST_NUMBERS]))
        more = f" and {len(numbers) - _MOST_NUMBERS:,} more" if len(numbers) > _MOST_NUMBERS else ""
        nouns, masked = f"{noun}s" if len(numbers) > 1 else noun, "" if match["trained"] else ", masked"
        where = f"{match['split']} {nouns} {shown}{more}{masked}"
        emit(f"{words.printable(match['file'])} line {match['line']}: {where}\n  {words.printable(match['excerpt'])}\n")
    rest = f"; --limit {result['examples']} lists all" if result["examples"] > len(result["matches"]) else ""
    emit(f"found in {words.counted(result['examples'], 'example')}{rest}\n")


COMMAND = command(
    "find",
    FindOptions,
    "varprep find run 'Natalia sold clips'",
    [
        click.Argument(["dataset"], metavar="IN", type=click.Path(readable=False, allow_dash=True)),
        click.Argument(["text"]),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ],
    _find,
)
