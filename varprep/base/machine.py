"""What this process may use of its machine. The limits of a container or of a cluster's job count too."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

is_command = False
"""Whether the process is the `varprep` command, and not a program that uses the library."""

_CGROUP, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it. Each of them may set a limit."""
    lines = ["0::/", f"0:{controller}:/"]
    with contextlib.suppress(OSError):
        lines += _MEMBERSHIPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            root = _CGROUP / controller if controllers else _CGROUP  # version 1 has a tree for each controller
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    try:
        return [int(word) for name in names for word in (group / name).read_text().split()]
    except (OSError, ValueError):  # no such limit, or "max"
        return []


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def memory() -> int:
    limits = []
    for group in _groups("memory"):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    with contextlib.suppress(ValueError, OSError, AttributeError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=8 << 30)
