"""The `varprep` command: its subcommands, its messages and its exit status."""

import contextlib
import gc
import importlib
import json
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from varprep.base import files, machine, words
from varprep.base.allocator import keep_freed_buffers
from varprep.errors import UsageError, VarprepError
from varprep.options.stages import STAGES
from varprep.version import __version__

# The commands that are not stages, under their headings in the help. A stage names its own heading.
_OTHER_GROUPS = {
    "Write for other tools": ("convert", "export"),
    "Inspect and check": ("stats", "verify", "show", "find", "diff", "report"),
    "Run a pipeline from a YAML recipe": ("run", "cache"),
    "Set up your shell": ("completion",),
}
_OTHERS = tuple(name for names in _OTHER_GROUPS.values() for name in names)
_CHECKS = ("diff", "verify")
"""Their status 1 is an answer: "it differs" or "it failed". So an error gives 2, as with `cmp` and `grep`."""

_EXAMPLE = """\b
Example:
  varprep tokenize corpus.jsonl --tokenizer openai-community/gpt2 \\
    | varprep pack --seq-len 2048 \\
    | varprep repeat-epochs --epochs 3 --batch-size 2 --world-size 8 -o out"""


class _Commands(click.Group):
    """Lists the commands by job, in the order of a pipeline, and imports only the one that is called."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[str]] = {}
        for name, stage in STAGES.items():
            groups.setdefault(stage.GROUP, []).append(name)
        width = max(map(len, self.list_commands(ctx)))
        for heading, names in (*groups.items(), *_OTHER_GROUPS.items()):
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), _command(name).short_help or "") for name in names])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*STAGES, *_OTHERS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            all_commands()  # for click to suggest one
            return None
        return _command(cmd_name)


def _command(name: str) -> click.Command:
    if name not in cli.commands:
        module = importlib.import_module(f"varprep.cli.{'stages' if name in STAGES else name}")
        cli.add_command(module.stage_command(name) if name in STAGES else module.COMMAND)
    return cli.commands[name]


def all_commands() -> dict[str, click.Command]:
    return {name: _command(name) for name in (*STAGES, *_OTHERS)}


@click.group(
    "varprep",
    cls=_Commands,
    epilog=_EXAMPLE,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, message="varprep %(version)s")
def cli() -> None:
    """Tokenize, pack and repeat datasets into Arrow shards of uniform shape.

    Start with `tokenize`, and pipe each stage into the next. The last one writes a folder with -o. In place of a pipe,
    a stage can read a dataset's folder or URL. `varprep COMMAND --help` has each command's options and an example.
    """


class _Stopped(BaseException):
    """A signal ended the run. Unlike KeyboardInterrupt, click lets it pass."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _say(label + record.getMessage())


def _say(line: str) -> None:
    # One write, so that the stages of a pipeline don't break each other's lines.
    with contextlib.suppress(OSError):
        sys.stderr.write(words.printable(files.redact(line)) + "\n")
        sys.stderr.flush()


def _stop(number: int, frame: object) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second one doesn't wait for the clean-up
    raise _Stopped(number)


def _explain(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption) and error.option_name.startswith(("--model", "--base-model")):
        takes_one = error.ctx and any(param.name == "tokenizer" for param in error.ctx.command.params)
        remedy = " Name the model with --tokenizer." if takes_one else ""
        return f"No such option '{error.option_name}'.{remedy}"
    message = error.format_message()
    return message if message.endswith((".", "?", "?)")) else f"{message}."


def _report(message: str, arguments: list[str]) -> None:
    """Say why the command couldn't run. A script that asked for JSON gets it in that form too."""
    _say(f"error: {message}")
    if "--json" in arguments:
        with contextlib.suppress(OSError):
            print(json.dumps({"error": files.redact(message)}))


def _status(arguments: list[str]) -> int:
    """Run the command, and give its exit status."""
    error_status = 2 if arguments and arguments[0] in _CHECKS else 1
    try:
        with cli.make_context("varprep", arguments.copy()) as context:
            cli.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        _report(f"{_explain(error)} See `{error.ctx.command_path if error.ctx else 'varprep'} --help`.", arguments)
        return 2
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (VarprepError, OSError) as error:
        _report(str(error), arguments)
        return 2 if isinstance(error, UsageError) else error_status
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _report(f"a bug in varprep stopped the command: {error!r}. Report it, with the lines above.", arguments)
        return error_status
    except _Stopped as stop:
        _say("interrupted")
        return 128 + int(stop.args[0])
    return 0


def main() -> NoReturn:
    if "_VARPREP_COMPLETE" in os.environ:
        cli.main(prog_name="varprep")
    # NumPy would start a thread for each core for linear algebra, which varprep doesn't do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    gc.set_threshold(100_000)  # a command is mostly imports, which make many objects and no garbage
    keep_freed_buffers()
    machine.is_command = True
    log = logging.getLogger("varprep")
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    status = _status(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # All files are closed by now. Freeing a tokenizer and unloading NumPy and Arrow would only take time.
    os._exit(status)
