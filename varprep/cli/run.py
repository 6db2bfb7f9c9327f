"""`varprep run`."""

import json
from typing import Any

import click

import varprep
from varprep.base import words
from varprep.cli.build import command
from varprep.options.run import RunOptions


def _run(recipe: str, **given: Any) -> None:
    figures = varprep.run(recipe, **given)
    if not isinstance(figures, dict):
        return
    if given.get("json"):
        click.echo(json.dumps(figures, indent=2))
        return
    click.echo("dry run: the inputs were read whole" if figures["exact"] else "dry run: estimated from a sample")
    for name in ("examples", "tokens", "rows", "steps", "epochs"):
        if figures[name] is not None:
            click.echo(f"  {name:<9}{words.decimal(figures[name])}")
    for source in figures["sources"]:
        passes = words.decimal(source["passes"])
        click.echo(f"  source   {words.printable(source['name'])}: {passes} pass{'' if passes == '1' else 'es'}")
    disk, cache = words.size(figures["bytes"]), words.size(figures["cache_bytes"])
    click.echo(f"  disk     about {disk} uncompressed, and {cache} of cache")
    if figures["bad_records"]:
        click.echo(
            f"warning: met {words.counted(figures['bad_records'], 'bad record')}. See --on-bad-record.", err=True
        )


COMMAND = command(
    "run",
    RunOptions,
    "varprep run recipe.yaml --set pack.seq-len=4096",
    [click.Argument(["recipe"], metavar="RECIPE.yaml", type=click.Path(readable=False))],
    _run,
)
