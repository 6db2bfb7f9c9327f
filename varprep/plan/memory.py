"""Refusing a plan that can't fit, before the system kills the process without a word."""

from varprep.base import machine, words
from varprep.errors import VarprepError


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise unless the machine, or the container, has `size` bytes in all."""
    if size > (limit := machine.memory()):
        raise VarprepError(
            f"{what} takes about {words.size(size)} to plan, and this machine has {words.size(limit)}. {remedy}"
        )
