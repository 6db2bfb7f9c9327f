"""`varprep run`."""

import json
from typing import Any

import click

import varprep
from varprep.base import words
from varprep.cli.build import command
from varprep.options.run import RunOptions

_MOST_SOURCES = 10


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
    sources = figures["sources"]
    if len(sources) > _MOST_SOURCES:
        sources = sorted(sources, key=lambda source: -source["passes"])
    for source in sources[:_MOST_SOURCES]:
        passes = words.decimal(source["passes"])
        click.echo(f"  source   {words.printable(source['name'])}: {passes} pass{'' if passes == '1' else 'es'}")
    if others := sources[_MOST_SOURCES:]:
        span = " to ".join(words.decimal(source["passes"]) for source in (others[-1], others[0]))
        click.echo(f"  source   {words.counted(len(others), 'other')}: {span} passes. --json lists them all.")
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
