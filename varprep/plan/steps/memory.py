"""Refusing a plan that can't fit, before the system kills the process without a word."""

import os

from varprep.errors import VarprepError


def require_memory(size: int, what: str, remedy: str) -> None:
    """Raise unless the machine has `size` bytes in all."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 40
    if size > installed:
        raise VarprepError(
            f"{what} takes about {size // 10**9:,} GB to plan, and this machine has {installed // 10**9:,}. {remedy}"
        )
