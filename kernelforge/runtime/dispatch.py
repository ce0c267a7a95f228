"""One op of a loaded release: the library for each device."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from kernelforge.errors import CacheError, LaunchError
from kernelforge.runtime.misses.counts import Misses
from kernelforge.runtime.native import Native, NativeCall, map_library
from kernelforge.signature import Signature
from kernelforge.store import host
from kernelforge.store.release import Library, Release
from kernelforge.targets import Target, best_target

_Found = TypeVar("_Found")


def is_rocm(device: torch.device) -> bool:
    """ROCm's torch calls AMD's GPUs cuda, and gives them capabilities that look like NVIDIA's."""
    return device.type == "cuda" and torch.version.hip is not None


def capability_of(device: torch.device) -> tuple[int, int]:
    if is_rocm(device):
        raise CacheError(
            f"this torch is built for ROCm, so {device} is an AMD GPU; kernelforge has no kernels for those"
        )
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def target_for(release: Release, device: torch.device) -> str:
    """The release's best target for a device. It is a CacheError to have only others."""
    capability = capability_of(device)
    built = release.targets
    if target := best_target(capability, built):
        return target.name
    wanted, chip = best_target(capability), f"sm_{capability[0]}{capability[1]}"
    if not built:
        return wanted.name if wanted else chip
    found = f"{device} is {chip}" if device.type == "cuda" else "the tensors are on the cpu"
    advice = f"run `kernelforge build --target {wanted.name}`" if wanted else "kernelforge has no target for that GPU"
    raise CacheError(f"release {release.id} was built for {', '.join(built)}, but {found}; {advice}")


class ByDevice(dict[int, _Found]):
    """Something for each device, such as its native function, found on the first call there.

    A key is what `Tensor.get_device` gives, which is -1 for the CPU. That is quicker to find than a `torch.device`.
    """

    def __init__(self, find: Callable[[torch.device], _Found]) -> None:
        self._find = find

    def __missing__(self, index: int) -> _Found:
        self[index] = self._find(torch.device("cpu") if index < 0 else torch.device("cuda", index))
        return self[index]


class Dispatcher:
    def __init__(self, signature: Signature, release: Release, binaries: Mapping[str, bytes], misses: Misses) -> None:
        self.signature, self._release, self._binaries, self.misses = signature, release, binaries, misses
        self.libraries = {each.target: each for each in release.op_libraries if each.op == signature.op}
        self.entries = ByDevice(self._entry)

    def target(self, device: torch.device) -> str:
        return "rocm" if is_rocm(device) and self.misses.fallback else target_for(self._release, device)

    def own_target(self, device: torch.device) -> Target | None:
        """The one to build for a device, whatever the release has."""
        return best_target(capability_of(device))

    def library(self, device: torch.device) -> Library | None:
        if self.target(device) == "rocm":
            return None
        return self._release.library_for(self.signature.op, capability_of(device))

    def _native(self, device: torch.device) -> Native | None:
        if (library := self.library(device)) is None:
            return None
        if problem := host.misfit(library):
            raise CacheError(problem)
        return map_library(library.filename, self._binaries[library.checksum])

    def _entry(self, device: torch.device) -> NativeCall:
        if (native := self._native(device)) is None:
            return lambda *_: "miss"
        if native.has_first_launcher:
            from kernelforge.runtime import first_launcher

            return first_launcher.guarded(native.entry, self.signature, device)
        return native.entry

    def preload(self, device: torch.device) -> None:
        if (native := self._native(device)) and (failure := native.preload(device.index or 0)):
            raise self.device_error(failure)

    def device_error(self, failure: str) -> Exception:
        kind, _, details = failure.partition(" ")
        if kind == "cache":
            return CacheError(f"release {self._release.id} cannot run here: {details}; upgrade the driver")
        return LaunchError(f"{self.signature.op}: {details}")
