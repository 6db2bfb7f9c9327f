"""Refusing a plan that can't fit, before the system kills the process without a word."""

from varprep.base import large, machine, words
from varprep.errors import VarprepError


def require_scratch(size: int, what: str, remedy: str) -> None:
    """Raise unless the scratch folder has room for `size` bytes of large arrays."""
    if size <= large.SMALLEST_FILE:
        return
    if (free := large.free_space()) is None:
        require_memory(size, what, remedy)
    elif size > free and not large.fits(size):
        raise VarprepError(
            f"{what} takes about {words.size(size)} to plan, and the scratch folder has {words.size(free)} free. "
            f"{remedy} Or pass a --temp-dir with more room."
        )


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise unless the machine, or the container, has `size` bytes in all."""
    if size > large.SMALLEST_FILE and size > (limit := machine.memory()):
        raise VarprepError(
            f"{what} takes about {words.size(size)} to plan, and this machine has {words.size(limit)}. {remedy}"
        )
