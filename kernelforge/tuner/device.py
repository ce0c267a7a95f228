"""The device that tuning and benchmarks run on."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kernelforge.compiler import toolchain
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Key
from kernelforge.runtime.dispatch import capability_of, is_rocm
from kernelforge.targets import CPU, Target, best_target
from kernelforge.tuner.check import memory_needed
from kernelforge.workers.limits import usable_bytes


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
        if self.target == CPU and memory_needed(op, key) > usable_bytes():
            raise too_large
        try:
            yield
        except torch.OutOfMemoryError:
            raise too_large from None


def find_device(target: Target | None = None) -> Device:
    """The device that runs a target. By default that is the current GPU, or else the CPU."""
    if target == CPU or (target is None and not torch.cuda.is_available()):
        return Device(torch.device("cpu"), "cpu", CPU)
    if target and not torch.cuda.is_available():
        raise BuildError(f"measuring {target.name} needs a GPU, and torch finds none; try --target cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    if is_rocm(device):
        raise BuildError("this torch is built for ROCm, and kernelforge has no target for AMD's GPUs; try --target cpu")
    model, capability = torch.cuda.get_device_name(device), capability_of(device)
    chosen = target or best_target(capability)
    if chosen is None or not chosen.runs_on(capability):
        wanted = target.name if target else "any of kernelforge's targets"
        raise BuildError(f"this GPU ({model}, sm_{capability[0]}{capability[1]}) cannot run {wanted}")
    return Device(device, model, chosen)
