"""docs/commands.md, from the commands themselves. `make docs` writes it, and a test keeps it current."""

import inspect
import re

import click

from varprep.cli.build import flags
from varprep.cli.main import all_commands, cli
from varprep.options.job import JobOptions

_HEAD = """\
# Commands

This page is generated from the commands by `make docs`.

`IN` is a dataset's folder or URL; left out, or `-`, it is standard input. Summaries and progress go to standard error.
On a terminal, progress is a bar. In a log it is a line every 30 seconds, whose time left is that of the work it names:
`tokenizing: 41.2% of 80 GB, about 12 min left`. `--quiet` leaves both out.

| exit status | of `diff` and `verify` | of other commands |
|---|---|---|
| 0 | no difference; all checks passed | done |
| 1 | the datasets differ; a check failed | bad data, or something missing or broken |
| 2 | it couldn't run, for any reason | a wrong call |

With `--json`, a command that couldn't run prints an object with the key `error`. A stage whose reader has closed
the pipe ends quietly with 141, as `cat` does.
"""


def _row(option: click.Option) -> str:
    names = " or ".join(f"`{name}`" for name in option.opts)
    value = "" if option.is_flag else f" `{option.metavar or option.type.name.upper()}`"
    help = re.sub(r"(?<![`\w-])--[a-z][a-z-]*(?![^`]*`[^`]*$)", r"`\g<0>`", option.help or "")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (names + value, help)) + " |"


def _table(rows: list[str]) -> list[str]:
    return ["| option | meaning |", "|---|---|", *rows, ""] if rows else []


def reference() -> str:
    shared, root = [_row(option) for option in flags(JobOptions)], click.Context(cli, info_name="varprep")
    lines = [_HEAD, "## Options that the stages share", "", *_table(shared)]
    for name, command in all_commands().items():
        usage = " ".join(command.collect_usage_pieces(click.Context(command, root, name)))
        example = "\n".join(line.removeprefix("  ") for line in (command.epilog or "").splitlines()[2:])
        rows = [_row(option) for option in command.params if isinstance(option, click.Option)]
        takes_shared = set(rows) >= set(shared[1:])
        lines += [f"## {name}", "", f"`varprep {name} {usage}`", "", inspect.cleandoc(command.help or ""), ""]
        lines += ["```sh", example, "```", "", *_table([row for row in rows if not (takes_shared and row in shared)])]
        lines += ["It also takes the [shared options](#options-that-the-stages-share).", ""] if takes_shared else []
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
