"""`varprep cache`."""

from typing import Any

import click

import varprep
from varprep.base import words
from varprep.cli.build import command
from varprep.options.run import CacheOptions


def _cache(**given: Any) -> None:
    held = varprep.cache(**given)
    amount = f"{words.counted(held['blocks'], 'tokenized block')}, {words.size(held['bytes'])}"
    click.echo(f"{held['path']}: {'cleared ' if given.get('clear') else ''}{amount}")


COMMAND = command("cache", CacheOptions, "varprep cache --clear", [], _cache)
