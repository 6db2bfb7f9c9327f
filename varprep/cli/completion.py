"""`varprep completion`."""

import click
from click.shell_completion import get_completion_class

VARIABLE = "_VARPREP_COMPLETE"


@click.command(
    "completion",
    short_help="Print the script that completes commands in a shell.",
    epilog='\b\nExample:\n  eval "$(varprep completion bash)"',
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def _completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    Load it from the shell's start-up file. In fish, that is `varprep completion fish | source`.
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "varprep", VARIABLE).source())


COMMAND = _completion
