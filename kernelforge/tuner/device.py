"""The device that tuning and benchmarks run on."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from kernelforge.compiler import toolchain
from kernelforge.errors import BuildError
from kernelforge.keys import Key
from kernelforge.ops.declaration import Op
from kernelforge.runtime.dispatch import capability_of
from kernelforge.targets import CPU, Target, best_target
from kernelforge.tuner.check import memory_needed

_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Device(NamedTuple):
    torch: torch.device
    model: str
    target: Target

    def versions(self) -> dict[str, str]:
        return {**toolchain.compile_versions(self.target), "torch": str(torch.__version__)}

    @contextlib.contextmanager
    def measuring(self, op: Op, key: Key) -> Iterator[None]:
        """Name the key if its tensors do not fit."""
        too_large = BuildError(
            f"{key.op} {key} and its float64 reference do not fit in the memory of {self.model}; narrow the range"
        )
        # Linux grants more memory than it has, and kills the process that then uses it.
        if self.target == CPU and memory_needed(op, key) > _free_host_bytes():
            raise too_large
        try:
            yield
        except torch.OutOfMemoryError:
            raise too_large from None


def _free_host_bytes() -> float:
    """What the system has available, within the limit of this container."""
    free = math.inf
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *([0-9]+) kB", _MEMINFO.read_text()):
            free = int(found[1]) * 1024
    # The file says "max" where there is no limit.
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(_CONTAINER_LIMIT.read_text()))
    return free


def find_device(target: Target | None = None) -> Device:
    """The device that runs a target. By default that is the current GPU, or else the CPU."""
    if target == CPU or (target is None and not torch.cuda.is_available()):
        return Device(torch.device("cpu"), "cpu", CPU)
    if target and not torch.cuda.is_available():
        raise BuildError(f"measuring {target.name} needs a GPU, and torch finds none; try --target cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    model, capability = torch.cuda.get_device_name(device), capability_of(device)
    chosen = target or best_target(capability)
    if chosen is None or not chosen.runs_on(capability):
        wanted = target.name if target else "any of kernelforge's targets"
        raise BuildError(f"this GPU ({model}, sm_{capability[0]}{capability[1]}) cannot run {wanted}")
    return Device(device, model, chosen)
