"""The commands that make a dataset. Each is its function in `varprep`, writing to standard output by default."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import click

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.errors import UsageError
from varprep.model.manifest import MANIFEST
from varprep.options.job import STANDARD_STREAM
from varprep.options.stages import STAGES

_ANY_PATH = click.Path(readable=False, allow_dash=True)


def _argument(name: str) -> click.Argument:
    if name == "tokenize":
        return click.Argument(["inputs"], nargs=-1, metavar="INPUT...", type=_ANY_PATH)
    if STAGES[name].TAKES_SEVERAL:
        return click.Argument(["datasets"], nargs=-1, required=True, metavar="IN...", type=_ANY_PATH)
    return dataset_argument()


def _refuse_expanded_glob(words: Sequence[str], inputs: Sequence[str]) -> None:
    """The flag takes one word, so of `--validation-input valid/*` the shell would put all but the first in train."""
    for flag, value, following in zip(words, words[1:], words[2:], strict=False):
        if flag == "--validation-input" and following in inputs and len(inputs) > 1:
            raise UsageError(
                f"{following} follows --validation-input {value}, and would be trained on. "
                "Quote a glob, repeat the flag for each file, or name the training inputs before it."
            )


def _repeat_flag(flag: str, words: Sequence[str]) -> list[str]:
    """`--against a b` as `--against a --against b`. The list ends at the next flag, or at a dataset's folder."""
    spelt: list[str] = []
    for word in words:
        follows_value = spelt[-2:-1] == [flag] or (spelt and spelt[-1].startswith(f"{flag}="))
        is_another = follows_value and not word.startswith("-") and not os.path.isfile(os.path.join(word, MANIFEST))
        spelt += [flag, word] if is_another else [word]
    return spelt


def stage_command(name: str) -> click.Command:
    def call(**given: Any) -> None:
        if given.get("inputs") == () and not sys.stdin.isatty():
            given["inputs"] = [STANDARD_STREAM]
        _refuse_expanded_glob(sys.argv, given.get("inputs", ()))
        getattr(varprep, name.replace("-", "_"))(**{"output": STANDARD_STREAM, **given})

    made = command(name, STAGES[name], STAGES[name].EXAMPLE, [_argument(name)], call)
    if flag := STAGES[name].LIST_FLAG:
        parse = made.parse_args
        made.parse_args = lambda ctx, args: parse(ctx, _repeat_flag(flag, args))  # type: ignore[method-assign]
    return made
