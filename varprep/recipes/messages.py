"""Messages that say which input or phase of a recipe they are about."""

import contextlib
from collections.abc import Iterator

from varprep.errors import UsageError, VarprepError


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except VarprepError as error:
        kind = UsageError if isinstance(error, UsageError) else VarprepError
        raise kind(about(name, str(error))) from error


def about(name: str, line: str) -> str:
    return line if line.startswith((f"{name} ", f"{name}:")) else f"{name}: {line}"
