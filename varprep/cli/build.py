"""A click command from a class of options."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from varprep.base import words
from varprep.options.declare import SIZE, Kind, Options, flag_name, parse_size
from varprep.options.job import JobOptions

_REQUIRED = " Required."
_SHARED = frozenset(field.name for field in dataclasses.fields(JobOptions))


class _UncheckedText(click.ParamType):  # type: ignore[type-arg]
    """Passes a flag's text on as it is: the class of options checks it, as it does for recipes and Python calls."""

    def __init__(self, kind: Kind) -> None:
        self.kind, self.name = kind, kind.metavar

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        if self.kind.is_path or self.kind.may_be_path:
            return [CompletionItem(incomplete, type="file")]
        return [CompletionItem(choice) for choice in self.kind.choices if choice.startswith(incomplete)]


class _Command(click.Command):
    """A command whose help gives the example first, then its own options, then those that all stages share."""

    shared: Collection[str] = ()

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Example"):
            for line in (self.epilog or "").splitlines()[2:]:
                formatter.write(f"{line}\n")
        records = [(param.name, param.get_help_record(ctx)) for param in self.get_params(ctx)]
        own = [record for name, record in records if record and name not in self.shared]
        shared = [record for name, record in records if record and name in self.shared]
        own.sort(key=lambda record: not record[1].endswith(_REQUIRED))
        for heading, listed in (("Options", own), ("Output and resources (the same for every stage)", shared)):
            if listed:
                with formatter.section(heading):
                    formatter.write_dl(listed, col_max=24)


def flags(options: type[Options]) -> list[click.Option]:
    """One flag for each option: the command's own first, then those that all stages share."""
    return [_flag(field) for field in sorted(dataclasses.fields(options), key=lambda field: field.name in _SHARED)]


def _flag(field: dataclasses.Field[Any]) -> click.Option:
    kind, alias, help = field.metadata["kind"], field.metadata["alias"], field.metadata["help"]
    names = [flag_name(field.name), *([flag_name(alias)] if alias else []), field.name]
    if kind.is_flag:
        return click.Option(names, is_flag=True, help=help)
    if field.metadata["required"]:
        help += _REQUIRED
    elif field.default not in (None, ()):
        help += (
            f" Default: {words.size(parse_size(field.default)).replace(' ', '') if kind is SIZE else field.default}."
        )
    return click.Option(names, type=_UncheckedText(kind), metavar=kind.metavar, multiple=kind.repeats, help=help)


def command(
    name: str, options: type[Options], example: str, params: Sequence[click.Parameter], callback: Callable[..., Any]
) -> click.Command:
    """`callback` gets `params` by name, and those of the options that were given on the command line."""
    own = {param.name for param in params}

    def call(**values: Any) -> Any:
        source = click.get_current_context().get_parameter_source
        return callback(**{k: v for k, v in values.items() if k in own or source(k) is ParameterSource.COMMANDLINE})

    help = inspect.cleandoc(options.__doc__ or "")
    made = _Command(
        name,
        callback=call,
        params=[*params, *flags(options)],
        help=help,
        short_help=help.partition("\n")[0],
        epilog=f"\b\nExample:\n  {example}",
    )
    if issubclass(options, JobOptions):
        made.shared = {*_SHARED, "help"}
    return made


def dataset_argument(metavar: str = "[IN]") -> click.Argument:
    """A dataset's folder or URL. Left out, it is standard input."""
    return click.Argument(["dataset"], default="-", metavar=metavar, type=click.Path(readable=False, allow_dash=True))
