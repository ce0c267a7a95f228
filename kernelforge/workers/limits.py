"""The cores and the memory that this process may use. A container, systemd or Slurm may allow less than there is."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """The process's control group and those above it, in both versions of cgroups. The limits of all apply."""
    try:
        memberships = [line.split(":", 2) for line in (_PROC / "self" / "cgroup").read_text().splitlines()]
    except OSError:
        memberships = []
    for root, wanted in ((_CGROUPS, ""), (_CGROUPS / controller, controller)):
        # A container's own group is often mounted as the root, under a path that is only the host's.
        group = next((Path(path) for _, names, path in memberships if wanted in names.split(",")), Path("/"))
        yield from (root / each.relative_to("/") for each in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """Nothing where a file is absent or sets no limit, which it spells "max" or -1."""
    try:
        numbers = [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _folders("cpu"):
        if found := _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            quota, period = found
            cores = min(cores, math.ceil(quota / period))
    return cores


def usable_bytes() -> float:
    """What the host has available, within those limits."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *([0-9]+) kB", (_PROC / "meminfo").read_text()):
            limits.append(int(found[1]) * 1024)
    for folder in _folders("memory"):
        limits += _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
    return min(limits)
